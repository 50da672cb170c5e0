"""Generated CLIs, configs and flags give the objects that stock LightningCLI builds from them.

The cases leave out what docs/config.md lists as different. The first line of a failure has the seed.
"""

import json
import os
import random
import sys
import types
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml
from helpers import slow
from lightning.pytorch.cli import LightningCLI

from pl_train.cli import main
from pl_train.hooks import user_callbacks

DEEP = {"class_path": "parts.Deep", "init_args": {"heads": 4, "depth": 2}}
SPEC_AS_DATA = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 2}, "interval": "step"}
# Values that a file may give to the model, and flags that may follow. `M` stands for its key.
IN_FILE = {
    "rate": [0.5, 1, "1e-3"],
    "name": ["x", "007", "a: b", "true"],
    "label": [None, "y"],
    "sizes": [[3], []],
    "pair": [[2, 3]],
    "options": [{"j": 2}, {}],
    "schedule": [SPEC_AS_DATA],
    "kind": ["gated"],
    "window": [{"size": 5}, {"steps": [2, 3]}],
    "block": [DEEP, "Deep", {"init_args": {"act": "gelu"}}, "block.yaml"],
    "blocks": [[DEEP, {"class_path": "Block"}]],
    "make": [{"class_path": "torch.optim.Adam", "init_args": {"lr": 0.2}}, "torch.optim.Adagrad"],
    "vocabulary": ["words.txt"],
    "anything": [{"a": [1, None]}, "text", 3.5],
}
MODEL_FLAGS = [
    *("M.rate 2e-2", "M.rate=3", "M.name 12", "M.name true", "M.name [a]", "M.name 1.50", "M.label null", "M.label 5"),
    *("M.sizes [4,5]", "M.sizes+ 6", "M.sizes+=[7,8]", "M.pair [5,6]", "M.options.z 9", "M.kind plain"),
    *("M.window.size 8", "M.block.depth 5", "M.block.init_args.act tanh", "M.block parts.Deep M.block.heads 3"),
    *("M.blocks+ Deep M.blocks.heads 6", "M.make torch.optim.Adam M.make.eps 0.5", "M.anything 1e3", "M.anything a"),
]
OTHER_FLAGS = [
    "--trainer.logger CSVLogger --trainer.logger.save_dir logs --trainer.logger.name n",
    "--trainer.callbacks+ Marker --trainer.callbacks.mark 3 --trainer.callbacks.tags+ a",
    "--trainer.profiler SimpleProfiler --trainer.profiler.extended false",
    "--trainer.gradient_clip_val 0.5",
    "--trainer.max_time 00:01:00:00",
    "--trainer.limit_val_batches 1",
    "--seed_everything 4",
    "--data.batch 16",
    "--data.path=12345",
    "--optimizer.lr 0.7",
]


