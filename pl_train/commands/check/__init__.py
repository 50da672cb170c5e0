"""`pl-train check`: makes a dry run of a config, and says what is wrong and what to do about it."""

import math
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pl_train.commands.check import compiled, estimate
from pl_train.commands.check.dry_run import DryRunner, Seen
from pl_train.errors import ConfigError, TrainingError, abbreviate
from pl_train.features.checkpoint.monitor import Choice
from pl_train.runtime.launcher import refuse_launcher
from pl_train.runtime.processes import SIGNALS, Crashed
from pl_train.runtime.signals import StopRequest

KEEP_STATE = (
    "Make it a buffer, or save it in on_save_checkpoint and restore it in on_load_checkpoint (in a callback or a data "
    "module, in state_dict and load_state_dict)."
)
FIND_NOISE = "Look for an unseeded generator, a clock, a set's order, or a kernel that is not deterministic."


def check(configs: Sequence[str], overrides: Sequence[tuple[str, Any]]) -> int:
    refuse_launcher("check")
    with StopRequest(None).handling(SIGNALS), tempfile.TemporaryDirectory(prefix="pl-train-check-") as scratch:
        checker = Checker(DryRunner(configs, overrides, Path(scratch)))
        checker.run()
    faults = checker.faults
    print(f"\nFound {faults} fault{'s' * (faults > 1)}." if faults else "\nFound no fault.")
    return int(bool(faults))


