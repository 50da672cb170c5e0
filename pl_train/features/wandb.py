"""`wandb`: true, or a mode and project, to log to Weights & Biases."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from pl_train.errors import ConfigError, first_line
from pl_train.feature import STAGES, Feature, Section
from pl_train.runtime import rng
from pl_train.runtime.yaml_files import as_list

FINISH_SECONDS = 60.0


@dataclass
class Settings(Section):
    """Log to Weights & Biases. What is left unset here comes from wandb's own environment variables.

    Args:
        mode: `offline` keeps the run in the run directory, for `wandb sync`. By default, online.
        project: The wandb project to log to.
        entity: The user or team that owns the project.
        name: The run's name in wandb. By default, run.name.
        group: The group that wandb shows the run in.
        job_type: The kind of run. By default, the command.
        tags: Tags for wandb, in addition to run.tags.
    """

    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    job_type: str | None = None
    tags: list[str] | None = None

    is_optional, free_on_resume = True, ("*",)

    @property
    def chosen_mode(self) -> str:
        return self.mode or os.environ.get("WANDB_MODE", "online")

    def redirect(self, lacks_gpu: bool, notes: list[str]) -> dict[str, Any]:
        return {} if self.mode == "disabled" else {"mode": "offline"}


class FailSafeWandbLogger(WandbLogger):
    """Stops logging at wandb's first error, and lets training continue."""

    has_failed = False

    def _try(self, method: Any, *arguments: Any) -> None:
        try:
            if not self.has_failed:
                method(*arguments)
        except Exception as error:
            self.has_failed = True
            print(f"wandb failed ({error!r}). Training continues without it, and metrics.jsonl keeps everything.")

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self._try(super().log_metrics, metrics, step)

    def log_hyperparams(self, params: Any) -> None:
        self._try(super().log_hyperparams, params)


class Wandb(Feature):
    """Starts or continues the run in wandb. A debug run has none, nor has an evaluation unless a flag asks for it."""

    commands = STAGES
    before = {"Loggers": "it adds TensorBoard only where wandb is off"}

    def is_enabled(self) -> bool:
        has_own = any(isinstance(each, WandbLogger) for each in as_list(self.context.built["trainer"]["logger"]))
        return bool(self.settings) or has_own

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        config = self.context.config
        is_asked_for = any(key[0] == "wandb" or key[:2] == ("trainer", "logger") for key in config.flags)
        is_allowed = (self.context.command == "fit" or is_asked_for) and not config.settings.run.debug
        self._starts = is_allowed and self.settings and self.settings.chosen_mode != "disabled"
        if self._starts or as_list(arguments["logger"]):
            loggers = as_list(arguments["logger"])
            arguments["logger"] = [each for each in loggers if is_allowed or not isinstance(each, WandbLogger)]

    def after_trainer(self, trainer: Trainer) -> None:
        if not self._starts:
            return
        if find_spec("wandb") is None:
            raise ConfigError("wandb is not installed. Install it: pip install wandb")
        folder = self.context.folder
        with rng.preserved():
            run = None if self.ranks.rank else self._open()  # a WandbLogger logs nothing outside rank 0
        self.lines["wandb"] = run.url if run and not run.offline else f"offline, in {folder / 'wandb'}"
        trainer.loggers.insert(-1, FailSafeWandbLogger(save_dir=folder, experiment=run))  # before metrics.jsonl's

    def _open(self) -> Any:
        import wandb

        context, config, folder = self.context, self.context.config, self.context.folder
        os.environ.setdefault("WANDB_CACHE_DIR", str(folder.absolute() / "wandb" / "cache"))
        os.environ.setdefault("WANDB_DATA_DIR", str(folder.absolute() / "wandb" / "data"))
        defaults = {"name": config.name, "job_type": context.command}
        arguments: dict[str, Any] = {key: defaults[key] for key in defaults if f"WANDB_{key.upper()}" not in os.environ}
        arguments |= {name: value for name, value in vars(self.settings).items() if value is not None}
        arguments["tags"] = [*config.settings.run.tags, *(self.settings.tags or ())] or None
        arguments["id"] = os.environ.get("WANDB_RUN_ID", context.start.run_id or None)
        arguments |= {"dir": folder, "config": config.secrets.mask(config.for_run(context.start))}
        if wandb.run is None:
            context.cleanup.callback(_ignoring_errors, wandb.teardown)
        run = _start(wandb, self.settings.chosen_mode, arguments)
        context.cleanup.push(lambda _, error, __: _ignoring_errors(run.finish, int(isinstance(error, Exception))))
        run.define_metric("trainer/global_step")
        run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        return run


def _ignoring_errors(function: Any, *arguments: Any) -> None:
    with suppress(Exception):
        function(*arguments)


def _start(wandb: Any, mode: str, arguments: dict[str, Any]) -> Any:
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    quiet = {"console": "off", "silent": True, "finish_timeout": FINISH_SECONDS}
    if mode == "online" and not (has_terminal or "ipykernel" in sys.modules):
        quiet["login_timeout"] = 1.0
    arguments = arguments | {"mode": mode, "reinit": "finish_previous", "allow_val_change": True}
    try:
        run = wandb.init(**arguments, resume="allow" if mode == "online" else None, settings=wandb.Settings(**quiet))
    except wandb.errors.UsageError as error:
        raise ConfigError(
            f"wandb: {error}\nRun `wandb login`, set WANDB_API_KEY, or use wandb.mode: offline."
        ) from None
    except wandb.errors.AuthenticationError as error:
        raise ConfigError(f"wandb refused the login: {error}") from None
    except wandb.errors.CommError as error:
        if mode != "online":
            raise
        print(f"wandb cannot be reached ({first_line(error)}), so this run is logged offline, for `wandb sync`.")
        wandb.teardown()  # its service holds on to the id of the run that it could not start
        return _start(wandb, "offline", arguments)
    return run
