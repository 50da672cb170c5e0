"""The `speed` key, and the callbacks that it turns on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from pl_train.distributed.ranks import DistributedSettings
from pl_train.distributed.team import Team
from pl_train.speed.compiling import Speed


@dataclass
class SpeedSettings:
    """A part that is left unset is on wherever it applies; one that is set and cannot apply is an error.

    Args:
        compile: Run `torch.compile` on each child of the module.
        fused: Use the optimizer's fused kernel.
        tf32: Let float32 matrix products on a GPU use TensorFloat-32.
    """

    compile: bool | None = None
    fused: bool | None = None
    tf32: bool | None = None


def speed_features(
    settings: SpeedSettings | None,
    distributed: DistributedSettings,
    has_zero: bool,
    folder: Path,
    saved: dict[str, Any],
    team: Team,
    facts: dict[str, str],
) -> list[Callback]:
    """`saved` is our part of the checkpoint that the run goes on from, if any."""
    return [Speed(settings, folder / "compiled", has_zero, facts)] if settings else []
