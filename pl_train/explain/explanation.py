"""Replays a step under inspection, and puts what was found into words."""

import io
import math
import pickle
import shlex
import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule

from pl_train.config import schema
from pl_train.errors import ConfigError
from pl_train.replay import Replayer
from pl_train.runtime.curves import printable
from pl_train.runtime.processes import Crashed
from pl_train.runtime.run_dir import RunDir
from pl_train.start.named import Origin
from pl_train.timeline import Leg, Timeline

LARGEST_SHOWN, WIDTH, AFTERMATH_STEPS = 5, 106, 100
VERDICTS = {
    "made": "its update was made",
    "left out": "left out by guard.skip_steps",
    "spike": "skipped as a spike",
    "not finite": "skipped, as its loss or a gradient is not finite",
}


@dataclass(repr=False)
class Explanation:
    """One step of a run. Printing it gives what `pl-train explain` prints."""

    step: int
    loss: float  # the mean over the ranks
    grad_norm: float
    recent: list[dict[str, Any]]  # the `step`, `loss` and `grad_norm` of the steps before
    indices: list[list[Any] | None]  # of each rank's samples in its dataset, or None if the loader has none
    gradients: dict[str, float]  # each parameter's norm, largest first
    first_not_finite: str | None  # a module's name, or "training_step"
    batches: list[list[Any]]  # of each rank, as `training_step` got them
    batch: Any  # the most suspect of them
    lines: dict[str, str] = field(default_factory=dict)
    model: LightningModule | None = None

    def __repr__(self) -> str:
        return "\n".join(f"{label:<11} " + text.replace("\n", "\n" + " " * 12) for label, text in self.lines.items())


def examine(replayer: Replayer, run_dir: RunDir, step: int | None) -> tuple[Explanation, Origin] | None:
    """Return it on rank 0, with the state before the step."""
    reasons = []

    def choose() -> tuple[Timeline, int]:
        timeline = Timeline(run_dir, replayer.config.settings.trusted)
        chosen, reason = (step, "") if step is not None else _worst_step(timeline)
        reasons.append(reason)
        return timeline, chosen

    planned = replayer.plan(choose, inspects=True)
    assert planned
    origin, leg = planned[0], planned[1][-1]
    try:
        replayer.run(planned[1])
    except Crashed:
        is_runs_own = leg.attempt["to_step"] == origin.step and run_dir.read_summary().get("status") == "failed"
        if not (is_runs_own and leg.job.report.exists()):
            raise
    report: dict[str, Any] = pickle.loads(leg.job.report.read_bytes()) if reasons else {}
    if replayer.agree(lambda: not report["was_traced"] and not _is_finite(report)):  # compiled code has no hooks
        job = replace(leg.job, folder=leg.job.folder.with_name("eager"), until=origin.step + 1, record={})
        job.saves, job.is_eager, job.initial = False, True, None
        replayer.run([replace(leg, first=origin.step, base=origin.path, job=job)])
        for n, traced in enumerate(pickle.loads(job.report.read_bytes())["ranks"] if reasons else ()):
            report["ranks"][n]["first_nan"] = traced["first_nan"]
    if not reasons:
        return None
    found = _explanation(report, origin, reasons[0])
    if "error" not in report:
        found.lines |= _advice(found, leg, run_dir.read_summary().get("largest_spike"))
    return found, origin


def _advice(found: Explanation, leg: Leg, spike: dict[str, Any] | None) -> dict[str, str]:
    step, run = found.step, f"--config {shlex.quote(leg.run_dir.name)}"
    if spike and spike["is_reported"] and 0 < step - spike["step"] <= AFTERMATH_STEPS:
        return {"advice": f"It follows a spike. See that first: pl-train explain {run} --step {spike['step']}"}
    ranges = (schema.own(leg.run_dir.read_config(), "guard") or {}).get("skip_steps", [])
    first = max(found.recent[-1]["step"] + 1, leg.attempt["from_step"]) if found.recent else step
    flags = f"--ckpt_path step:{first} --guard.skip_steps '{[*ranges, [first, step + 1]]}'"
    earlier = f"No optimizer has stepped since step {first:,} began, so the cause may lie in any step from there."
    return ({"advice": earlier} if first < step else {}) | {"to skip it": f"pl-train fit {run} {flags} --run.dir NEW"}


def _worst_step(timeline: Timeline) -> tuple[int, str]:
    summary = timeline.summary
    if (step := summary.get("first_skipped_step")) is not None:
        return step, ", the first that was skipped"
    spike = summary.get("largest_spike")
    if summary["status"] == "failed" and not (spike and spike["is_reported"]):
        return timeline.reached, ", where the run has failed"
    if spike:
        ratio = f"{spike['ratio']:,.{int(spike['ratio'] < 10)}f}"
        return spike["step"], f", the largest spike ({ratio} times the recent gradient norms)"
    raise ConfigError(f"{timeline.run_dir.name} has recorded no skipped step and no spike. Name a step with --step.")


def _is_finite(report: dict[str, Any]) -> bool:
    steps = [rank["step"] for rank in report["ranks"] if rank["step"]]
    if "error" in report:
        return not any(rank["first_nan"] for rank in report["ranks"])
    return all(each["verdict"] != "not finite" and math.isfinite(each["loss"] + each["norm"]) for each in steps)


def _size(value: float) -> float:
    return math.inf if math.isnan(value) else abs(value)


