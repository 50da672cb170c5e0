"""Hands an explanation over: to a notebook with the model, or to the terminal with files."""

import copy
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from pl_train.compat.attributes import forget_trainer
from pl_train.compat.patching import replaced
from pl_train.config.checked import Config
from pl_train.config.references import escape
from pl_train.errors import ConfigError
from pl_train.explain.explanation import Explanation, examine
from pl_train.failures import explained_lack_of_space
from pl_train.runner import Overrides, Runner, ours, pairs
from pl_train.runtime import files
from pl_train.runtime.checkpoint_io import peek
from pl_train.runtime.console import print_block
from pl_train.runtime.isolation import isolated
from pl_train.start.evaluation import for_evaluation
from pl_train.start.named import Origin, run_to_open


def explain(runner: Runner, step: int | None, overrides: Overrides) -> Explanation | None:
    """Return None on a launcher's other ranks."""
    if step is not None and (not hasattr(step, "__index__") or step < 0):
        raise ConfigError(f"explain takes a step of metrics.jsonl, counted from 0, and not {step!r:.60}.")
    with isolated(), explained_lack_of_space(), ExitStack() as claims:
        config = runner.configure(overrides, "fit")
        if not (outcome := _examine(runner, config, None if step is None else int(step), claims)):
            return None
        found, origin = outcome
        found.model = _model_at(runner, origin, overrides)
        return found


def print_explanation(runner: Runner, step: int | None, out: str | None) -> None:
    folder = None if out is None else _checked_folder(out)
    with isolated(), explained_lack_of_space(), ExitStack() as claims:
        config = runner.configure((), "fit")
        if outcome := _examine(runner, config, step, claims):
            found, origin = outcome
            print(config.secrets.hide(repr(found)))
            if folder:
                print_block({"saved": f"{', '.join(_save(found, origin, folder))} in {folder}"})


def _examine(runner: Runner, config: Config, step: int | None, claims: ExitStack) -> tuple[Explanation, Origin] | None:
    claims.enter_context(config.secrets.hidden_in_errors())
    run_dir = run_to_open(config, runner.own_run())
    return examine(runner.replayer(config, claims), run_dir, step)


def _model_at(runner: Runner, origin: Origin, overrides: Overrides) -> LightningModule:
    """A model of its own with training's weights, whose `training_step` can be called."""
    objects = {key: _copy(each) if key == "model" else each for key, each in runner.objects.items()}
    at_step = ours({"run.dir": escape(origin.run_dir.name), "ema": False, "ckpt_path": f"step:{origin.step}"})
    config = Config(runner.sources, [*runner.overrides, *pairs(overrides), *at_step], objects)
    context = runner.load_model(config, for_evaluation(config, "export", origin=origin))
    assert context.trainer
    context.trainer.fit_loop.load_state_dict(peek(origin.path, config.settings.trusted)["loops"]["fit_loop"])
    vars(context.model)["log"] = _log_nothing
    return context.model


def _copy(model: LightningModule) -> LightningModule:
    """A deep copy, even of a model that has kept a loss, which torch refuses to copy."""
    stock_copy = Tensor.__deepcopy__

    def copy_detached(tensor: Tensor, memo: dict[int, Any]) -> Any:
        return stock_copy(tensor if tensor.is_leaf else tensor.detach().clone(), memo)

    forget_trainer(model)
    with replaced(Tensor, "__deepcopy__", copy_detached):
        return copy.deepcopy(model)


def _log_nothing(*_: Any, **__: Any) -> None:
    """Stand in for `self.log`, which Lightning refuses outside its loops."""


def _checked_folder(given: str) -> Path:
    folder = files.local_path(given, "--out")
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"--out: {folder} is a file, not a folder.")
    if any(folder.glob("*")):
        raise ConfigError(f"--out: {folder} is not empty. Name a new or empty folder.")
    return folder


def _save(found: Explanation, origin: Origin, folder: Path) -> list[str]:
    """Write the checkpoint and the batches, and return their names."""
    batches = {"batch.pt": found.batch}
    if sum(map(len, found.batches)) > 1:
        batches |= {f"batch-rank{n}-{k}.pt": each for n, own in enumerate(found.batches) for k, each in enumerate(own)}
    batches, checkpoint = {name: each for name, each in batches.items() if each is not None}, f"step-{found.step}.ckpt"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.atomic_path(folder / checkpoint) as partial:
            (shutil.copytree if origin.path.is_dir() else shutil.copyfile)(origin.path, partial)
        for name, batch in batches.items():
            with files.atomic_path(folder / name) as partial, partial.open("wb") as file:
                torch.save(batch, file, pickle_module=cloudpickle)
    except OSError as error:
        raise ConfigError(f"--out: cannot write in {folder}: {error.strerror}.") from None
    return [checkpoint, *batches]
