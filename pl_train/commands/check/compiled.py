"""`check`'s comparison of compiled code with eager code, which also covers a step that draws random numbers."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.commands.check.dry_run import DryRunner
from pl_train.commands.check.probes import Probe
from pl_train.compat.compiler import draw_as_eager
from pl_train.errors import ConfigError, TrainingError, abbreviate
from pl_train.features.speed.compiler import Compiler
from pl_train.features.speed.verdicts import Rejection

UNNOTICED = "It draws random numbers, so `fit` would not notice. Set speed.compile to false."


class EqualDraws(Probe):
    """Has compiled code draw the random numbers that eager code would, and records the run's verdicts."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        draw_as_eager()

    def at_end(self, trainer: Trainer) -> dict[str, Any]:
        verdicts = next(each.verdicts for each in trainer.callbacks if isinstance(each, Compiler))  # type: ignore[attr-defined]
        return {"compiled": [*verdicts.compiled()], "rejections": verdicts.shared}


def findings(runner: DryRunner, accumulation: int) -> Iterator[tuple[str, ...]]:
    """Yield each verdict with its topic and its lines."""
    speed = runner.config.real["speed"]
    if not speed or speed["compile"] is False:
        return
    try:
        seen = runner.traced("compiled", accumulation, probe=EqualDraws)
    except (ConfigError, TrainingError) as error:
        yield "FAULT", "compile", f"the run that compares it with the eager code failed: {error}"
        return
    finally:
        runner.clear("compiled")
    by_cause: dict[tuple[str, bool], list[str]] = {}
    for each in starmap(Rejection, seen["rejections"]):
        by_cause.setdefault((each.reason, each.needs_equal_draws), []).append(each.name)
    for (reason, is_unnoticed), names in by_cause.items():
        if is_unnoticed:
            yield "FAULT", "compile", f"{abbreviate(names, 3)} is wrong when compiled: {reason}.", UNNOTICED
        else:
            yield "note", "compile", f"{abbreviate(names, 3)} will run eagerly: {reason}."
    if seen["compiled"]:
        yield (
            "ok",
            "compile",
            f"outputs, gradients and buffers match the eager code's: {abbreviate(seen['compiled'], 3)}",
        )
    elif not by_cause:
        yield "note", "compile", "nothing was compiled in these steps. `fit` says at its start if it cannot compile."
