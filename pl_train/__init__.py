"""Train a plain LightningModule from one YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pl_train.compat import old_package as _old_package
from pl_train.errors import ConfigError, TrainingError
from pl_train.errors import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from pl_train.commands.report import as_frame as report
    from pl_train.features.optimizer.schedules import WarmupCosine, WarmupLinear, WarmupStep
    from pl_train.run import Run

__version__ = "0.1.0"
__all__ = ["ConfigError", "Run", "TrainingError", "WarmupCosine", "WarmupLinear", "WarmupStep", "report"]

_old_package.install()


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and `report` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'pl_train' has no attribute {name!r}")
    if name == "report":
        return import_module("pl_train.commands.report").as_frame
    if name == "Run":
        _refuse_windows()
    return getattr(import_module("pl_train.run" if name == "Run" else "pl_train.features.optimizer.schedules"), name)
