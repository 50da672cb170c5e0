"""ZeRO stages 1 to 3 through DeepSpeed, which is imported only once training starts."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pl_train.distributed.zero.settings import ZeroSettings
from pl_train.errors import require_extra

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

__all__ = ["ZeroSettings", "check_zero", "zero_strategy"]


def check_zero(settings: ZeroSettings, trainer_config: Mapping[str, Any]) -> None:
    """Refuse what ZeRO cannot do, as far as the config shows it."""
    require_extra("deepspeed", "zero", "zero")


def zero_strategy(
    settings: ZeroSettings, trainer_config: Mapping[str, Any], save_config_to: Path | None, timeout: timedelta
) -> "Strategy":
    """The strategy to give to the Trainer. Rank 0 writes DeepSpeed's config to `save_config_to`."""
    raise NotImplementedError
