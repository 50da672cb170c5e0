"""Imports the user's modules from the copy that a run has kept."""

import linecache
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_GET_CODE = SourceFileLoader.get_code


class _Loader(SourceFileLoader):
    """Leaves no `__pycache__` in the run."""

    def set_data(self, *_: Any, **__: Any) -> None:
        pass


def _code_by_path(loader: SourceFileLoader, name: str) -> Any:
    """For a module that is loaded by its path, without asking a finder."""
    copy = file_for(Path(loader.path))
    return _GET_CODE(_Loader(name, str(copy)) if copy != Path(loader.path) else loader, name)


@dataclass
class SavedSource:
    """A finder for `sys.meta_path`. A module keeps its `__file__`, since it may look for data beside that."""

    folder: Path
    modules: dict[str, tuple[Path, Path]]  # the original and the copy, by name

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            is_namespace = any(each.startswith(f"{name}.") for each in self.modules)
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True) if is_namespace else None
        original, copy = self.modules[name]
        spec = ModuleSpec(name, _Loader(name, str(copy)), origin=str(original))
        spec.has_location = True
        spec.submodule_search_locations = [str(original.parent)] if original.name == "__init__.py" else None
        linecache.cache[str(original)] = (0, None, linecache.getlines(str(copy)), str(original))  # for `inspect`
        return spec

    @property
    def names(self) -> list[str]:
        return [name for name in self.modules if name != "__main__"]


_active: SavedSource | None = None
_imported: dict[Path | None, dict[str, ModuleType]] = {}  # the modules of each copy, and of none, while they are out


def current() -> SavedSource | None:
    return _active


def use(source: SavedSource | None) -> None:
    """From now on import from `source` or, with None, as usual. What was imported otherwise is put aside."""
    global _active
    if source == _active:
        return
    if _active:
        sys.meta_path.remove(_active)
        _swap(_active.names, _active.folder, None)
        for original, _ in _active.modules.values():
            linecache.cache.pop(str(original), None)
    if source:
        sys.meta_path.insert(0, source)
        _swap(source.names, None, source.folder)
    SourceFileLoader.get_code = _code_by_path if source else _GET_CODE  # type: ignore[assignment, method-assign]
    _active = source


def _swap(names: list[str], old: Path | None, new: Path | None) -> None:
    _imported[old] = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update(_imported.pop(new, {}))


def file_for(original: Path) -> Path:
    """The file to read in place of `original`."""
    return dict(_active.modules.values()).get(original.absolute(), original) if _active else original