def generate(seed, folder):
    """Write a project's files, and return its command line and a function that calls its CLI."""
    import parts

    draw = random.Random(seed)

    def chance(probability=0.4):
        return draw.random() < probability

    is_fixed, mode = chance(0.5), draw.choice(["yaml", "omegaconf"])
    command, inside = draw.choice(["fit", "fit", "validate"]), "" if is_fixed else "init_args."
    has_cli = is_fixed or chance(0.7)
    links = [chance() and has_cli for _ in range(3)]

    class Cli(LightningCLI):
        def add_arguments_to_parser(self, parser):
            if links[0]:
                parser.link_arguments(f"data.{inside}batch", f"model.{inside}batch", lambda batch: batch + 1)
            if links[1]:
                parser.link_arguments("data.columns", f"model.{inside}columns", apply_on="instantiate")
            if links[2]:
                parser.add_lightning_class_args(parts.Marker, "guard")

    arguments = {name: draw.choice(values) for name, values in IN_FILE.items() if chance(0.3)}
    table = {"batch": draw.randint(1, 9)}
    values = {"trainer": {"accelerator": "cpu", "max_steps": 1, "enable_progress_bar": False}}
    values["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}} if chance() else None
    values["data"] = table if is_fixed else {"class_path": "parts.Table", "init_args": table}
    values["model"] = arguments
    if not is_fixed:
        values["model"] = {"class_path": draw.choice(["parts.Model", "parts.Bigger"]), "init_args": arguments}
    if links[2] and chance():
        values["guard"] = {"mark": 5}
    if chance():
        values["trainer"]["callbacks"] = [{"class_path": "parts.Marker", "init_args": {"mark": 1}}]
    where = folder / draw.choice([".", "configs"])
    where.mkdir(exist_ok=True)
    (where / "words.txt").touch()
    (where / "block.yaml").write_text(yaml.safe_dump(DEEP))

    has_sections, is_split = chance(0.3), chance(0.3)
    if (mode == "omegaconf" or not has_cli) and chance():
        mode, own = "omegaconf", is_split or chance()
        arguments["rate"] = 0.25
        root = "" if is_split else f"{command}." * has_sections + ("model." if own else "data.")
        arguments["anything"] = f"${{{root}{inside}{'rate' if own else 'batch'}}}"
    elif has_cli and mode == "yaml" and chance():
        arguments["label"] = "${left.alone}"
    if is_split:
        (where / "model.yaml").write_text(yaml.safe_dump(values["model"]))
        values["model"] = "model.yaml"
    values = {key: value for key, value in values.items() if value is not None}

    flags = [draw.choice(MODEL_FLAGS).replace("M.", f"--model.{draw.choice(['', inside])}") for _ in range(3)]
    flags += [each for each in OTHER_FLAGS if chance(0.2) and ("optimizer" in values or "optimizer" not in each)]
    if "${" in str(arguments.get("anything")):  # here a flag also changes what refers to its key
        flags = [each for each in flags if "rate" not in each and "batch " not in each]
    flags = " ".join(flags[draw.randint(0, 3) :]).split() + ["--guard.tags", "[g]"] * (links[2] and chance())
    if has_sections:
        values = {command: values, "predict": {"seed_everything": 99}}
    (where / "config.yaml").write_text(yaml.safe_dump(values))
    config = ["--config", str((where / "config.yaml").relative_to(folder))]

    options = {"parser_kwargs": {"parser_mode": mode}, "save_config_callback": None}
    if has_cli and chance():
        options["seed_everything_default"] = 21
    with_callback = has_cli and chance()
    if has_cli and chance():
        defaults = {"trainer": {"callbacks": [{"class_path": "parts.Marker"}], "accumulate_grad_batches": 2}}
        (folder / "defaults.yaml").write_text(yaml.safe_dump({command: defaults}))
        options["parser_kwargs"]["default_config_files"] = ["defaults.yaml"]
    if has_cli and chance(0.2):
        options["parser_kwargs"]["default_env"] = True
        os.environ[f"PL_{command.upper()}__TRAINER__LOG_EVERY_N_STEPS"] = "7"

    def call():
        classes = (parts.Model, parts.Table) if is_fixed else ()
        more = {"trainer_defaults": {"callbacks": [parts.Marker(8)], "min_steps": 1}} if with_callback else {}
        Cli(*classes, **options, **more)

    return [*config, command, *flags] if has_sections else [command, *config, *flags], call, has_cli


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    if hasattr(value, "given"):
        return [type(value).__name__.removeprefix("LazyInstance_"), plain(value.given)]
    if callable(value) and not hasattr(value, "absolute"):
        return repr(value([torch.zeros(1)]))
    return str(Path(value.absolute).resolve()) if hasattr(value, "absolute") else repr(value)


def describe(module):
    trainer = module.trainer
    names = ("max_steps", "min_steps", "gradient_clip_val", "accumulate_grad_batches", "log_every_n_steps")
    return {
        "model": plain(module),
        "hparams": sorted(module.hparams),
        "weights": module.layer.weight.tolist(),
        "data": plain(trainer.datamodule),
        "optimizers": repr(trainer.optimizers),
        "trainer": [getattr(trainer, name) for name in (*names, "limit_val_batches")],
        "callbacks": [plain(each) for each in user_callbacks(trainer) if hasattr(each, "given")],
        "timer": any(isinstance(each, pl.callbacks.Timer) for each in trainer.callbacks),
        "logger": trainer.logger.name,
        "profiler": [type(trainer.profiler).__name__, getattr(trainer.profiler, "extended", None)],
    }


def in_fork(cli, seed, side):
    """What the stock CLI builds, what we build, or what we build again from our run's config.yaml."""
    folder = cli.cwd / str(seed)
    folder.mkdir(exist_ok=True)

    def work():
        sys.path.insert(0, str(cli.cwd))
        line, call, has_cli = generate(seed, folder)
        print(seed, *line)
        record = lambda module, *_, **__: Path(side).write_text(json.dumps(describe(module)))  # noqa: E731
        sys.modules["parts"].Model.teardown = record
        sys.modules["generated"] = types.SimpleNamespace(call=call, __spec__=None)
        if side == "stock":
            sys.argv = ["main.py", *line]
            return call()
        if side == "again":
            return main(["fit" if "fit" in line else "validate", "-c", "run", "--pl_train.run.dir", "again run"])
        return main([*line, "--run.dir", "run", *["--cli", "generated:call"] * has_cli])

    result = cli.fork(work, cwd=folder).wait()
    return result, json.loads((folder / side).read_text()) if result.status == 0 else None


@pytest.mark.parametrize("seeds", [range(4), *(slow(range(first, first + 18)) for first in (4, 22))], ids=str)
def test_we_build_what_stock_builds(cli, seeds):
    cli.add("parts")
    compared = 0
    for seed in seeds:
        result, expected = in_fork(cli, seed, "stock")
        if expected is None:
            assert result.status == 2, result.out  # the flags do not fit the file
            continue
        for side in ("ours", "again"):
            result, built = in_fork(cli, seed, side)
            assert built == expected, result.out
        compared += 1
    assert compared >= 0.7 * len(seeds)
