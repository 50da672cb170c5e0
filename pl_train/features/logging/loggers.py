"""The Trainer's loggers."""

from contextlib import closing
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pl_train.compat.trainer import logged_hyperparameters
from pl_train.feature import STAGES, Feature
from pl_train.features.logging.metrics_file import MetricsFile
from pl_train.runtime.yaml_files import as_list


class Loggers(Feature):
    """Adds metrics.jsonl after the user's loggers, and logs the hyperparameters to all without secrets."""

    commands = STAGES
    before = {"RunRecord": "it truncates the metrics file that this opens"}

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        context, is_fit = self.context, self.context.command == "fit"
        # A CSVLogger that starts deletes the file that training has written.
        loggers = [each for each in as_list(arguments["logger"]) if is_fit or not isinstance(each, CSVLogger)]
        if arguments["logger"] in (None, True) and (find_spec("tensorboard") or find_spec("tensorboardX")):
            loggers = [TensorBoardLogger(context.folder, version=0)]  # Lightning's default, which a module may use
        metrics_file = MetricsFile(context.folder, context.start.run_dir.metrics if is_fit else None)
        self.metrics_file = context.cleanup.enter_context(closing(metrics_file))
        arguments["logger"] = [*loggers, metrics_file]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = logged_hyperparameters(trainer)
        for logger in trainer.loggers if self.context.built["trainer"]["enable_autolog_hparams"] else ():
            if values is not None:
                logger.log_hyperparams(self.context.config.secrets.mask(values))
            logger.log_graph(pl_module)
            logger.save()
