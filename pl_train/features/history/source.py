"""Copies the user's imported source files into the run."""

import re
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pl_train.errors import abbreviate
from pl_train.feature import Context
from pl_train.runtime import inputs
from pl_train.runtime.attempts import Attempt
from pl_train.runtime.files import remove, write_text
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.secrets import secret_test

MOST_BYTES = 10_000_000
PACKAGES = "packages.txt"


class SourceKeeper:
    """The `entries` of the last attempt's modules, and the `folder` with their copies. Unchanged code shares one."""

    def __init__(self, context: Context, attempts: list[Attempt]) -> None:
        self._run, self._is_secret = context.start.run_dir.path, secret_test(context.config.secrets)
        before = next((each for each in reversed(attempts[:-1]) if "inputs" in each), {})
        entries: dict[str, Any] = inputs.inputs_of(context.start.run_dir, before)["source"]
        self.entries = {} if inputs.changed_source(entries) else entries
        self.folder: str | None = None
        if context.config.settings.run.save_source:
            packages = _packages()
            with suppress(KeyError, TypeError, OSError):
                if self.entries == entries and fetched(self._run / before["source"] / PACKAGES).read_text() == packages:
                    self.folder = before["source"]
                    return
            self.folder = f"{context.start.run_dir.source.name}/{attempts[-1]['number']}"
            remove(self._run / self.folder)
            (self._run / self.folder).mkdir(parents=True)
            write_text(self._run / self.folder / PACKAGES, packages)
        # What an earlier attempt has imported late is kept from the start.
        earlier, self.entries = {name: Path(each["path"]).absolute() for name, each in self.entries.items()}, {}
        self._add(earlier | inputs.own_modules())

    def add_imported(self) -> bool:
        """Return whether there are new ones."""
        new = {name: path for name, path in inputs.own_modules().items() if name not in self.entries}
        self._add(new)
        return bool(new)

    def _add(self, modules: dict[str, Path]) -> None:
        left = MOST_BYTES - sum(each["size"] for each in self.entries.values() if each["copy"])
        contents = {name: content for name in modules if (content := inputs.read_source(modules[name])) is not None}
        left_out: dict[str, list[str]] = {}
        for name in sorted(
            contents, key=lambda name: (not modules[name].is_relative_to(Path.cwd()), len(contents[name]))
        ):
            content, path = contents[name], inputs.as_typed(modules[name])
            entry = self.entries[name] = {"path": path, "size": len(content), "sha256": inputs.digest(content)}
            entry["copy"] = None
            if not self.folder:
                continue
            if len(content) > left:
                left_out.setdefault(f"it takes {MOST_BYTES / 1e6:.0f} MB at most", []).append(path)
            elif self._is_secret(content.decode(errors="replace")):
                left_out.setdefault("a secret is in the text", []).append(path)
            else:
                entry["copy"], left = self._write(_place(name, modules[name]), content), left - len(content)
        for reason, paths in left_out.items():
            print(f"The run's copy of the source leaves out {abbreviate(paths)}, as {reason}.")

    def _write(self, place: Path, content: bytes) -> str:
        path = self._run / str(self.folder) / place
        while path.exists() and fetched(path).read_bytes() != content:  # a script that is named like a module
            path = path.with_stem(f"{path.stem}_")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(place.with_name(path.name))


def _place(name: str, path: Path) -> Path:
    """Where the copy goes: as an import would find it."""
    packages = name.split(".")[: None if path.name == "__init__.py" else -1]
    return Path(*filter(str.isidentifier, packages), path.name)


def _packages() -> str:
    # Only the headers: `metadata` would also parse each package's README, which delays the first step.
    texts = (each.read_text("METADATA") or each.read_text("PKG-INFO") or "" for each in distributions())
    found = [dict(reversed(re.findall(r"^(Name|Version): *(\S+)", text[:2000], re.MULTILINE))) for text in texts]
    versions = {each["Name"]: each["Version"] for each in reversed(found) if len(each) == 2}
    return "".join(f"{name}=={versions[name]}\n" for name in sorted(versions, key=str.lower))
