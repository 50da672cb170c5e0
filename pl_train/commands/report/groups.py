"""The paper's table: one row for each setting, with each metric's mean over the seeds or folds."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pl_train.commands.report.comparison import UNSET, Column, Comparison, differences, natural, under_common_folder
from pl_train.commands.report.results import Results, results_of
from pl_train.commands.report.survey import Key, RunInfo
from pl_train.errors import ConfigError, abbreviate, suggest
from pl_train.runtime.curves import printable

# Keys that say where and how often a run writes. They often differ from run to run, and change no result.
BOOKKEEPING = re.compile(
    r"(pl_train\.)?(run|wandb|prediction|verbose|weights_only|return_predictions|evaluation\.test_after_fit"
    r"|checkpoint\.(every_\w+|keep_every|background)|distributed\.timeout_minutes"
    r"|trainer\.(logger|default_root_dir|enable_\w+|log_every_n_steps|profiler|callbacks\[\d+]\.(dirpath|filename)))\b"
)
APART = ("failed", "unfinished", "unevaluated")
STAGES = ("val", "test")


def group(runs: Sequence[RunInfo], metrics: Sequence[str], over: Sequence[str]) -> Comparison:
    runs = sorted(runs, key=lambda run: natural(run.dir.name))
    place, names = under_common_folder([run.dir.name for run in runs])
    notes = [
        f"{name}: left out, as its config.yaml cannot be read"
        for name, run in zip(names, runs, strict=True)
        if not run.settings
    ]
    named = {name: run for name, run in zip(names, runs, strict=True) if run.settings}
    results = {name: results_of(run) for name, run in named.items() if run.status == "finished"}
    metrics = list(dict.fromkeys(metrics or [run.best.metric for run in named.values() if run.best]))
    if not metrics:
        raise ConfigError("No run has a best metric. Name what to average, as in `--metrics test_acc`.")
    sources = {metric: _source(metric, list(results.values())) for metric in metrics}
    averaged = _keys_over(over, {key for run in named.values() for key in run.settings or ()})

    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name, run in named.items():
        groups[repr(sorted(_without(run, averaged).items()))].append(name)
    members = sorted(groups.values(), key=lambda names: _order(_without(named[names[0]], averaged)))
    firsts = [replace(named[names[0]], settings=_without(named[names[0]], averaged)) for names in members]
    settings = differences(firsts)

    values = {
        name: {metric: getattr(results[name], stage).get(key, ...) for metric, (stage, key) in sources.items()}
        for name in results
    }
    apart = {name: _why_apart(run, values.get(name, {})) for name, run in named.items()}
    counted = [[name for name in names if apart[name][0] in ("", "unevaluated")] for names in members]
    columns = []
    sheet: dict[str, list[Any]] = {column.meaning: column.values for column in settings}
    for metric in metrics:
        figures = [
            _figures([values[name][metric] for name in names if values[name][metric] is not ...]) for names in counted
        ]
        means, deviations, counts = map(list, zip(*figures, strict=True))
        sheet |= {f"{metric}_mean": means, f"{metric}_std": deviations, f"{metric}_count": counts}
        columns += [Column(metric, list(map(_text, means, deviations)), "mean ± sample standard deviation")]
        columns += [Column("n", list(map(str, counts)), f"runs with {metric}")]
    if len({tuple(column.cells) for column in columns[1::2]}) == 1:
        columns = [*columns[::2], replace(columns[-1], meaning="runs")]
    for kind in APART:
        sheet[kind] = [sum(apart[name][0] == kind for name in names) for names in members]
        columns += [Column(kind, list(map(str, sheet[kind])))] * any(sheet[kind])

    notes += _by_remark({name: f"{kind}: {why}" for name, (kind, why) in apart.items() if kind})
    for stage in dict.fromkeys(stage for stage, _ in sources.values()):
        notes += _by_remark({name: each.remarks[stage] for name, each in results.items() if each.remarks[stage]})
    unknown = "only the class of its model object is known, as that does not call save_hyperparameters"
    notes += _by_remark({name: unknown for name, each in results.items() if each.is_object and _is_bare(named[name])})
    for own in counted:
        repeats = Counter(repr(_without(named[name], set())) for name in own)
        twins = [name for name in own if repeats[repr(_without(named[name], set()))] > 1]
        notes += [f"{abbreviate(twins)}: each counts, although another has the very same settings"] * bool(twins)
    title = f"{len(named)} run{'s' * (len(named) != 1)} in {place}" + f", over {', '.join(over)}" * bool(over)
    first, *others = settings or [Column("runs", ["all"] * len(members))]
    rows = [[named[name] for name in names] for names in counted]
    return Comparison(
        printable(title), rows, first, None, columns, others, sheet, list(map(printable, notes))
    ).printable()


def _is_bare(run: RunInfo) -> bool:
    return [key for key in run.settings or () if key[0] == "model"] == [("model", "class_path")]


def _source(metric: str, results: list[Results]) -> tuple[str, str]:
    """The stage that `metric` is of, and its name there."""
    known = {stage: {name for each in results for name in getattr(each, stage)} for stage in STAGES}
    stage, _, name = metric.partition(":")
    stages, name = ([stage], name) if stage in STAGES and name else (list(STAGES), metric)
    found = [each for each in stages if name in known[each]]
    if len(found) > 1:
        raise ConfigError(f"--metrics: training and `test` both log {name}. Say val:{name} or test:{name}.")
    if found or not results or (metric.startswith("test") and not known["test"]):
        return (found or ["test"])[0], name
    names = sorted(each for stage in stages for each in known[stage] if not each.startswith("time/"))
    hint = suggest(name, names) or f" They have {abbreviate(names, 12)}."
    raise ConfigError(printable(f"--metrics: no finished run has {name} at its best checkpoint or from `test`.{hint}"))


def _keys_over(over: Sequence[str], keys: set[Key]) -> set[Key]:
    """Each name means a key with all that is under it. A unique end of the key, as in the table, will do."""
    found: set[Key] = set()
    for name in over:
        parts = tuple(part for part in name.split(".") if part != "init_args")
        own = {
            key
            for key in keys
            if key[: len(parts)] == parts or (key[1 : len(parts) + 1] == parts and key[0] == "pl_train")
        }
        ends = {key for key in keys if key[-len(parts) :] == parts}
        if not own and len(ends) > 1:
            raise ConfigError(printable(f"--over: {name} may be {' or '.join(sorted(map('.'.join, ends)))}."))
        if not own and not ends:
            raise ConfigError(printable(f"--over: no run's config sets {name}.{suggest(name, map('.'.join, keys))}"))
        found |= own or ends
    return found


def _without(run: RunInfo, averaged: set[Key]) -> dict[Key, Any]:
    settings = (run.settings or {}).items()
    return {key: value for key, value in settings if key not in averaged and not BOOKKEEPING.match(".".join(key))}


def _order(settings: dict[Key, Any]) -> list[tuple[Any, ...]]:
    numbers = {key: value for key, value in settings.items() if type(value) in (int, float)}
    return [(key, key not in numbers, numbers.get(key, 0), natural(str(value))) for key, value in settings.items()]


def _why_apart(run: RunInfo, values: dict[str, Any]) -> tuple[str, str]:
    if run.status != "finished":
        return "failed" if run.status in ("failed", "damaged") else "unfinished", f"its status is {run.status}"
    if bad := [name for name, value in values.items() if value is not ... and not _is_finite(value)]:
        return "failed", f"{', '.join(bad)} is not a finite number"
    missing = [name for name, value in values.items() if value is ...]
    return ("unevaluated", f"it has no {', '.join(missing)}") if missing else ("", "")


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _figures(values: list[float]) -> tuple[float | None, float | None, int]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None, len(values)


def _text(mean: float | None, deviation: float | None) -> str:
    """To the deviation's second digit, and the mean's third at least."""
    if mean is None or not deviation:
        return UNSET if mean is None else f"{mean:.4g}" + " ± 0" * (deviation == 0)
    places = max(1 - math.floor(math.log10(deviation)), 2 - math.floor(math.log10(abs(mean) or 1)), 0)
    if places > 8 or abs(mean) >= 1e9:
        return f"{mean:.4g} ± {deviation:.2g}"
    return f"{mean:.{places}f} ± {deviation:.{places}f}"


def _by_remark(remarks: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, remark in remarks.items():
        names[remark].append(name)
    return [f"{abbreviate(each)}: {remark}" for remark, each in names.items()]
