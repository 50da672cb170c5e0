"""Lists each start of `fit` in summary.json, and keeps the config and the source that it had."""

import json
import os
import platform
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

import pl_train
from pl_train.compat.loop_state import current_step
from pl_train.errors import TrainingError
from pl_train.feature import Context, Feature
from pl_train.features.history.parent import keep_parent
from pl_train.features.history.source import SourceKeeper
from pl_train.runtime import inputs
from pl_train.runtime.attempts import Attempt, attempts_of
from pl_train.runtime.files import write_text
from pl_train.runtime.remote.local_copy import fetched


def provenance(command: str) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], stderr=subprocess.DEVNULL, text=True, timeout=10).strip()

    try:
        changed = git("--no-optional-locks", "status", "--porcelain", "-uno")
        commit = {"commit": git("rev-parse", "HEAD"), "dirty": bool(changed)}
    except (OSError, subprocess.SubprocessError):
        commit = None
    versions = {"pl-train": pl_train.__version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "lightning")}
    return {"versions": versions, "git": commit, "command": command, "slurm_job": os.environ.get("SLURM_JOB_ID")}


class Attempts(Feature):
    """Records this attempt on rank 0. A resume does so only once it trains, so that a refused one leaves no trace."""

    before = {"RunRecord": "it replaces the config.yaml of a run that has not listed its attempts"}
    saves = {"attempt": "The number of the attempt that wrote the checkpoint."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._run_dir = context.start.run_dir
        self._all: list[Attempt] = []
        self._trainer: Trainer | None = None  # while it trains
        self._modules = 0  # how many were imported when the source was last looked at

    def is_enabled(self) -> bool:
        return self.ranks.rank == 0 and not self.context.replay

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        if not self.context.saved_by_this_run:
            self._begin()

    def _begin(self) -> None:
        context, run_dir, start = self.context, self._run_dir, self.context.start
        facts = provenance(context.config.secrets.hide(context.command_line or "pl_train.Run"))
        attempts = attempts_of(run_dir)
        run_dir.attempts.mkdir(exist_ok=True)
        if attempts and "config" not in attempts[0] and run_dir.config.exists():
            self._keep(attempts, "config", run_dir.config.read_text(encoding="utf-8"))
        is_built = "model" not in context.config.objects
        how = "resume" if context.saved_by_this_run else "branch" if start.ckpt_path else "new"
        attempts.append(
            {"number": len(attempts) + 1, "started": datetime.now().astimezone().isoformat(timespec="seconds")}
            | {"command": facts["command"], "commit": None, **(facts["git"] or {}), "host": socket.gethostname()}
            | {"torch": facts["versions"]["torch"], "accelerator": self.ranks.layout.accelerator}
            | {"ranks": self.ranks.size, "threads": torch.get_num_threads()}
            | {"start": how if is_built or how != "new" else "object", "from_step": context.start_step}
            | {"to_step": context.start_step, "before_validation": context.saved.get("position") == "validation"}
        )
        if how == "resume" and start.changes:
            attempts[-1]["changed"] = {key: str(was) for key, (was, _) in start.changes.items()}
        self._keep(attempts, "config", context.config.to_yaml(context.config.for_run(start)))
        parent = {} if how == "resume" else {"parent": keep_parent(context)}
        self._all = attempts
        run_dir.update_summary(attempts=attempts, **facts, **parent)

    def _keep(self, attempts: list[Attempt], key: str, text: str) -> None:
        """Give the last attempt a file with `text`: that of the one before, if it is the same."""
        attempt, before = attempts[-1], attempts[-2].get(key) if attempts[1:] else None
        with suppress(OSError):
            if before and fetched(self._run_dir.path / before).read_bytes() == text.encode():
                attempt[key] = before
                return
        path = self._run_dir.attempts / f"{attempt['number']}.{'yaml' if key == 'config' else 'json'}"
        write_text(path, text)
        attempt[key] = str(path.relative_to(self._run_dir.path))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._all:
            self._begin()
        config, run_dir = self.context.config, self._run_dir
        self._trainer, self._source = trainer, SourceKeeper(self.context, self._all)
        keys = [key for key in dict.fromkeys(("model", "data", *config.project_keys)) if key != "trainer"]
        self._data = inputs.data_files([config.secrets.mask(config.values.get(key)) for key in keys], run_dir.path)
        self._note_inputs()

    def _note_inputs(self) -> None:
        """Called again as training goes on, for what the user's code imports late."""
        if self._trainer and self._modules != len(sys.modules):
            is_first, self._modules = not self._modules, len(sys.modules)
            if self._source.add_imported() or is_first:
                self._all[-1]["source"] = self._source.folder
                text = json.dumps({"source": self._source.entries, "data": self._data}, indent=1)
                self._keep(self._all, "inputs", text)
                self._run_dir.update_summary(attempts=self._all)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        self._note_inputs()
        return {"attempt": len(self._all)} if self._all else {}

    def on_training_ending(self, trainer: Trainer) -> None:
        self._note_inputs()
        self.summary()
        self._trainer = None

    def on_failure(self, error: BaseException) -> None:
        with suppress(OSError, TrainingError):
            self._note_inputs()

    def summary(self) -> dict[str, Any]:
        if self._trainer:
            self._all[-1]["to_step"] = max(current_step(self._trainer), self.context.start_step)
        return {"attempts": self._all} if self._all else {}
