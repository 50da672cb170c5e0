"""Finds the file that `--config` or `base` names, and reads those that are not plain YAML files."""

import os
from contextlib import chdir
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError, first_line, suggest
from pl_train.runtime import yaml_files
from pl_train.runtime.remote import places, urls
from pl_train.runtime.run_dir import RunDir

SUFFIXES = (".yaml", ".yml", ".json")


def recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def is_config(value: Any) -> bool:
    return isinstance(value, str) and value.endswith((*SUFFIXES, ".toml", ".jsonnet"))


def inline(source: Any) -> Any:
    """The mapping that `--config '{key: value}'` gives in place of a file. Any other source stays as it is."""
    is_text = isinstance(source, str) and (source.startswith("{") or ": " in source or ":\n" in source)
    if is_text and not os.path.exists(source):  # noqa: PTH110, as Path raises for a text that is too long
        values = yaml_files.parse(source.encode(errors="replace"), "--config")[0]
        return values if isinstance(values, dict) else source
    return source


def load(path: Path, loader: Any) -> dict[str, Any]:
    """Read a file with the loader of a project's parser."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        with chdir(path.parent):  # as jsonargparse does, for the files that this one includes
            values = loader(text)
    except Exception as error:
        raise ConfigError(f"{path}: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: a config is a mapping of keys to values, not a {type(values).__name__}.")
    return values


def beside(folder: Path, name: str, named_by: str) -> Path:
    """The file of a section, which a config in `folder` names."""
    return places.locate(name, named_by, folder) if urls.url_of(folder) else folder / name


def locate(name: str, relative_to: Path, named_by: str) -> tuple[Path, RunDir | None]:
    """Return the file that `name` means, and its run if it is a run's config."""
    path = places.locate(name, named_by, relative_to)
    run = RunDir(path.parent if path.name == "config.yaml" else path)
    if run.is_run():
        return run.config, run
    if path.exists() and not path.is_dir():
        return path, None
    if name in recipes():
        return recipes()[name], None
    if url := urls.url_of(path):
        raise ConfigError(f"{named_by}: there is no file or run at {url}, or no such bucket.")
    if path.is_dir():
        raise ConfigError(f"{named_by}: {path} is a folder, but not a run directory.")
    nearby = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*") if file.suffix in SUFFIXES]
    raise ConfigError(
        f"{named_by}: there is no file, run directory or recipe '{name}'.{suggest(name, [*nearby, *recipes()])}\n"
        f"Recipes: {', '.join(recipes())}"
    )
