"""Works out how to get to a step of a run: from which checkpoint, and through which attempts."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pl_train.errors import ConfigError
from pl_train.feature import ReplayJob
from pl_train.runtime import checkpoint_io, files, yaml_files
from pl_train.runtime.attempts import Attempt, attempts_of, config_of, in_force, is_superseded
from pl_train.runtime.remote import places
from pl_train.runtime.remote.local_copy import fetched, pointer_at
from pl_train.runtime.run_dir import RunDir, follows_training, number_in
from pl_train.start.named import Origin

Record = dict[int, dict[str, list[Any]]]  # the logged values, by step and name


class Saved(NamedTuple):
    """A checkpoint to start from."""

    step: int
    is_exact: bool  # whether it is the state before that step, and holds training's own weights
    path: Path
    is_parents: bool = False


@dataclass
class Leg:
    """The part of a replay that one attempt has trained."""

    run_dir: RunDir
    attempt: Attempt
    first: int
    base: Path | None
    is_branch: bool
    job: ReplayJob


class Timeline:
    """A run's history. Nothing here changes the run."""

    def __init__(self, run_dir: RunDir, trusted: bool) -> None:
        self.run_dir, self.summary, self._trusted = run_dir, run_dir.read_summary(), trusted
        self._attempts = attempts_of(run_dir)
        if not self._attempts:
            raise ConfigError(f"{run_dir.name} has trained no step.")
        self._in_force = in_force(self._attempts)
        self._first = self._in_force[0]["from_step"]
        self.record: Record = {}
        for row in run_dir.read_metrics():
            for name in row.keys() - {"step", "epoch"} if type(row.get("step")) is int else ():
                self.record.setdefault(row["step"], {}).setdefault(name, []).append(row[name])
        self.reached = self._attempts[-1]["to_step"]
        if self.summary["status"] not in ("finished", "interrupted"):  # the summary lags behind the metrics
            self.reached = max(self.reached, max(self.record, default=-1) + 1)

    def plan(self, step: int, inspects: bool, scratch: Path) -> tuple[Origin, list[Leg]]:
        """Return where the state before `step` will be, once the legs have run. One that `inspects` runs it too."""
        name, parent = self.run_dir.name, self.summary.get("parent") or {}
        if step < self._first:
            advice = f" For earlier ones, use `--config {parent['dir']}`." if parent.get("dir") else ""
            raise ConfigError(f"{name} has no step {step:,}: it starts at step {self._first:,}.{advice}")
        base = self._nearest(step, scratch)
        reached = max(self.reached, base.step if base else 0)
        if step > reached - (inspects and self.summary["status"] != "failed"):
            trained = f"its last is step {reached - 1:,}" if reached > self._first else "it has recorded none"
            ending = f", and step:{reached} is the state after that" if reached > self._first and not inspects else ""
            raise ConfigError(f"{name} has not trained step {step - (not inspects):,}: {trained}{ending}.")
        is_saved = bool(base and base.step == step and base.is_exact)
        legs = [] if is_saved and not inspects else self._legs(base, step, inspects, is_saved, scratch)
        path = (
            base.path if base and is_saved else next(each.job.checkpoint for each in reversed(legs) if each.job.saves)
        )
        return Origin(path, self.run_dir, step, is_temporary=path.is_relative_to(scratch), is_replayed=bool(legs)), legs

    def _legs(self, base: Saved | None, step: int, inspects: bool, is_saved: bool, scratch: Path) -> list[Leg]:
        first, path = (base.step, base.path) if base else (0, None)
        initial = None if base else self._how_to_start(step)
        legs: list[Leg] = []
        for attempt, following in itertools.zip_longest(self._in_force, self._in_force[1:]):
            end = following["from_step"] if following else None
            is_last = end is None or end >= step + inspects
            if not is_last and end is not None and end <= first:
                continue
            stop = step if is_last or end is None else end
            until = self._verifying(step + inspects, attempt, end) if is_last else stop
            record = {number: row for number, row in self.record.items() if first - 1 <= number < until}
            job = ReplayJob(scratch / str(len(legs)), (self.run_dir.name, self.summary.get("id")), stop, until, record)
            job.before_validation = not is_last and stop < step and following["before_validation"]
            job.saves = not (is_saved or (bool(legs) and legs[-1].job.step == step))
            job.inspects, job.initial = inspects and is_last, None if legs else initial
            legs.append(Leg(self.run_dir, attempt, first, path, bool(base and base.is_parents and not legs), job))
            first, path = stop, job.checkpoint
            if is_last:
                break
        return legs

    def _verifying(self, wanted: int, attempt: Attempt, end: int | None) -> int:
        """Where to stop. A replay goes on to the next logged row, which shows that the steps before it were right."""
        config = yaml_files.read(config_of(self.run_dir, attempt))[0]
        latest = wanted + ((config.get("trainer") or {}).get("log_every_n_steps") or 50)
        steps = range(max(wanted - 1, 0), latest if end is None else min(latest, end))
        return next((step + 1 for step in steps if any(map(follows_training, self.record.get(step, ())))), wanted)

    def _how_to_start(self, step: int) -> Path | None:
        """Refuse a run whose start cannot be made again. Return its first weights, if a config cannot build them."""
        start = next(each["start"] for each in reversed(self._attempts) if each["start"] != "resume")
        config = yaml_files.read(config_of(self.run_dir, self._in_force[0]))[0]
        if start == "object" and fetched(self.run_dir.initial_weights).exists():
            return self.run_dir.initial_weights
        if start == "new" and config.get("seed_everything") is not False:
            return None
        why = {"new": "it has no seed", "object": "its model was given as an object"}
        raise ConfigError(
            f"{self.run_dir.name} has no checkpoint from before step {step:,}, and cannot be replayed from its start, "
            f"as {why.get(start, 'the checkpoint that it began with is gone')}. checkpoint.keep_every keeps a history."
        )

    def _nearest(self, step: int, scratch: Path) -> Saved | None:
        """The latest intact checkpoint that is not past `step`. Those in object storage are opened sparingly."""
        run_dir, found = self.run_dir, []
        history = (each for each in run_dir.history_checkpoints() if number_in(each) <= step)
        if newest := next(filter(None, (self._open(each, step) for each in history)), None):
            if newest.step == step:
                return newest
            found.append(newest)
        # In manual optimization, a best checkpoint's number may be larger than its step.
        floor = newest.step if newest else -1
        best = [each for each in run_dir.kept_checkpoints() if floor < number_in(each) <= step or not pointer_at(each)]
        may_lag = step >= self.reached or self.summary["status"] not in ("finished", "interrupted")
        rolling = [run_dir.last] * (may_lag or not pointer_at(run_dir.last))
        rolling += [run_dir.previous] * (not pointer_at(run_dir.previous))
        for path in filter(Path.exists, [*best, *rolling]):
            if run_dir.may_be_running() and not run_dir.url and self._open(path, step, verifies=False):
                with suppress(FileNotFoundError):  # training is about to replace it
                    files.link(path, path := scratch / path.name)
            found += filter(None, [self._open(path, step, verifies=False)])
        for saved in sorted(found, reverse=True):
            if saved is newest or self._open(saved.path, step):
                return saved
        return self._parents()

    def _open(self, path: Path, step: int, verifies: bool = True) -> Saved | None:
        try:
            checkpoint = checkpoint_io.peek(path, self._trusted) if path.exists() else {}
            saved, at = checkpoint_io.entries(checkpoint), checkpoint_io.step_of(checkpoint)
            if not saved.get("position") or saved.get("run_id") != self.summary.get("id") or at > step:
                return None
            is_scored = "unswapped" in saved  # it holds the weights that were validated, which `step:N` does not mean
            if is_superseded(self._attempts, saved.get("attempt", 1), at) or (is_scored and at == step):
                return None
            if verifies:
                checkpoint_io.verify(path)
        except checkpoint_io.DamagedError:
            print(f"{path} is damaged, so it is not used.")
            return None
        return Saved(at, saved["position"] != "validation", path)

    def _parents(self) -> Saved | None:
        parent, path = self.summary.get("parent") or {}, self.run_dir.parent_checkpoint
        if not path.exists() and parent.get("checkpoint"):
            path = places.locate(parent["checkpoint"], "ckpt_path")
        checkpoint = checkpoint_io.peek(path, self._trusted) if parent and path.exists() else None
        saved = checkpoint_io.entries(checkpoint or {})
        is_same = path == self.run_dir.parent_checkpoint or parent.get("id") in (None, saved.get("run_id"))
        if not checkpoint or not is_same or checkpoint_io.step_of(checkpoint) != parent["step"]:
            return None
        return Saved(parent["step"], saved.get("position") != "validation", path, is_parents=True)
