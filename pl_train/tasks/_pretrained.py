"""Loading from the Hugging Face hub, or from a folder in its format."""

from collections.abc import Callable
from typing import Any

from pl_train.compat.pretrained import quietly
from pl_train.errors import ConfigError, first_line


def load_pretrained(load: Callable[..., Any], name: str, key: str, **options: Any) -> Any:
    """Call `load(name)` without progress bars. If it fails, raise a ConfigError that names the config `key`."""
    try:
        with quietly():
            return load(name, **options)
    except (OSError, ValueError) as error:
        reason = first_line(error)
        raise ConfigError(f"{key}: cannot load '{name}' from the Hugging Face hub or a folder. {reason}") from None
