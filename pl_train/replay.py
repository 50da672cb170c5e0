"""`ckpt_path: step:N`: finds the run's checkpoint of that step, or trains up to it again in a scratch folder."""

import copy
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from pl_train.compat.attributes import forget_trainer
from pl_train.config import schema, source_choice
from pl_train.config.checked import Config
from pl_train.config.interpolation import leaves
from pl_train.config.layers import OURS
from pl_train.config.redirect import confine_to, redirect_objects, redirect_values
from pl_train.config.references import escape
from pl_train.errors import ConfigError, Stopped
from pl_train.execute import execute_on_ranks
from pl_train.feature import Context, ReplayJob
from pl_train.runtime import devices, inputs, saved_source
from pl_train.runtime.attempts import config_of
from pl_train.runtime.console import print_block
from pl_train.runtime.isolation import isolated
from pl_train.runtime.layout import Layout, find_layout
from pl_train.runtime.processes import can_fork, run_in_subprocess
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.saved_source import SavedSource
from pl_train.start.fit import for_replay
from pl_train.start.named import Origin
from pl_train.timeline import Leg, Timeline

T = TypeVar("T")
EAGER = {"compile": False, "cuda_graph": False}


@dataclass
class Replayer:
    """Runs the legs of a replay, each in a process of its own, as each attempt had. All ranks of a launcher call it."""

    config: Config
    claims: ExitStack  # the scratch folder lasts until it closes
    is_untouched: bool  # whether this process has run none of the user's code but its imports
    is_quiet: bool = False
    layout: Layout = field(init=False)

    def __post_init__(self) -> None:
        alone = find_layout({"accelerator": "cpu", "devices": "auto", "num_nodes": 1})
        is_launched = alone.launcher or "NODE_RANK" in os.environ
        self.layout = find_layout(self.config.values["trainer"]) if is_launched else Layout(devices=1)
        self.is_quiet |= self.layout.rank > 0

    def agree(self, decision: Callable[[], T]) -> T:
        return RankGroup(self.layout).decide(decision)

    def plan(
        self, choose: Callable[[], tuple[Timeline, int] | None], inspects: bool = False
    ) -> tuple[Origin, list[Leg]] | None:
        """Return the state before the step that `choose` names on rank 0, and the legs that must run to make it."""

        def planned() -> tuple[Origin, list[Leg]] | None:
            if not (chosen := choose()):
                return None
            scratch = self.claims.enter_context(tempfile.TemporaryDirectory(prefix="pl-train-replay-"))
            return chosen[0].plan(chosen[1], inspects, Path(scratch))

        return self.agree(planned)

    def run(self, legs: list[Leg]) -> None:
        if not legs:
            return
        if not legs[0].job.folder.parent.exists():
            raise ConfigError("A replay on several nodes needs a folder that they all see. Set TMPDIR to one.")
        sources = [
            source_choice.required(leg.run_dir, leg.attempt) if self.config.saved_source else None for leg in legs
        ]
        if not legs[0].job.is_eager:
            self._say(
                {"replaying": f"{legs[0].run_dir.name} from step {legs[0].first:,} to step {legs[-1].job.step:,}"}
            )
            self._name_changed_files(legs, sources)
        for leg, source in zip(legs, sources, strict=True):
            for given in self.config.objects.values():
                forget_trainer(given)
            text, main = config_of(leg.run_dir, leg.attempt).read_text(encoding="utf-8"), vars(sys.modules["__main__"])
            definitions = {name: main[name] for name in re.findall(r"__main__\.(\w+)", text) if name in main}
            # CUDA and OpenMP's thread pool do not survive a fork, nor does a launcher's store.
            fork = self.is_untouched and can_fork() and not devices.in_use() and torch.get_num_threads() == 1
            fork &= self.layout.size == 1 and source == saved_source.current()
            leg = replace(leg, job=replace(leg.job, is_quiet=self.is_quiet))
            work = partial(_run_leg, leg, source, self.layout, self.config.objects, self.config.settings.weights_only)
            run_in_subprocess(work, fork=fork, main={} if self.config.settings.cli else definitions)
        if not (self.is_quiet or legs[0].job.is_eager):
            self._say({"replayed": _verdict([json.loads(leg.job.findings.read_text()) for leg in legs], legs[-1].job)})

    def _say(self, lines: dict[str, str]) -> None:
        if not self.is_quiet:
            print_block(self.config.secrets.hide(lines))
            sys.stdout.flush()

    def _name_changed_files(self, legs: list[Leg], sources: list[SavedSource | None]) -> None:
        named = set()
        for leg, source in zip(legs, sources, strict=True) if not self.is_quiet else ():
            if leg.attempt.get("inputs") not in named:
                named.add(leg.attempt.get("inputs"))
                with isolated():
                    saved_source.use(source)
                    for line in inputs.describe_changes(leg.run_dir, leg.attempt):
                        print(line)