def _explanation(report: dict[str, Any], origin: Origin, reason: str) -> Explanation:
    ranks, step = report["ranks"], report["ranks"][0]["step"]
    losses = [rank["step"]["loss"] if rank["step"] else math.nan for rank in ranks]
    recent = [{"step": each["number"], "loss": each["loss"], "grad_norm": each["norm"]} for each in report["recent"]]
    findings = {n: rank["first_nan"] for n, rank in enumerate(ranks) if rank["first_nan"] and not _is_finite(report)}
    batches = [[_unpickled(each["pickled"]) for each in rank["batches"]] for rank in ranks]
    suspicion = {
        (n, k): (n in findings, any(each and each["odd"] for each in batch["samples"]), _size(losses[n]), -n, -k)
        for n, rank in enumerate(ranks)
        for k, batch in enumerate(rank["batches"])
    }
    worst = max(suspicion, key=suspicion.__getitem__)
    found = Explanation(
        step=origin.step,
        loss=sum(losses) / len(losses),
        grad_norm=step["norm"] if step else math.nan,
        recent=recent,
        indices=[_indices(rank["batches"]) for rank in ranks],
        gradients=dict(sorted(report["gradients"].items(), key=lambda item: -_size(item[1]))),
        first_not_finite=next((name for name, _ in findings.values()), None),
        batches=batches,
        batch=batches[worst[0]][worst[1]],
    )

    def on(rank: int) -> str:
        return f"rank {rank}: " * (len(ranks) > 1)

    verdict = VERDICTS[step["verdict"]] if step else "no optimizer stepped in it"
    if "error" in report:
        verdict = f"it raises {report['error']}"
    elif step and step["verdict"] == "made" and not step["norm"] and not report["gradients"]:
        step, verdict = None, "it has no gradients, as when training_step returns None"
    elif step and step["verdict"] == "made" and math.isnan(step["norm"]):
        verdict = "skipped by the fp16 scaler, which has lowered its scale"
    samples = [(on(n), batch) for n, rank in enumerate(ranks) for batch in rank["batches"]]
    lines = {"step": f"{origin.step:,}{reason}: {verdict}"}
    lines["samples"] = "\n".join(line for prefix, batch in samples for line in _sample_lines(prefix, batch))
    lines["stands out"] = "\n".join(line for prefix, batch in samples for line in _odd_lines(prefix, batch))
    if step:
        each_rank = (
            ", ".join(f"{loss:.4g} on rank {n}" for n, loss in enumerate(losses)) if ranks[1:] else f"{losses[0]:.4g}"
        )
        lines["loss"] = _wrapped(each_rank + _before(recent, "loss", " on rank 0" * (len(ranks) > 1)))
        lines["grad norm"] = _wrapped(f"{found.grad_norm:.4g}{_before(recent, 'grad_norm', '')}")
    lines["gradients"] = _gradient_lines(found.gradients)
    if not _is_finite(report):
        traced = [f"{on(n)}first in {text}" for n, (_, text) in findings.items()]
        lines["not finite"] = (
            "\n".join(traced) or "in no module's output or gradient. A hook or an earlier batch may be the cause"
        )
    found.lines = {label: "\n".join(map(printable, text.split("\n"))) for label, text in lines.items() if text}
    return found


def _unpickled(content: bytes | None) -> Any:
    return content and torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)  # the replay's own


def _indices(batches: list[dict[str, Any]]) -> list[Any] | None:
    known = [each["indices"] for batch in batches for each in batch["samples"] if each]
    return [index for each in known for index in each] if known else None


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_long_words=False)


def _sample_lines(prefix: str, batch: dict[str, Any]) -> list[str]:
    place, lines = f"{prefix}batch {batch['batch_idx']:,} of epoch {batch['epoch']:,}", []
    for n, each in enumerate(batch["samples"]):
        loader = f" of loader {n}" * (len(batch["samples"]) > 1)
        if each:
            lines.append(_wrapped(f"{place}, indices{loader}: {', '.join(map(str, each['indices']))}"))
        if each and each["whole"]:
            lines.append(_wrapped(f"{place}, in the Subset's dataset: {', '.join(map(str, each['whole']))}"))
    return lines or [f"{place}. Its loader has no indices"]


def _odd_lines(prefix: str, batch: dict[str, Any]) -> list[str]:
    lines = []
    for each in filter(None, batch["samples"]):
        for place, what in list(each["odd"].items())[:LARGEST_SHOWN]:
            whole = f" ({each['whole'][place]} in the Subset's dataset)" if each["whole"] else ""
            sample = f"index {each['indices'][place]}{whole}"
            if not each["is_in_order"]:
                sample = f"row {place}, which is {sample} unless your collate_fn reorders,"
            lines.append(f"{prefix}{sample} {what}")
    return lines


def _before(recent: list[dict[str, Any]], name: str, where: str) -> str:
    return f"; in the steps before{where}: {', '.join(f'{each[name]:.4g}' for each in recent)}" if recent else ""


def _gradient_lines(gradients: dict[str, float]) -> str:
    lines = [f"{norm:<10.4g} {name}" for name, norm in list(gradients.items())[:LARGEST_SHOWN]]
    bad = sum(not math.isfinite(norm) for norm in gradients.values())
    return "\n".join([*lines, *[f"{bad} of {len(gradients)} are not finite"] * (bad > LARGEST_SHOWN)])
