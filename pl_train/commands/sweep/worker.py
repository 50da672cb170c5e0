"""What a grid and a search share: the folder, one point's `fit` in a process of its own, and the closing report."""

import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pl_train.commands.grid import CONFIG, Point
from pl_train.commands.report import report
from pl_train.config.layers import OURS
from pl_train.config.references import escape
from pl_train.errors import ConfigError, TrainingError
from pl_train.run import CommandRun
from pl_train.runner import Adjust
from pl_train.runtime.curves import printable
from pl_train.runtime.launcher import refuse_launcher
from pl_train.runtime.processes import run_in_subprocess
from pl_train.runtime.remote import urls
from pl_train.runtime.remote.places import locate_run
from pl_train.runtime.run_dir import RunDir
from pl_train.start.named import runs_folder

PATIENCE_SECONDS = 30.0  # with points that others hold, when nothing else is left. One of them may be dying


class Worker:
    """One process's part in a sweep. It refuses a wrong key or value of the `samples` before any training."""

    def __init__(
        self, configs: Sequence[str], overrides: Point, samples: list[Point], flag: str, command_line: str
    ) -> None:
        refuse_launcher("sweep")
        self.configs, self.overrides, self._command_line = configs, overrides, command_line
        self.began = time.time()
        self.folder, self.sampled = run_in_subprocess(self._check, samples, flag)  # their configs
        self.failures: dict[str, str] = {}
        self._has_printed = False
        self._idle_since: float | None = None

    def _run_of(self, point: Point, more: Iterable[tuple[str, Any]] = (), adjust: Adjust | None = None) -> CommandRun:
        files, flags = (
            [str(value) for key, value in point if key == CONFIG],
            [each for each in point if each[0] != CONFIG],
        )
        return CommandRun([*self.configs, *files], [*self.overrides, *flags, *more], self._command_line, adjust=adjust)

    def _check(self, samples: list[Point], flag: str) -> tuple[str, list[dict[str, Any]]]:
        seen: set[tuple[str, str]] = set()
        folders, configs = [], []
        for point in samples:
            if seen.issuperset(point):
                continue
            seen.update(point)
            config = (run := self._run_of(point)).config
            ours = (f"{OURS}.run.", *(() if "run" in config.hidden_keys else ("run.",)))
            for key in (key for key, _ in point if key.startswith(ours)):
                raise ConfigError(
                    f"{flag} {key}: the sweep names its runs itself. --run.dir is the folder for them all."
                )
            if config.values["trainer"]["num_nodes"] > 1:
                raise ConfigError("sweep runs each point on one node. On several, start a fit for each point.")
            name = f"{config.name}-sweep" if self.configs or CONFIG not in dict(point) else "sweep"
            folders.append(str(run.dir or urls.join(runs_folder(config), name)))
            configs.append(config.masked)
        if len(set(folders)) > 1:
            raise ConfigError(f"The sweep's folder depends on a key of {flag}. Name one folder: --run.dir FOLDER.")
        if RunDir(path := locate_run(folders[0], "run.dir")).is_run() or path.is_file():
            raise ConfigError(f"{folders[0]} is a run or a file. Name a folder for the sweep's runs: --run.dir FOLDER.")
        return folders[0], configs

    def run_dir(self, name: str) -> RunDir:
        return RunDir(locate_run(urls.join(self.folder, name), "run.dir"))

    def fit(self, name: str, heading: str, point: Point, adjust: Adjust | None = None) -> None:
        print(f"{chr(10) * self._has_printed}=== {heading}", flush=True)
        self._has_printed, self._idle_since = True, None
        run_in_subprocess(self._fit, point, urls.join(self.folder, name), adjust)

    def _fit(self, point: Point, run_dir: str, adjust: Adjust | None) -> None:
        run = self._run_of(point, [(f"{OURS}.run.dir", escape(run_dir))], adjust)
        wandb, labels = run.config.settings.wandb, {"name": Path(run_dir).name, "group": Path(run_dir).parent.name}
        unset = [key for key in labels if wandb and not getattr(wandb, key)]
        run.fit({f"{OURS}.wandb.{key}": escape(labels[key]) for key in unset})

    def note_failure(self, name: str, error: ConfigError | TrainingError) -> None:
        print(f"pl-train: {error}", file=sys.stderr, flush=True)
        self.failures[name] = printable(str(error).strip().splitlines()[-1])

    def waits(self) -> bool:
        """Pause while others hold all that is left. Return False once that has lasted too long."""
        self._idle_since = self._idle_since or time.monotonic()
        time.sleep(0.3)
        return time.monotonic() - self._idle_since < PATIENCE_SECONDS

    def conclude(self, names: list[str], held: list[str], unit: str) -> int:
        """Print the report, and return the exit status."""
        print()
        if runs := [each.url or each.path for each in map(self.run_dir, names) if each.is_run()]:
            report(runs)
        if held:
            print(f"\nLeft to other workers: {', '.join(held)}. If one dies, the same command takes its work up.")
        if self.failures:
            print("", *(f"{name} failed: {why}" for name, why in self.failures.items()), sep="\n")
            print(f"{len(self.failures)} of {len(names)} {unit}s failed. The same command retries them.")
        return int(bool(self.failures))