def _verdict(findings: list[dict[str, Any]], job: ReplayJob) -> str:
    compared = max((each["compared"] for each in findings if each["compared"] is not None), default=None)
    doubts = [
        f"It may differ, as {doubt}." for doubt in dict.fromkeys(doubt for each in findings for doubt in each["doubts"])
    ]
    if inexact := [each for each in findings if each["first"]]:
        largest = 100 * max(each["largest"] for each in inexact)
        first, why = inexact[0]["first"], inexact[0]["nondeterminism"]
        return f"not exactly: logged values differ by up to {largest:.2g}%, as {why}.\nFirst, {first}."
    if compared is None:
        return "\n".join(["but not verified: the run has logged nothing in these steps to compare with.", *doubts])
    lines = [f"exactly: the logged values are the run's, up to step {compared:,}"]
    if compared < job.step - (not job.inspects):
        lines = [f"{lines[0]}. It has logged none since.", *doubts]
    others = [f"Only {each['other']}. That is harmless if it measures time." for each in findings if each["other"]]
    return "\n".join([*lines, *others[:1]])


def _run_leg(
    leg: Leg, source: SavedSource | None, launched: Layout, objects: dict[str, Any], weights_only: bool | None
) -> None:
    job = leg.job
    job.folder.mkdir(exist_ok=True)
    confine_to(job.folder)
    if threads := leg.attempt.get("threads"):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    if launched.size > 1:  # these ranks meet in their parents' store
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT=str(job.folder))
        os.environ.update(MASTER_ADDR=launched.address, MASTER_PORT=str(launched.port))
    try:
        with isolated(), ExitStack() as claims:
            saved_source.use(source)
            config, originals = _redirected_config(leg, launched, objects, [(f"{OURS}.weights_only", weights_only)])
            claims.enter_context(config.secrets.hidden_in_errors())
            ranks = RankGroup(config.validate("fit", find_layout(config.values["trainer"])))
            job = replace(job, doubts=_other_conditions(leg, ranks.layout), originals=originals)
            start = ranks.decide(lambda: for_replay(config, claims, leg.base, leg.is_branch))
            adjust = partial(redirect_objects, scratch=job.folder)
            execute_on_ranks(Context("fit", config, start, ranks, None, adjust, replay=job), claims)
    except Stopped as stopped:
        if stopped.signal_number:
            raise


def _redirected_config(
    leg: Leg, launched: Layout, objects: dict[str, Any], trust: list[tuple[str, Any]]
) -> tuple[Config, dict[str, str]]:
    """Also return the paths that were redirected, by what has taken their place."""
    file, folder = config_of(leg.run_dir, leg.attempt), leg.job.folder
    overrides = [*trust, (f"{OURS}.run.dir", escape(leg.run_dir.name)), (f"{OURS}.ckpt_path", None)]
    real = Config([file], overrides, objects)
    real.values["trainer"] |= _devices(real.values["trainer"], leg, launched)
    values = copy.deepcopy(real.values)
    redirect_values(real, values, folder)
    schema.own(values, "run").update(dir=str(folder / "run"), debug=real.settings.run.debug)
    schema.own(values, "guard").update(schema.own(real.values, "guard"), max_skipped_in_a_row=sys.maxsize)
    if leg.job.is_eager and (speed := schema.own(values, "speed")):
        schema.holder(values, "speed")["speed"] = speed | EAGER if speed["fused"] else None
    # A project's hooks may ask whether the run has started from a checkpoint.
    is_told = leg.run_dir.parent_checkpoint.exists()
    schema.holder(values, "ckpt_path")["ckpt_path"] = str(leg.run_dir.parent_checkpoint) if is_told else None
    (redirected := folder / f"config-{launched.rank}.yaml").write_text(real.to_yaml(values), encoding="utf-8")
    config = Config([redirected], trust, objects)
    config.values = real.values  # what checkpoints store and are compared with: a redirection is no change
    before = dict(leaves(real.values))
    moved = {
        new: before.get(key) for key, new in leaves(values) if isinstance(new, str) and new.startswith(str(folder))
    }
    return config, {new: old for new, old in moved.items() if isinstance(old, str)}


def _devices(trainer: dict[str, Any], leg: Leg, launched: Layout) -> dict[str, Any]:
    """The Trainer's arguments that give as many ranks here as the attempt had."""
    ranks, problem = leg.attempt.get("ranks"), f"Step {leg.first:,} of {leg.run_dir.name} was trained on"
    if launched.size > 1 and ranks not in (None, launched.size):
        raise ConfigError(f"{problem} {ranks} rank{'s' * (ranks > 1)}, so {launched.size} cannot replay it.")
    if launched.size > 1:
        return {"devices": launched.devices, "num_nodes": launched.nodes}
    with suppress(ConfigError):
        if ranks is None or find_layout(trainer).size == ranks:
            return {}
    try:
        find_layout(trainer | {"devices": ranks, "num_nodes": 1})
    except ConfigError as error:
        raise ConfigError(f"{problem} {ranks} x {leg.attempt['accelerator']}, as its replay must be: {error}") from None
    return {"devices": ranks, "num_nodes": 1}


def _other_conditions(leg: Leg, layout: Layout) -> list[str]:
    now = {"torch": torch.__version__.partition("+")[0], "accelerator": layout.accelerator}
    before = {name: leg.attempt.get(name, value).partition("+")[0] for name, value in now.items()}
    return [f"its {name} was {before[name]}, and is now {now[name]}" for name in now if before[name] != now[name]]
