"""Notices what a module makes only when it is fitted, which the other commands then lack."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from pl_train.errors import abbreviate
from pl_train.feature import STAGES, Feature

ADVICE = "Make it in __init__, setup or configure_model."


class LateState(Feature):
    """Records the attributes that `configure_optimizers` and `on_fit_start` add, to explain the errors they cause."""

    commands = STAGES
    saves = {"late": "The module's attributes that `configure_optimizers` or `on_fit_start` has added."}
    _early: set[str] | None = None
    names: tuple[str, ...] = ()

    def on_model_ready(self, trainer: Trainer) -> None:
        self._early = set(dir(trainer.lightning_module))

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._early is None:
            return
        added, self._early = set(dir(pl_module)) - self._early, None
        self.names = tuple(sorted(added))
        layers = [name for name in self.names if _has_state(getattr(pl_module, name))]
        if layers and pl_module.strict_loading and not is_overridden("on_load_checkpoint", pl_module):
            print(f"{_made_late(layers)}, so this run can be exported, but neither resumed nor evaluated. {ADVICE}")

    on_train_start = on_sanity_check_start

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"late": list(self.names)} if self.names else {}

    def on_failure(self, error: BaseException) -> None:
        late = self.context.saved.get("late", ())
        if isinstance(error, AttributeError):
            late = [name for name in late if f"'{name}'" in str(error)]
        else:
            late = [name for name in late if "Unexpected key" in str(error) and f'"{name}' in str(error)]
        if late:
            error.add_note(f"{_made_late(late)}, after a checkpoint is loaded and in no other command. {ADVICE}")


def _made_late(names: list[str]) -> str:
    return f"The module makes {abbreviate(names)} only as `fit` starts (in configure_optimizers or on_fit_start)"


def _has_state(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or (isinstance(value, nn.Module) and bool(value.state_dict(keep_vars=True)))
