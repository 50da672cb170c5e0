"""Takes trials of a search, one after another, until there are enough."""

import json
import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pl_train.commands.grid import CONFIG, Point
from pl_train.commands.space import Range
from pl_train.commands.sweep import trials
from pl_train.commands.sweep.pruner import Pruner
from pl_train.commands.sweep.trials import Trial, best_of
from pl_train.commands.sweep.worker import Worker
from pl_train.config import changes, schema
from pl_train.config.layers import OURS, Flag
from pl_train.errors import ConfigError, Diverged, RunInUse, Stopped, TrainingError, require_extra
from pl_train.runtime.console import print_block
from pl_train.runtime.files import local_path
from pl_train.runtime.locks import file_lock
from pl_train.runtime.run_dir import describe_best


def search(configs: Sequence[str], overrides: Point, space: dict[str, Range], count: int, command_line: str) -> int:
    require_extra("optuna", "search", "--search")
    longest = max(len(each.values) for each in space.values())
    samples = [
        _point({key: str(each.values[n % len(each.values)]) for key, each in space.items()}) for n in range(longest)
    ]
    return Search(Worker(configs, overrides, samples, "--search", command_line), space, count).run()


def _point(params: dict[str, str]) -> Point:
    return [(key, Flag(text)) for key, text in params.items()]


def _name(number: int) -> str:
    return f"trial-{number}"


def _is_debug(record: dict[str, Any]) -> bool:
    return any(map(schema.is_debug_run, record.get("configs", ())))


