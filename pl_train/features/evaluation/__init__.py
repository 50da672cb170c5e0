"""`evaluation`: Evaluate exactly or under a seed; test after fit."""

import json
import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from pl_train.compat.loaders import changed_loader
from pl_train.feature import Feature, Section
from pl_train.runtime import rng
from pl_train.runtime.console import print_block
from pl_train.runtime.files import write_text
from pl_train.runtime.remote.urls import shown, url_of
from pl_train.runtime.run_dir import RunDir


@dataclass
class Settings(Section):
    """How validation and tests run.

    Args:
        exact: On several ranks, count each sample once. False pads the ranks to equal shards, as Lightning does.
        seed: Validate and test under this seed, and leave training's RNG state as it was.
        at_end: If a run ends between validations, validate its final weights too, so that they can be the best.
        test_after_fit: Test the best checkpoint once `fit` has finished.
    """

    exact: bool = True
    seed: int | None = None
    at_end: bool = True
    test_after_fit: bool = False

    free_on_resume = ("exact", "at_end", "test_after_fit")
    in_dry_run = {"at_end": False, "test_after_fit": False}

    def follow_up(self, run_dir: RunDir, has_trained: bool) -> tuple[str, dict[str, Any]] | None:
        is_due = self.test_after_fit and (has_trained or not _is_tested(run_dir))
        weights = run_dir.trained_weights()
        return ("test", {"ckpt_path": weights and (url_of(weights) or weights), "wandb": False}) if is_due else None


class Evaluation(Feature):
    """Seeds each evaluation if asked, and writes the metrics of `validate` and `test` to the eval folder."""

    commands = ("fit", "validate", "test")

    def is_enabled(self) -> bool:
        return True

    def choose_evaluation_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        return list(map(_unrounded, loaders)) if self.settings.exact else loaders

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        if self.settings.seed is None:
            return nullcontext()
        devices = {trainer.strategy.root_device, *(each.device for each in trainer.lightning_module.parameters())}
        return rng.seeded((self.settings.seed + trainer.global_rank) % 2**32, list(devices))

    def finish(self, trainer: Trainer, result: Any) -> Any:
        if self.context.command == "fit":
            return result
        metrics = {name: value for each in result for name, value in each.items()}
        if self.ranks.rank == 0:
            path = self.context.folder / f"{self.context.command}.json"
            floats = {name: value for name, value in metrics.items() if isinstance(value, float)}
            nulls = {name: None for name, value in floats.items() if not math.isfinite(value)}  # which JSON lacks
            if self.context.start.has_default_weights or not self.context.start.is_one_of_all:
                write_text(path, json.dumps(metrics | nulls, indent=2) + "\n")
            else:
                path = self.context.start.run_dir.evaluations
            self._add_to_history(metrics | nulls)
            texts = {name: f"{value:.6g}" if name in floats else str(value) for name, value in metrics.items()}
            print_block((texts if self.context.config.settings.verbose else {}) | {"saved": shown(path)})
        return metrics

    def _add_to_history(self, metrics: dict[str, Any]) -> None:
        context, start = self.context, self.context.start
        checkpoint = shown(start.ckpt_path) if start.ckpt_path else start.source
        summary = start.run_dir.read_summary()
        entry = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": context.command,
            "run_id": summary.get("id"),
            "run_step": summary.get("step"),
            "checkpoint": context.config.settings.ckpt_path if start.is_temporary else checkpoint,
            "step": context.start_step if start.ckpt_path else None,
            "is_default": start.has_default_weights,
            "changes": {key: new for key, (_, new) in start.changes.items()},
        }
        line = json.dumps(context.config.secrets.mask(entry) | {"metrics": metrics}, default=str).encode()
        with start.run_dir.evaluations.open("a+b", buffering=0) as file:  # one write, as others may be appending
            is_torn = file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write(b"\n" * bool(is_torn) + line + b"\n")


def _is_tested(run_dir: RunDir) -> bool:
    """Whether there has been a test since the run last trained."""
    steps = [each.get("run_step") for each in run_dir.read_evaluations() if each.get("command") == "test"]
    return (run_dir.eval / "test.json").exists() and steps[-1:] in ([], [run_dir.read_summary().get("step")])


def _unrounded(loader: Any) -> Any:
    """The training loaders of `pl_train.data` repeat samples to fill their batches and their ranks."""
    for_evaluation = getattr(getattr(loader, "sampler", None), "pl_train_for_evaluation", None)
    return changed_loader(loader, sampler=for_evaluation()) if for_evaluation and type(loader) is DataLoader else loader
