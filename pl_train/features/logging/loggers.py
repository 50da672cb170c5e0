"""The Trainer's loggers."""

import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.loggers import Logger

from pl_train.compat.attributes import logged_hyperparameters
from pl_train.compat.loggers import default_logger
from pl_train.compat.patching import replaced
from pl_train.compat.trainer import is_logging_a_row, own_loggers
from pl_train.feature import STAGES, Feature
from pl_train.features.logging.metrics_file import MetricsFile
from pl_train.features.logging.tolerant import make_tolerant
from pl_train.runtime.checkpoint_io import plain
from pl_train.runtime.yaml_files import as_list

MONITORS = (LearningRateMonitor, DeviceStatsMonitor)


class Loggers(Feature):
    """Writes metrics.jsonl beside the loggers that the module sees, and logs the hyperparameters without secrets.

    Without `cli`, Lightning's default logger writes into the run directory, and accepts what other loggers would.
    """

    commands = STAGES
    before = {"RunRecord": "it truncates the metrics file that this opens"}
    _default: Logger | None = None

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        context = self.context
        self._is_project = bool(context.config.settings.cli)
        metrics_file = MetricsFile(context.folder, context.start.run_dir.metrics if context.command == "fit" else None)
        self.metrics_file = context.cleanup.enter_context(closing(metrics_file))
        # Lightning would refuse these callbacks without a logger, but metrics.jsonl can use their values.
        is_needed = arguments["logger"] is False and any(
            isinstance(each, MONITORS) for each in as_list(arguments["callbacks"])
        )
        if (is_needed or arguments["logger"] in (None, True)) and not self._is_project:
            arguments["logger"] = self._default = default_logger(context.folder, version=0)
            if context.command != "fit":  # whose folder is another only because we have put it in eval/
                warnings.filterwarnings("ignore", "The dirpath has changed")
        self._logs_hyperparameters = arguments["enable_autolog_hparams"]

    def before_run(self, trainer: Trainer) -> None:
        if "://" not in trainer.default_root_dir and trainer.is_global_zero:
            Path(trainer.default_root_dir).mkdir(parents=True, exist_ok=True)  # as Lightning's own files would
        if self._default:
            make_tolerant(self._default, self.metrics_file.log_image)
        if logger := trainer.logger:
            copying = partial(_log_and_copy, self.metrics_file, logger.log_metrics)
            self.context.cleanup.enter_context(replaced(logger, "log_metrics", copying))

    def own_loggers(self, trainer: Trainer) -> list[Logger]:
        return [*([] if self._is_project else trainer.loggers), self.metrics_file]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = logged_hyperparameters(trainer)
        for logger in dict.fromkeys([*trainer.loggers, *own_loggers(trainer)]) if self._logs_hyperparameters else ():
            if values is not None:
                masked = self.context.config.secrets.mask_parts(plain(values) if logger is self._default else values)
                logger.log_hyperparams(masked)
            logger.log_graph(pl_module)
            logger.save()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.context.command != "fit":
            self.on_fit_start(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start


def _log_and_copy(file: MetricsFile, log: Callable[..., Any], metrics: Any, *args: Any, **kwargs: Any) -> Any:
    """Put what is handed straight to the first logger, as by LearningRateMonitor, in metrics.jsonl too."""
    if not is_logging_a_row.get():
        file.log_metrics(metrics, args[0] if args else kwargs.get("step"))
    return log(metrics, *args, **kwargs)