class Checker:
    """Makes the dry runs, and prints a verdict on each topic."""

    def __init__(self, runner: DryRunner) -> None:
        self.runner, self.real, self.ranks = runner, runner.config.real, runner.config.ranks
        self.faults = 0

    def report(self, verdict: str, topic: str, *lines: str) -> None:
        self.faults += verdict == "FAULT"
        text = re.sub(re.escape(str(self.runner.scratch)) + r"(/\w+)?", "RUN", "\n".join(lines))
        print(f"{verdict:<6} {topic:<11} " + text.replace("\n", "\n" + " " * 19), flush=True)

    def run(self) -> None:
        for note in self.runner.config.notes:
            self.report("note", "config", note)
        can_save = self.real["trainer"]["enable_checkpointing"] is not False
        if not (timed := self._fit("timed", self.runner.timed)):
            return
        instead = f", in place of the config's {self.ranks} ranks" if timed["ranks"] != self.ranks else ""
        self.report("ok", "fit", f"{timed['steps']} steps on {timed['ranks']} x {timed['device']}{instead}")
        reference = self._fit("reference", lambda: self.runner.traced("reference", timed["accumulation"]))
        if not reference:
            return
        self._loss(timed, reference)
        self._gradients(reference)
        self._monitor(reference, can_save)
        for stage in timed["stages"]:
            self._evaluate(stage)
        self.runner.clear("reference")
        for finding in compiled.findings(self.runner, timed["accumulation"]):
            self.report(*finding)
        if can_save:
            self._resume(timed, reference)
        else:
            self.report("note", "checkpoint", "trainer.enable_checkpointing is false, so this run cannot be resumed.")
        has_global_batch = bool(self.real["distributed"]["global_batch_size"])
        self.report("", "time", estimate.time(self.real["trainer"], self.ranks, has_global_batch, reference | timed))
        self.report("", "memory", estimate.memory(timed))
        if can_save:
            self.report("", "disk", estimate.disk(timed["checkpoint_bytes"], self.real["checkpoint"]["keep_best"]))

    def _fit(self, name: str, fit: Callable[[], Seen]) -> Seen | None:
        try:
            return fit()
        except (ConfigError, TrainingError) as error:
            seen = self.runner.seen()
            if str(error).startswith("checkpoint.monitor") and not self.runner.changes:
                self.report("FAULT", "monitor", str(error), "Log it with self.log, or name one of those.")
                self.runner.changes["checkpoint.monitor"] = None  # and look for the other faults
                self.runner.clear(name)
                return self._fit(name, fit)
            if isinstance(error, ConfigError) and name == "timed" and not seen.get("batches"):
                raise
            if seen.get("bad_losses") and not isinstance(error, Crashed):
                self._loss(seen)
            else:
                self.report("FAULT", "fit", _without_our_frames(error))
            return None

    def _loss(self, *runs: Seen) -> None:
        advice = "Look for NaN in the data, a log or a division of 0, or too high a learning rate. "
        advice += "--trainer.detect_anomaly true finds the operation."
        if steps := next((each["bad_losses"] for each in runs if each["bad_losses"]), None):
            self.report("FAULT", "loss", f"not finite at step {abbreviate(map(str, dict.fromkeys(steps)))}.", advice)
        elif any(each["skipped"] for each in runs):
            self.report("FAULT", "loss", "finite, but a gradient is not, so its step was skipped.", advice)
        else:
            self.report("ok", "loss", "finite, as are the gradients")

    def _gradients(self, seen: Seen) -> None:
        never, sometimes = seen["never_reached"], seen["sometimes_reached"]
        strategy = str(self.real["trainer"]["strategy"])
        is_allowed = bool(re.search(r"find_unused_parameters(_true|': True|$)", strategy))
        allow = "set trainer.strategy to ddp_find_unused_parameters_true."
        if never:
            advice = [] if is_allowed else [f"DDP would fail. Use them, freeze them with params.freeze, or {allow}"]
            self.report("note" if is_allowed else "FAULT", "gradients", f"none for {abbreviate(never)}.", *advice)
        if sometimes and not is_allowed:
            problem = f"only in some steps for {abbreviate(sometimes)}."
            self.report("FAULT" if self.ranks > 1 else "note", "gradients", problem, f"For DDP, {allow}")
        if not seen["reached"]:
            self.report("note", "gradients", "none were seen. Does training_step return its loss?")
        elif not never and not sometimes:
            self.report("ok", "gradients", f"each of the {seen['reached']} trainable tensors gets one")

    def _monitor(self, seen: Seen, can_save: bool) -> None:
        if self.runner.changes or not can_save:
            return
        monitor = self.real["checkpoint"]["monitor"] or "val_loss"
        if found := seen["monitor"] and Choice(**seen["monitor"]):
            is_sure = found.source and not found.warning
            self.report("ok" if is_sure else "note", "monitor", found.warning or f"{found.name} is logged: {found}")
        else:
            choice = f"For one, set checkpoint.monitor. Logged: {abbreviate(seen['logged']) or 'nothing'}."
            self.report("note", "monitor", f"{monitor} is not logged, so there will be no best.ckpt.", choice)

    def _evaluate(self, stage: str) -> None:
        try:
            metrics = self.runner.evaluate("reference", stage)
        except (ConfigError, TrainingError) as error:
            # Many configs have no data for these stages, and their data modules say so by raising.
            is_optional = stage == "predict" or (stage == "test" and not self.real["evaluation"]["test_after_fit"])
            if is_optional and not self.runner.seen():
                reason = str(error).strip().splitlines()[-1]
                self.report("note", stage, f"not tried, as it cannot set up its data: {reason}")
            else:
                self.report("FAULT", stage, _without_our_frames(error))
            return
        bad = [name for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)]
        if losses := [name for name in bad if "loss" in name or name == self.real["checkpoint"]["monitor"]]:
            self.report("FAULT", stage, f"{abbreviate(losses)} is not finite. Look at this stage's data and its step.")
        elif bad:  # such as the accuracy of a class that a few batches lack
            self.report("note", stage, f"{abbreviate(bad)} is not finite after a few batches.")
        else:
            self.report("ok", stage, f"logs {abbreviate(metrics)}" if metrics else "runs")

    def _resume(self, timed: Seen, reference: Seen) -> None:
        try:
            before = self.runner.traced("resumed", timed["accumulation"], may_stop=True)
            after = self.runner.traced("resumed", timed["accumulation"])
        except (ConfigError, TrainingError) as error:
            self.report("FAULT", "checkpoint", "stopping and resuming failed:", _without_our_frames(error))
            return
        if not after.get("trace"):
            self.report("note", "resume", "not tried: the run ends before its second epoch has a step to spare.")
            return
        self.report("ok", "checkpoint", "saves and opens")
        self._compare(reference, before, after, timed["device"])

    def _compare(self, whole: Seen, stopped: Seen, resumed: Seen, device: str) -> None:
        reference, before, trace = whole["trace"], stopped["trace"], [*stopped["trace"], *resumed["trace"]]
        pairs = list(zip(reference, trace, strict=False))
        differs = [(ours["batch"], ours["result"]) != (theirs["batch"], theirs["result"]) for ours, theirs in pairs]
        first = differs.index(True) if any(differs) else len(pairs)
        # What differs between two fresh starts, such as a clock, is no sign of a lost state.
        noise = {name for pair in pairs[: len(before)] for name in _changed(*pair)}
        lost = [name for pair in pairs[len(before) : first + 1] for name in _changed(*pair) if name not in noise]
        stop = f"stopped at step {resumed['trace'][0]['step']}, it resumes to"
        if first == len(reference) == len(trace):
            self._compare_outcomes(whole, stopped, resumed, stop, lost, noise, device)
            return
        is_batch = first < len(pairs) and reference[first]["batch"] != trace[first]["batch"]
        if first < min(len(before), len(pairs)):
            suspects = abbreviate(_changed(*pairs[first]))
            problem = f"two runs with the same seed diverge at step {reference[first]['step']}, so no resume is exact."
            cause = f"What differs: {suspects}." if suspects else "The batches differ." if is_batch else ""
            verdict = "FAULT" if device == "cpu" or is_batch else "note"
            self.report(verdict, "resume", problem, f"{cause} {FIND_NOISE}".strip())
            return
        self.report("FAULT", "resume", f"not exact: {stop} different weights.", _cause(lost, is_batch))

    def _compare_outcomes(
        self, whole: Seen, stopped: Seen, resumed: Seen, stop: str, lost: list[str], noise: set[str], device: str
    ) -> None:
        """Judge two runs whose steps gave the same losses and parameters, by what they have saved and logged."""
        saved, logs = _differing(whole["saved"], resumed["saved"]), whole["logs"]
        unsteady = [name for name, rows in stopped["logs"].items() if rows != logs.get(name, [])[: len(rows)]]
        logged = [name for name in _differing(logs, resumed["logs"]) if name not in unsteady]
        if saved and noise.issuperset(saved):
            problem = f"two runs with the same seed differ in {abbreviate(saved)}, so no resume is exact."
            self.report("FAULT" if device == "cpu" else "note", "resume", problem, FIND_NOISE)
        elif saved or logged:
            names = abbreviate([*saved, *(f"the logged {name}" for name in logged)])
            problem = f"not exact: {stop} the same parameters, but differs in {names}."
            self.report("FAULT", "resume", problem, _cause([name for name in lost if name not in saved], False))
        else:
            same = "state_dict, optimizer state" if whole["saved"] else "parameters"  # a sharded checkpoint is not read
            left_out = [f"Not compared, as two fresh runs differ in it: {abbreviate(unsteady)}."] if unsteady else []
            self.report("ok", "resume", f"exact: {stop} the same {same} and logged values", *left_out)
            if own := [name for name in lost if not name.startswith("the global")]:
                problem = f"{abbreviate(dict.fromkeys(own))} is not restored, which changed nothing in these steps."
                self.report("note", "resume", problem, f"If training depends on it later: {KEEP_STATE}")


def _cause(lost: list[str], is_batch: bool) -> str:
    if lost:
        return f"What differs: {abbreviate(dict.fromkeys(lost))}.\n{KEEP_STATE}"
    if is_batch:
        return "The batches differ. Look for state that the dataset or its sampler keeps from epoch to epoch."
    return "The batches and RNG state are the same. Look for state in the optimizer, a global or a closure."


def _changed(ours: Seen, theirs: Seen) -> list[str]:
    return _differing(ours["state"], theirs["state"])


def _differing(ours: Seen, theirs: Seen) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _without_our_frames(error: Exception) -> str:
    """Cut a traceback to begin at the user's first frame."""
    text = str(error)
    frames = list(re.finditer(r'^  File "(.*)", line', text, re.MULTILINE)) if isinstance(error, Crashed) else []
    own = [each for each in frames if not re.search(r"site-packages|/pl_train/|/lib/python|^<", each[1])]
    start = own[0] if own else frames[-1] if frames else None
    return f"Traceback (most recent call last):\n{text[start.start() :]}" if start else text
