"""ZeRO stages 1 to 3 through DeepSpeed, which is imported only once training starts."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pl_train.distributed.zero.config import derive_config
from pl_train.distributed.zero.settings import ZeroSettings
from pl_train.errors import ConfigError, require_extra

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

__all__ = ["ZeroSettings", "check_zero", "zero_strategy"]


def check_zero(settings: ZeroSettings, trainer_config: Mapping[str, Any]) -> None:
    """Refuse what ZeRO cannot do, as far as the config shows it."""
    if settings.stage not in (1, 2, 3):
        raise ConfigError(f"zero.stage is {settings.stage!r}, but must be 1, 2 or 3.")
    if settings.offload_params and settings.stage != 3:
        raise ConfigError(f"zero.offload_params needs zero.stage: 3, but the stage is {settings.stage}.")
    if (strategy := trainer_config.get("strategy") or "auto") not in ("auto", "ddp"):
        raise ConfigError(f"zero is a strategy of its own, but trainer.strategy is {strategy}. Remove one of them.")
    if (accelerator := trainer_config.get("accelerator") or "auto") not in ("auto", "cpu", "gpu", "cuda"):
        raise ConfigError(f"zero runs on cuda and on cpu, but trainer.accelerator is {accelerator}.")
    derive_config(settings, trainer_config)
    require_extra("deepspeed", "zero", "zero")


def zero_strategy(
    settings: ZeroSettings, trainer_config: Mapping[str, Any], save_config_to: Path | None, timeout: timedelta
) -> "Strategy":
    """The strategy to give to the Trainer. Rank 0 writes DeepSpeed's config to `save_config_to`."""
    from pl_train.distributed.zero.strategy import ZeroStrategy

    return ZeroStrategy(derive_config(settings, trainer_config), save_config_to, timeout)
