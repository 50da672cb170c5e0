"""`wandb`: true, or a mode and project, to log to Weights & Biases."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from pl_train.errors import ConfigError, first_line
from pl_train.feature import STAGES, Config, Feature, Section
from pl_train.runtime import rng
from pl_train.runtime.yaml_files import as_list

FINISH_SECONDS = 60.0


@dataclass
class Settings(Section):
    """Log to Weights & Biases. What is left unset here comes from wandb's own variables and settings files.

    Args:
        mode: `offline` keeps the run in the run directory, for `wandb sync`. By default, wandb's own.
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
        """Ours, or else wandb's: from its variables, or from the files that `wandb offline` writes."""
        if self.mode:
            return self.mode
        import wandb

        theirs = wandb.Settings(silent=True, root_dir=os.environ.get("WANDB_DIR", str(Path.cwd())))
        theirs.update_from_system_settings()
        return os.environ.get("WANDB_MODE") or theirs.mode

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if command != "fit" or self.mode == "disabled" or find_spec("wandb") is None:
            return
        import wandb

        given = {"wandb.project": ("project", self.project), "wandb.tags": ("run_tags", self.tags)}
        for key, (name, value) in (given | {"run.tags": ("run_tags", config.settings.run.tags)}).items():
            try:
                wandb.Settings(**{name: value})
            except (wandb.errors.UsageError, ValueError) as error:
                reason = error.errors()[0]["ctx"]["error"] if hasattr(error, "errors") else error
                raise ConfigError(f"{key}: wandb refuses it. {reason}") from None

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
    before = {"Loggers": "it adds the default logger only where wandb is off"}
    _logger: WandbLogger | None = None

    def is_enabled(self) -> bool:
        has_own = any(isinstance(each, WandbLogger) for each in as_list(self.context.built["trainer"]["logger"]))
        return bool(self.settings) or has_own

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        config = self.context.config
        is_asked_for = any(key[0] == "wandb" or key[:2] == ("trainer", "logger") for key in config.flags)
        is_off = (
            config.settings.run.debug or config.turns_off("wandb") or getattr(self.settings, "mode", "") == "disabled"
        )
        is_allowed = (self.context.command == "fit" or is_asked_for) and not is_off
        if is_allowed and self.settings and find_spec("wandb") is None:
            raise ConfigError("wandb is not installed. Install it: pip install wandb")
        with rng.preserved():
            self._starts = is_allowed and self.settings and self.settings.chosen_mode != "disabled"
        loggers = as_list(arguments["logger"])
        if config.settings.cli:  # the project's loggers stay as they are
            os.environ.update({"WANDB_MODE": "disabled"} if is_off else {})
        elif self._starts:
            arguments["logger"] = loggers
        elif loggers and not is_allowed:
            # The default logger takes its place, as it accepts what is asked of a WandbLogger.
            kept = [each for each in loggers if not isinstance(each, WandbLogger)]
            arguments["logger"] = kept or None

    def after_trainer(self, trainer: Trainer) -> None:
        if not self._starts:
            return
        folder = self.context.folder
        with rng.preserved():
            run = None if self.ranks.rank else self._open()  # a WandbLogger logs nothing outside rank 0
        self.lines["wandb"] = run.url if run and not run.offline else f"offline, in {folder / 'wandb'}"
        self._logger = FailSafeWandbLogger(save_dir=folder, experiment=run)
        if not self.context.config.settings.cli:
            trainer.loggers.append(self._logger)

    def own_loggers(self, trainer: Trainer) -> list[Logger]:
        return [self._logger] if self._logger and not trainer.fast_dev_run else []  # type: ignore[attr-defined]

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
        run = wandb.init(**arguments, resume="allow", settings=wandb.Settings(**quiet))
    except wandb.errors.UsageError as error:
        is_login = re.search("API.key|log ?in", str(error), re.IGNORECASE)
        advice = "\nRun `wandb login`, set WANDB_API_KEY, or use wandb.mode: offline." if is_login else ""
        raise ConfigError(f"wandb: {error}{advice}") from None
    except wandb.errors.AuthenticationError as error:
        raise ConfigError(f"wandb refused the login: {error}") from None
    except wandb.errors.CommError as error:
        if mode != "online":
            raise
        wandb.teardown()  # its service holds on to the id of the run that it could not start
        if "previously created and deleted" in str(error):
            # By a rule, so that the next resume finds it too.
            print(f"wandb's run {arguments['id']} has been deleted, so {arguments['id']}x takes its place.")
            return _start(wandb, mode, arguments | {"id": f"{arguments['id']}x"})
        print(f"wandb cannot be reached ({first_line(error)}), so this run is logged offline, for `wandb sync`.")
        return _start(wandb, "offline", arguments)
    return run
