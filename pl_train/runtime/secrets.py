"""Keeps values that came from secret-looking environment variables out of everything that is written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

SECRET_NAME = re.compile(r"(KEY|TOKEN|PASS|PWD|AUTH)(_|\d|$)|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL")
# A shorter value would also be found inside unrelated words and numbers, so it is masked only as a whole value.
SHORTEST_INSIDE_TEXT = 6


def looks_secret(variable: str) -> bool:
    return variable != "PWD" and bool(SECRET_NAME.search(variable.upper()))


@dataclass
class Secrets:
    """The values of secret-looking environment variables that the config uses, by name."""

    values: dict[str, str] = field(repr=False)

    def mask(self, value: Any) -> Any:
        """Replace each secret in `value` with its `${oc.env:NAME}`."""
        if not self.values:
            return value
        if isinstance(value, Mapping):
            return {name: self.mask(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.mask(item) for item in value)
        for name, secret in sorted(self.values.items(), key=lambda item: -len(item[1])):
            reference, is_long = f"${{oc.env:{name}}}", len(secret) >= SHORTEST_INSIDE_TEXT
            if value == secret or (is_long and isinstance(value, int | float) and str(value) == secret):
                return reference
            if is_long and isinstance(value, str):
                value = value.replace(secret, reference)
        return value
