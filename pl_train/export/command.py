"""Chooses the weights to export, and writes them in the format that was asked for."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pl_train.config.checked import Config
from pl_train.config.references import escape
from pl_train.errors import ConfigError, require_extra
from pl_train.export.folder import checked_folder
from pl_train.export.pretrained import FORMATS, AsBuilt, write_folder
from pl_train.export.single_file import checked_target, write_safetensors
from pl_train.feature import Start
from pl_train.runner import Overrides, Runner, ours, pairs
from pl_train.runtime import checkpoint_io
from pl_train.runtime.averaging import average
from pl_train.runtime.console import print_block
from pl_train.runtime.isolation import isolated
from pl_train.start.evaluation import for_evaluation
from pl_train.start.named import all_checkpoints

Weights = Mapping[str, Any]


def export(runner: Runner, out: str | Path, overrides: Overrides, format: str | None, module: str | None) -> Path | str:
    if format not in (None, *FORMATS) or (module is not None and not format):
        raise ConfigError("--format is hf or adapter, and --module goes with it. Without both, export writes one file.")
    if format:
        require_extra("transformers", "hf", f"--format {format}")
    with isolated(), ExitStack() as claims:
        out = (checked_folder if format else checked_target)(out)
        config = runner.configure(overrides, "fit")
        averaged = {
            name: runner.configure([*pairs(overrides), *ours({"ckpt_path": escape(name)})], "fit")
            for name in config.averaged
        }
        chosen = {name: (each, _start(runner, each, claims)) for name, each in (averaged or {"": config}).items()}

        def weights() -> Weights:
            return average([(name, _weights(runner, *each)) for name, each in chosen.items()])

        if format:
            config, start = [*chosen.values()][-1]
            _export_folder(runner, config, start, weights() if averaged else None, out, format, module)
        else:
            write_safetensors(weights(), out)
    return out


def _start(runner: Runner, config: Config, claims: ExitStack) -> Start:
    all_checkpoints(config, "export", None)  # which refuses `all`
    origin = runner.open_step(config, "export", claims)
    start = for_evaluation(config, "export", is_edited=runner.edited_model() is not None, origin=origin)
    print_block({"using": start.source})
    for message in start.messages:
        print(config.secrets.hide(message))
    return start


def _weights(runner: Runner, config: Config, start: Start) -> Weights:
    checkpoint = checkpoint_io.peek(start.ckpt_path, config.settings.trusted) if start.ckpt_path else {}
    if "state_dict" in checkpoint and not checkpoint_io.left_out(checkpoint):
        return checkpoint["state_dict"] | (checkpoint_io.unaveraged(checkpoint) if config.turns_off("ema") else {})
    edited = runner.edited_model()
    model = edited if edited is not None and start.keeps_weights else runner.load_model(config, start).model
    # A copy, as the next of a list is loaded into the same object.
    return copy.deepcopy(model.state_dict()) if "model" in runner.objects else model.state_dict()


def _export_folder(
    runner: Runner, config: Config, start: Start, mean: Weights | None, out: Path | str, format: str, module: str | None
) -> None:
    edited, is_given = runner.edited_model(), "model" in runner.objects
    as_built = runner.as_given if is_given else AsBuilt(config.values["trainer"]["precision"])
    if edited is not None and start.keeps_weights:
        model, data = edited, runner.given_or_built("data")
    else:
        context = runner.load_model(config, start, as_built.join)
        model, data = context.model, context.data
        if mean is not None:
            model.load_state_dict(mean)
            runner.remember(context)
    write_folder(model, data, as_built.trained(model), out, format, module, model is edited or is_given)
