"""`cli`: The project's LightningCLI: a script or module:function."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from pl_train.feature import SHAPES_MODEL, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.hooks import user_callbacks

Settings = str


class ProjectCli(Feature):
    """Says what of the project runs, and keeps its SaveConfigCallback from refusing a resume or replacing a config."""

    commands = SHAPES_MODEL  # so that it also takes part in what the CLI's hooks run ahead of the command
    before = {USER_CALLBACKS: "SaveConfigCallback writes in `setup`"}

    def describe(self) -> dict[str, str]:
        hidden = self.context.config.hidden_keys
        keys = f"\n{', '.join(hidden)}: its own. Ours: pl_train.{hidden[0]}" if hidden else ""
        return {"cli": f"{self.settings}, without any code after its call of LightningCLI{keys}"}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        config, start = self.context.config, self.context.start
        for saver in user_callbacks(trainer, SaveConfigCallback):
            path = Path(trainer.log_dir or "") / saver.config_filename
            is_protected = path.resolve() in [each.resolve() for each in (*config.files, start.run_dir.config)]
            # The run has the config in any case, so a file that is in the way is no reason to stop.
            if self.ranks.any(trainer.is_global_zero and (is_protected or (path.exists() and not saver.overwrite))):
                saver.save_to_log_dir = False
                saver.overwrite = bool(self.context.saved_by_this_run) and not is_protected  # for a `setup` of its own
            saver.config = config.secrets.mask(saver.config)
