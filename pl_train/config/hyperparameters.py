"""The model's arguments that a config leaves to the checkpoint that it names, as LightningCLI lets it."""

import sys
from typing import Any

from pl_train.compat.cli_parser import Parser
from pl_train.config.explain import arguments_of
from pl_train.errors import ConfigError, abbreviate
from pl_train.runtime import checkpoint_io
from pl_train.runtime.remote.local_copy import pointer_at
from pl_train.runtime.remote.places import locate


def from_checkpoint(values: dict[str, Any], parser: Parser, is_project: bool, notes: list[str]) -> dict[str, Any]:
    """Return the `model` to merge the config over, given the config's merged `values`."""
    path, given, trusted = values.get("ckpt_path"), values.get("model") or {}, values.get("weights_only") is False
    if not isinstance(path, str) or not isinstance(given, dict) or "ckpt_path" in parser.keys:
        return {}
    try:
        if pointer_at(file := locate(path, "ckpt_path")) and not is_project:
            return {}  # as below, without a download
        checkpoint = checkpoint_io.peek(file, trusted)
    except (ConfigError, OSError):  # for `start` to report
        return {}
    if checkpoint_io.entries(checkpoint) and not is_project:
        return {}  # a run of ours has a whole config
    saved = checkpoint_io.plain(checkpoint.get("hyper_parameters", {}))
    if "model" not in parser.classes:
        names = [key.split(".")[1] for key in parser.dotted_keys if key.startswith("model.")]
        return _unset(saved, names, given, parser, trusted, notes)
    class_path, named = saved.get("_class_path", given.get("class_path")), given.get("class_path")
    # A checkpoint does not get to choose what is imported.
    if not isinstance(class_path, str) or not _is_imported(class_path):
        return {}
    if named and not f".{class_path}".endswith(f".{named}"):
        return {}
    arguments = _unset(saved, arguments_of(class_path), given.get("init_args") or {}, parser, trusted, notes)
    return {"class_path": class_path, "init_args": arguments}


def _is_imported(class_path: str) -> bool:
    module, _, name = class_path.rpartition(".")
    return isinstance(getattr(sys.modules.get(module), name, None), type)


def _unset(
    saved: dict[str, Any], names: list[str], given: dict[str, Any], parser: Parser, trusted: bool, notes: list[str]
) -> dict[str, Any]:
    linked = {key.removeprefix("model.").removeprefix("init_args.") for key in parser.link_targets}
    unset = {name: saved[name] for name in names if name in saved and name not in given and name not in linked}
    if classes := [name for name, value in unset.items() if "class_path" in repr(value) and not trusted]:
        notes.append(
            f"The config leaves the model's {abbreviate(classes)} at the default. To build the classes that the "
            "checkpoint has there, add `--weights_only false`."
        )
    return {name: value for name, value in unset.items() if name not in classes}
