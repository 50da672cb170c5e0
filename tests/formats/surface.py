"""Lists what users' scripts and configs can rely on: commands, flags, keys, defaults and exported names."""

import contextlib
import importlib
import inspect
import io
import json
import re
from pathlib import Path

import yaml

import pl_train
from pl_train.cli import main

PACKAGES = ("pl_train", "pl_train.data", "pl_train.tasks")
FLAG = re.compile(r"(?<![\w-])(?:--[a-z_]+|-[a-z])(?![\w-]|\.\w)")  # without the dotted keys in examples
# The optional sections, each with the least that switches it on.
SECTIONS = {name: {} for name in ("bitsandbytes", "wandb", "zero", "ema", "speed")} | {
    "weights": {"path": "start.pt"},
    "params": {"groups": [{"match": "head"}], "layer_decay": {"rate": 0.5, "layers": ["head"]}},
    "lr_scheduler": {"class_path": "pl_train.WarmupCosine"},
}
# Each is a config file and some flags. The result is the value of the file's one key.
SHORTHANDS = [
    *((f"{name}: {value}", "") for name in SECTIONS if not SECTIONS[name] for value in ("true", "false")),
    ("weights: start.pt", ""),
    ("weights: null", "--weights start.pt"),
    ("ema: null", "--ema"),
    ("ema: null", "--ema.decay=0.5"),
    ("ema: {decay: 0.5}", "--ema true"),
    ("ema: {decay: 0.5}", "--ema false"),
    ("run: {tags: [a]}", "--run.tags+ b"),
    ("optimizer: SGD", "--optimizer.lr 0.5"),
    ("lr_scheduler: pl_train.WarmupLinear", "--lr_scheduler.warmup_steps 3 --lr_scheduler.interval epoch"),
]


def read_surface(cli):
    """The surface as {part: {name: value}}, read in one fork."""
    path = cli.cwd / "surface.json"

    def write():
        path.write_text(json.dumps(_surface()))

    cli.fork(write).wait().ok()
    return json.loads(path.read_text())


def _surface():
    commands = re.findall(r"^  ([a-z]+)  ", _output("--help"), re.MULTILINE)
    flags = {"pl-train": _output("--help")} | {command: _output(command, "--help") for command in commands}
    completed = sorted(set(re.findall(r"--[a-z][\w.]*", _output("--print_completion", "bash"))))
    _output("init", "starter")
    Path("start.pt").touch()
    shorthands = {}
    for text, more in SHORTHANDS:
        key = text.partition(":")[0]
        shorthands |= _flatten(_printed_config(text, *more.split())[key], f"{text} {more}".strip() + f" => {key}")
    return {
        "commands": dict.fromkeys(commands, True),
        "flags": {f"{command} {flag}": True for command, text in flags.items() for flag in FLAG.findall(text)},
        "completion": dict.fromkeys(completed, True),
        "schema": dict(_schema_keys(json.loads(Path("starter/config.schema.json").read_text()))),
        "defaults": _flatten(_printed_config("{}")),
        "section_defaults": _flatten(
            {key: _printed_config(json.dumps({key: on}))[key] for key, on in SECTIONS.items()}
        ),
        "shorthands": shorthands,
        "python": dict(_exported_names()),
    }


def _output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = main(arguments)
        except SystemExit as exit:  # argparse's --help
            status = exit.code
    assert not status, arguments
    return printed.getvalue()


def _printed_config(text, *flags):
    Path("printed.yaml").write_text(text)
    return yaml.safe_load(_output("fit", "-c", "printed.yaml", *flags, "--print_config"))


def _flatten(value, path=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {path: value}
    return {
        name: leaf for key, item in value.items() for name, leaf in _flatten(item, f"{path}.{key}".lstrip(".")).items()
    }


def _schema_keys(schema, path=""):
    """Each key of a JSON schema, with its default and its choices."""
    if "default" in schema:
        yield f"{path} default", schema["default"]
    for choice in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path} accepts {json.dumps(choice)}", True
    for option in schema.get("anyOf", ()):
        yield from _schema_keys(option, path)
    if "items" in schema:
        yield from _schema_keys(schema["items"], f"{path}[]")
    for name, part in schema.get("properties", {}).items():
        yield (key := f"{path}.{name}".lstrip(".")), True
        yield from _schema_keys(part, key)


def _exported_names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            yield from _signature(f"{package.__name__}.{name}", getattr(package, name))
    for name, member in inspect.getmembers(pl_train.Run):
        if not name.startswith("_"):
            yield from _signature(f"pl_train.Run.{name}", member)


def _signature(name, value):
    is_exception = inspect.isclass(value) and issubclass(value, BaseException)
    kind = "class" if inspect.isclass(value) else "function" if callable(value) else "property"
    yield name, "exception" if is_exception else kind
    if is_exception or not callable(value):
        return
    for position, each in enumerate(inspect.signature(value).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})", True
        elif each.name != "self":
            place = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {position}"
            default = "required" if each.default is each.empty else f"default {each.default!r}"
            yield f"{name}({each.name})", f"{place}, {default}"
