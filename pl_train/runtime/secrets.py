"""Keeps values that came from secret-looking environment variables out of everything that is written."""

import os
import re
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

SECRET_NAME = re.compile(r"(KEY|TOKEN|PASS|PWD|AUTH)(_|\d|$)|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL")
# A shorter value would also be found inside unrelated words and numbers, so it is masked only as a whole value.
SHORTEST_INSIDE_TEXT = 6
FRAGMENT = 8  # this many characters of a secret in a row are hidden, as it may be cut, wrapped or quoted


def looks_secret(variable: str) -> bool:
    return variable != "PWD" and bool(SECRET_NAME.search(variable.upper()))


def secret_test(secrets: "Secrets") -> Callable[[str], bool]:
    """Return a test of whether text holds one of `secrets`, or the value of any secret-looking variable."""
    values = {value for name, value in os.environ.items() if looks_secret(name) and len(value) >= FRAGMENT}
    return partial(_holds_secret, secrets, values)


def _holds_secret(secrets: "Secrets", values: set[str], text: str) -> bool:
    return any(value in text for value in values) or secrets.mask_parts(text) != text


def reference(name: str) -> str:
    return f"${{oc.env:{name}}}"


@dataclass
class Secrets:
    """The values of secret-looking environment variables that the config uses, by name."""

    values: dict[str, str] = field(repr=False)
    # What parsing has made of one, such as a mapping or a number, with the text in the config that gives it again.
    parsed: list[tuple[Any, str]] = field(default_factory=list, repr=False)
    public: str = ""  # text that is no secret, even where one contains it

    def mask(self, value: Any, literal: Callable[[str], str] = str) -> Any:
        """Replace each secret in `value` with its `${oc.env:NAME}`, and pass all other text through `literal`."""
        if not self.values and literal is str:
            return value
        if isinstance(value, os.PathLike) and (masked := self.mask(os.fspath(value), literal)) != os.fspath(value):
            return masked
        if isinstance(value, Namespace):
            copied = type(value)()
            vars(copied).update({name: self.mask(item, literal) for name, item in vars(value).items()})
            return copied
        for parsed, text in self.parsed:
            with suppress(ValueError, RuntimeError):  # if it holds an array
                if isinstance(value, type(parsed)) and value == parsed:
                    return text
        if isinstance(value, Mapping):
            return {name: self.mask(item, literal) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.mask(item, literal) for item in value)
        if not isinstance(value, str):
            return value
        names = {secret: name for name, secret in self.values.items()}
        inside = sorted((each for each in names if len(each) >= SHORTEST_INSIDE_TEXT or each == value), key=len)
        parts = re.split(f"({'|'.join(map(re.escape, reversed(inside)))})", value) if inside else [value]
        return "".join(reference(names[part]) if n % 2 else literal(part) for n, part in enumerate(parts))

    def hide(self, value: Any) -> Any:
        """Like `mask`, and also replace any part of a secret. The result no longer gives the value back."""
        return self.mask(value, self._without_fragments) if self.values else value

    def mask_parts(self, value: Any) -> Any:
        """Like `mask`, and also replace the parts that code takes out of a secret. Similar text stays as it is."""
        return self.mask(value, self._without_parts) if self.values else value

    def _without_parts(self, text: str) -> str:
        for name, secret in self.values.items():
            words = [word for word in re.findall(rf"[\w+=-]{{{2 * FRAGMENT},}}", secret) if word not in self.public]
            if len(text) >= SHORTEST_INSIDE_TEXT and text not in self.public and text in secret:
                return reference(name)
            for word in words:
                text = text.replace(word, reference(name))
        return text

    @cached_property
    def _fragments(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, secret in self.values.items():
            words = re.findall(rf"[\w.+/-]{{{SHORTEST_INSIDE_TEXT},}}", secret)
            pieces = [secret[at : at + FRAGMENT] for at in range(len(secret) - FRAGMENT + 1)]
            found |= dict.fromkeys([*pieces, *(word for word in words if len(word) < FRAGMENT)], name)
        return {piece: name for piece, name in found.items() if piece not in self.public and piece.strip()}

    def _without_fragments(self, text: str) -> str:
        parts: list[str] = []
        end = 0
        for at in range(len(text)):
            for size in range(SHORTEST_INSIDE_TEXT, FRAGMENT + 1):
                if name := self._fragments.get(text[at : at + size]):
                    parts += [text[end:at], reference(name)] if at > end or not parts else []
                    end = max(end, at + size)
        return "".join([*parts, text[end:]])

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """Hide the secrets in the messages of what the block raises, and in its `traceback_of`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            cause: BaseException | None = error
            seen: set[int] = set()
            while self.values and cause is not None and id(cause) not in seen:
                seen.add(id(cause))
                for name in ("args", "filename", "filename2", "cmd", "code", "msg"):  # what messages are made from
                    with suppress(AttributeError):
                        if isinstance(value := getattr(cause, name), str | list | tuple | os.PathLike):
                            setattr(cause, name, self.hide(value))
                cause = cause.__cause__ or cause.__context__
            if self.values:
                vars(error)["pl_train_secrets"] = self
            raise


def traceback_of(error: BaseException) -> str:
    """The traceback's text. Not every message is made from `args`, so secrets are hidden in the whole."""
    text = "".join(traceback.format_exception(error))
    return vars(error).get("pl_train_secrets", Secrets({})).hide(text)
