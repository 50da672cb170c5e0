"""Validation of the tasks' arguments."""

from pl_train.errors import ConfigError


def at_least(minimum: int, section: str, **settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and value < minimum:
            raise ConfigError(f"{section}.{name} must be at least {minimum}, got {value}.")


def check_val_fraction(value: float) -> None:
    if not 0 < value <= 1:
        raise ConfigError(f"data.val_fraction must be above 0 and at most 1, got {value}.")
