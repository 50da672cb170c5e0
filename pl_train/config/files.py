"""Finds the file that `--config` or `base` names."""

from pathlib import Path

from pl_train.errors import ConfigError, suggest
from pl_train.runtime.run_dir import RunDir

SUFFIXES = (".yaml", ".yml", ".json")


def recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(name: str, relative_to: Path, named_by: str) -> tuple[Path, RunDir | None]:
    """Return the file that `name` means, and its run if it is a run's config."""
    path = relative_to / Path(name).expanduser()
    run = RunDir(path.parent if path.name == "config.yaml" else path)
    if run.is_run():
        return run.config, run
    if path.exists() and not path.is_dir():
        return path, None
    if name in recipes():
        return recipes()[name], None
    if path.is_dir():
        raise ConfigError(f"{named_by}: {path} is a folder, but not a run directory.")
    nearby = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*") if file.suffix in SUFFIXES]
    raise ConfigError(
        f"{named_by}: there is no file, run directory or recipe '{name}'.{suggest(name, [*nearby, *recipes()])}\n"
        f"Recipes: {', '.join(recipes())}"
    )
