"""A finished run's figures: those logged at its best checkpoint, and those of evaluating that checkpoint."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pl_train.commands.report.survey import RunInfo
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.run_dir import RunDir, parse_rows

Metrics = dict[str, Any]
# Where and how loudly an evaluation has run, which leaves its result alone.
NO_CHANGE = re.compile(r"trainer\.(devices|accelerator|num_nodes|strategy|logger|enable_|default_root_dir|profiler)")


@dataclass
class Results:
    """`val` and `test` hold None for a value that is not finite. `remarks` has, for a stage, what to know of them."""

    val: Metrics = field(default_factory=dict)
    test: Metrics = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    is_object: bool = False  # whether its model was given to `Run`, and not built from the config


def results_of(run: RunInfo) -> Results:
    results, summary = Results(), run.dir.read_any_summary()
    results.is_object = any(each.get("start") == "object" for each in summary.get("attempts") or ())
    history = run.dir.read_evaluations()
    results.test, results.remarks["test"] = _evaluated(run.dir, summary, history, "test")
    validated, remark = _evaluated(run.dir, summary, history, "validate")
    results.val = dict(validated) if history and not remark else {}  # for what only `validate` logs
    results.val |= _logged(run, summary.get("best") if run.best else None)
    if run.best and isinstance(at_best := summary.get("metrics_at_best"), dict):
        results.val |= at_best
    results.remarks["val"] = "" if run.best else "has no best checkpoint, so its last logged values count"
    return results


def _evaluated(
    run_dir: RunDir, summary: dict[str, Any], history: list[dict[str, Any]], command: str
) -> tuple[Metrics, str]:
    """The latest evaluation of the weights that the run hands out, with its own config if there is one such."""
    entries = [each for each in history if each.get("command") == command and isinstance(each.get("metrics"), dict)]
    if not entries:  # one from before there was a history
        with suppress(OSError):
            return next(parse_rows([fetched(run_dir.eval / f"{command}.json").read_bytes()]), {}), ""
        return {}, ""
    best = summary.get("best") or {}
    steps = (
        (best.get("step"), best.get("logged_step"))
        if best
        else (summary.get("step"), (summary.get("attempts") or [{}])[-1].get("to_step"))
    )
    entries = [each for each in entries if each.get("run_id") == summary.get("id")]
    if not (own := [each for each in entries if each.get("is_default") and each.get("step") in steps]):
        return {}, f"was tested only with other weights than its {'best' if best else 'last'}"
    changed = {n: [key for key in each.get("changes", ()) if not NO_CHANGE.match(key)] for n, each in enumerate(own)}
    chosen = max(changed, key=lambda n: (not changed[n], n))
    metrics = own[chosen]["metrics"]
    if changed[chosen]:
        return metrics, f"was tested with a changed {', '.join(changed[chosen])}"
    # Other loaders, files or code leave no trace in the config.
    is_repeatable = all(_agree(own[n]["metrics"], metrics) for n in changed if not changed[n])
    return metrics, "" if is_repeatable else "has tests of one config with different results. The latest counts"


def _agree(first: Metrics, second: Metrics) -> bool:
    pairs = [(first[name], second[name]) for name in first.keys() & second.keys()]
    return all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs if all(type(each) is float for each in pair))


def _logged(run: RunInfo, best: dict[str, Any] | None) -> Metrics:
    try:
        lines = fetched(run.dir.metrics).read_bytes().splitlines()
    except OSError:
        return {}
    if not best or not run.best:
        return {name: value for row in parse_rows(lines) for name, value in row.items()}
    # A validation's row has the step before the state that it has scored. Its value tells which row that is.
    name, step = run.best.metric, best.get("logged_step", best.get("step"))
    quoted, near = json.dumps(name).encode(), [step, step - 1] if isinstance(step, int) else []
    rows = [row for row in parse_rows(line for line in lines if quoted in line) if name in row]
    ranked = [
        (row[name] == run.best.value, near.index(row["step"]) + 1 if row.get("step") in near else 0, -n)
        for n, row in enumerate(rows)
    ]
    if not any(max(ranked, default=(0, 0, 0))[:2]):
        return {name: run.best.value}
    row = rows[-max(ranked)[2]]  # the first of equals, as the best checkpoint is
    start = json.dumps({"step": row.get("step")})[:-1].encode() + b","
    return {
        name: value
        for each in parse_rows(line for line in lines if line.startswith(start))
        for name, value in each.items()
    } | row
