"""The seeds that a command starts with."""

import secrets
from typing import Any

from pl_train.config.checked import Config
from pl_train.errors import ConfigError


def choose_seed(config: Config, earlier: dict[str, Any] | None) -> int | None:
    seed = config.values["seed_everything"]
    if seed is True:
        seed = earlier["seed_everything"] if earlier else secrets.randbelow(2**32)
    if not 0 <= seed < 2**32:
        raise ConfigError(f"seed_everything must be between 0 and {2**32 - 1}, and is {seed}.")
    return None if seed is False else seed


def parent_seed(saved: dict[str, Any]) -> int | None:
    """The seed that the run of a checkpoint with these entries was set up with."""
    seed = saved.get("fork", {}).get("setup_seed", saved.get("config", {}).get("seed_everything", False))
    return None if seed is False else seed