class Search:
    """A worker holds a lock for its trial, so that one without a holder is a dead worker's."""

    def __init__(self, worker: Worker, space: dict[str, Range], count: int) -> None:
        self._worker, self._space, self._count = worker, space, count
        self._folder = local_path(worker.folder, "The folder of a search").absolute()
        self._tried: set[int] = set()  # by this worker, without an end
        seed = worker.sampled[0]["seed_everything"]
        self._seed = seed if type(seed) is int else 0
        try:
            with trials.opened(self._folder) as record:
                self._check_same_search(record)
        except OSError as error:
            raise ConfigError(f"Cannot write in {worker.folder}: {error.strerror}.") from None

    def _check_same_search(self, record: dict[str, Any]) -> None:
        now = json.loads(json.dumps({"space": self._space, "configs": self._worker.sampled}, default=str))
        if _is_debug(record) and not _is_debug(now):  # `fit` replaces its runs
            record["trials"] = []
        has_results = any(each["scores"] or each["state"] == "finished" for each in record["trials"])
        if record.get("space") != now["space"]:
            if has_results or any(self._worker.run_dir(_name(n)).last.exists() for n in range(len(record["trials"]))):
                raise ConfigError(f"{self._worker.folder} holds a search of other ranges. Set another run.dir.")
            record["trials"] = []
        if not has_results:  # so a wrong config can be mended
            record.update(now)
        changed: dict[str, Any] = {}
        for old, new in zip(record["configs"], now["configs"], strict=True):
            changed |= changes.trial_changes(old, new)
        if changed:
            raise ConfigError(
                f"The config differs from the one that the trials in {self._worker.folder} have had:\n"
                f"{changes.describe(changed)}\nSet another run.dir."
            )

    def run(self) -> int:
        while True:
            with ExitStack() as lock:
                number, held = self._take(lock)
                if number is not None:
                    self._train(number)
                    continue
            if not (held and self._worker.waits()):
                return self._conclude(held)

    def _take(self, stack: ExitStack) -> tuple[int | None, list[int]]:
        """Lock a trial that has not ended, or else a new one. Also return those that others hold."""
        from pl_train.commands.sweep.sampler import propose

        held = []
        with trials.opened(self._folder) as record:
            found: list[Trial] = record["trials"]
            for number, trial in enumerate(found):
                is_retried = trial["state"] == "failed" and trial["ended"] < self._worker.began
                if (trial["state"] is None or is_retried) and number not in self._tried:
                    if not self._worker.run_dir(_name(number)).may_be_running() and self._lock(stack, number):
                        trial["state"] = None
                        return number, []
                    held.append(number)
            if len(found) < self._count and (params := propose(self._space, found, self._seed)):
                found.append({"params": params, "state": None, "scores": [], "is_behind": False})
                self._lock(stack, len(found) - 1)
                return len(found) - 1, []
        return None, held

    def _lock(self, stack: ExitStack, number: int) -> bool:
        with suppress(TimeoutError):
            stack.enter_context(file_lock(self._folder / ".locks" / _name(number), timeout=0))
            return True
        return False

    def _trial(self, number: int) -> Trial:
        with trials.opened(self._folder) as record:
            return record["trials"][number]

    def _train(self, number: int) -> None:
        worker, name, trial = self._worker, _name(number), self._trial(number)
        values = " ".join(f"{key}={text}" for key, text in trial["params"].items())
        state = "pruned" if trial["is_behind"] else "finished"
        try:
            if not trial["is_behind"]:  # else its worker has died just after the decision
                heading = f"{name}, of {max(self._count, number + 1)}: {values}"
                worker.fit(name, heading, _point(trial["params"]), Pruner(self._folder, number).join)
        except RunInUse:
            return
        except Stopped as stopped:
            if stopped.is_from_outside or not self._trial(number)["is_behind"]:
                print(f"The sweep stopped at {name}. The same command resumes it.")
                raise
            state = "pruned"
        except (ConfigError, TrainingError) as error:
            worker.note_failure(name, error)
            state = "diverged" if isinstance(error, Diverged) else "failed"
        self._end(number, state)

    def _end(self, number: int, state: str) -> None:
        worker, name = self._worker, _name(number)
        summary = (run_dir := worker.run_dir(name)).read_summary()
        if state == "pruned" and summary.get("status") != "finished":
            run_dir.update_summary(status="pruned")
        if state == "diverged":  # which is a result, and would be again
            del worker.failures[name]
        self._tried.add(number)
        with trials.opened(self._folder) as record:
            trial, best = record["trials"][number], summary.get("best")
            if state == "finished" and not (best or trial["scores"]):
                raise ConfigError(
                    "A search needs a metric to compare trials by. Log val_loss, or set checkpoint.monitor."
                )
            result = best["value"] * (1 if best["mode"] == "min" else -1) if best else best_of(trial)
            trial.update(
                state=state, ended=time.time(), result=result if state == "finished" and result < float("inf") else None
            )

    def _conclude(self, held: list[int]) -> int:
        worker = self._worker
        with trials.opened(self._folder) as record:
            found: list[Trial] = record["trials"]
        for number in (n for n, trial in enumerate(found) if trial["state"] == "failed"):
            worker.failures.setdefault(_name(number), f"in another worker. See {worker.run_dir(_name(number)).log}")
        status = worker.conclude(list(map(_name, range(len(found)))), list(map(_name, held)), "trial")
        if len(found) < self._count:
            print(f"\nAll {len(found)} combinations have been tried.")
        # By the runs themselves, as `fit` may have finished a pruned one since.
        summaries = [worker.run_dir(_name(number)).read_summary() for number in range(len(found))]
        scores = {n: trial["result"] for n, trial in enumerate(found) if trial.get("result") is not None}
        for number, summary in enumerate(summaries):
            if summary.get("status") == "finished" and (best := summary.get("best")):
                scores[number] = best["value"] * (1 if best["mode"] == "min" else -1)
        if not scores:
            print("\nNo trial has finished with a result.")
            return status or int(not held)
        number = min(scores, key=scores.__getitem__)
        about = "".join(f", with {text}" for text in describe_best(summaries[number]).values())
        print()
        print_block(
            {
                "best trial": f"{Path(worker.folder, _name(number))}{about}",
                "command": self._command(number, found[number]),
            }
        )
        return status

    def _command(self, number: int, trial: Trial) -> str:
        """The `fit` that trains this trial anew."""
        params, worker = dict(trial["params"]), self._worker
        words = [
            word for each in (*worker.configs, *filter(None, [params.pop(CONFIG, None)])) for word in ("--config", each)
        ]
        words += [
            word for name, flag in worker.overrides if name.removeprefix(f"{OURS}.") != "run.dir" for word in flag.words
        ]
        words += [word for key, text in params.items() for word in (f"--{key}", text)]
        if worker.sampled[0]["seed_everything"] is True:  # each trial has drawn its own
            words += ["--seed_everything", str(worker.run_dir(_name(number)).read_config()["seed_everything"])]
        # The config's own run.dir is the sweep's folder.
        return shlex.join(
            ["pl-train", "fit", *words, f"--{OURS}.run.dir" if OURS in worker.sampled[0] else "--run.dir", "null"]
        )
