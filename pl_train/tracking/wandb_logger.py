"""Weights & Biases, as a logger that cannot cost any training."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.seed import isolate_rng

from pl_train.errors import ConfigError, first_line

FINISH_SECONDS = 60.0


@dataclass
class WandbSettings:
    """Weights & Biases. What is left unset here comes from wandb's own environment variables.

    Args:
        mode: `offline` keeps the run in the run directory, for `wandb sync`. By default, online.
        project: The wandb project.
        entity: The user or team that owns it.
        name: The run's name in wandb. By default, run.name.
        group: Groups runs in wandb.
        job_type: The kind of run. By default, the command.
        tags: Added to run.tags.
    """

    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    job_type: str | None = None
    tags: list[str] | None = None

    @property
    def chosen_mode(self) -> str:
        return self.mode or os.environ.get("WANDB_MODE", "online")


class ForgivingWandbLogger(WandbLogger):
    has_failed = False

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.has_failed = True
            print(f"wandb failed ({error!r}). Training goes on without it, and metrics.jsonl keeps everything.")

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if not self.has_failed:
            with self._forgiving():
                super().log_metrics(metrics, step)

    def log_hyperparams(self, params: Any) -> None:
        if not self.has_failed:
            with self._forgiving():
                super().log_hyperparams(params)


@contextmanager
def wandb_logger(
    settings: WandbSettings,
    folder: Path,
    run_id: str | None,
    defaults: dict[str, Any],
    config: dict[str, Any],
    rank: int,
) -> Iterator[WandbLogger]:
    """A logger for the length of the block. With the `run_id` of an earlier start, it continues that run."""
    if find_spec("wandb") is None:
        raise ConfigError("wandb is not installed. Install it: pip install wandb")
    if rank:
        yield ForgivingWandbLogger(save_dir=folder)  # which logs nothing outside rank 0
        return
    with isolate_rng():
        import wandb

        was_in_use = wandb.run is not None
        os.environ.setdefault("WANDB_CACHE_DIR", str(folder.absolute() / "wandb" / "cache"))
        os.environ.setdefault("WANDB_DATA_DIR", str(folder.absolute() / "wandb" / "data"))
        chosen = {name: value for name, value in vars(settings).items() if value is not None}
        unset = {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}
        arguments = unset | chosen | {"tags": [*defaults["tags"], *(settings.tags or ())] or None}
        arguments |= {"id": os.environ.get("WANDB_RUN_ID", run_id), "dir": folder, "config": config}
    run = None
    try:
        with isolate_rng():
            run = _start(wandb, settings.chosen_mode, arguments)
        run.define_metric("trainer/global_step")
        run.define_metric("*", step_metric="trainer/global_step", step_sync=True)
        yield ForgivingWandbLogger(save_dir=folder, experiment=run)
    finally:
        with suppress(Exception):
            if run is not None:
                run.finish(exit_code=int(isinstance(sys.exc_info()[1], Exception)))
        with suppress(Exception):
            if not was_in_use:
                wandb.teardown()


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
            f"wandb: {error}\nRun `wandb login`, set WANDB_API_KEY, or set wandb.mode to offline."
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
