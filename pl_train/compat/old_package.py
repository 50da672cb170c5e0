"""Answers imports of `pytorch_lightning` with `lightning.pytorch`: the same code, whose classes do not mix."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

PACKAGES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}
TOO_EARLY = (
    "derives from a pytorch_lightning that was imported before pl-train, and does not mix with it.\n"
    "Restart, and put `import pl_train` first. Or change the import to `import lightning.pytorch as pl`."
)


class _Alias:
    """A finder and loader for the old names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = name.partition(".")[0] in PACKAGES
        return ModuleSpec(name, self) if is_old and find_spec(_new_name(name)) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_new_name(module.__name__))


_ALIAS = _Alias()


def _new_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return PACKAGES[package] + dot + rest


def _imported() -> dict[str, ModuleType]:
    return {name: each for name, each in list(sys.modules.items()) if name.partition(".")[0] in PACKAGES}


def install() -> None:
    """Alias the old names from now on, unless the process already uses the real package."""
    if not _imported():
        sys.meta_path.insert(0, _ALIAS)


@contextmanager
def aliased() -> Iterator[None]:
    """Alias the old names in the block, also where the real package is in use."""
    if _ALIAS in sys.meta_path:
        yield
        return
    real = {name: sys.modules.pop(name) for name in _imported()}
    install()
    try:
        yield
    finally:
        sys.meta_path.remove(_ALIAS)
        for name in _imported():
            del sys.modules[name]
        sys.modules.update(real)


def loadable(hyperparameters: Any) -> Any:
    """Name the old package's instantiator if that is in use: it refuses the new one's, and the new takes both."""
    if "pytorch_lightning" in sys.modules and "_instantiator" in hyperparameters:
        return hyperparameters | {"_instantiator": "pytorch_lightning.cli.instantiate_module"}
    return hyperparameters


def is_old(cls: Any) -> bool:
    return any(base.__module__.startswith("pytorch_lightning.") for base in getattr(cls, "__mro__", ()))
