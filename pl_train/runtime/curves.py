"""From `metrics.jsonl` to curves, and from curves to a matplotlib figure."""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from pl_train.errors import ConfigError, require_extra, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

Row = dict[str, Any]
Curve = tuple[np.ndarray, np.ndarray]  # steps, and values with NaN for those that are not finite

BUCKETS = 500  # about the width of a panel in pixels
RARE = 4  # up to this many rows of one kind in a bucket are all kept
MAX_PANELS = 12
MAX_DRAWN = 1e100  # matplotlib's ticks overflow near the largest float


def sample_lines(file: BinaryIO) -> Iterator[bytes]:
    """Enough lines to draw every metric: the rare kinds of row in full, the common kinds evenly spaced.

    Seeking would step over rare rows, such as validation's, and parsing is slow. A line without its numbers tells
    which metrics it holds, and that takes one pass in C.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    seen: set[bytes] = set()
    while bucket := file.read(size // BUCKETS) + file.readline():
        bare = bucket.translate(None, b"0123456789.+-e")
        kind = bare[: bare.find(b"\n") + 1]
        if kind[:-1] in seen and len(bare) > RARE * len(kind) > 0 and bare == kind * (len(bare) // len(kind)):
            yield bucket[:-1].rpartition(b"\n")[2]  # all alike, as most buckets are: no need to split them
            continue
        lines, kinds = bucket.split(b"\n"), bare.split(b"\n")
        backwards = kinds[::-1]
        keep = set()
        for kind, count in Counter(kinds).items():
            keep.add(len(kinds) - 1 - backwards.index(kind))
            if count <= RARE or kind not in seen:
                index = -1
                for _ in range(min(count, RARE)):
                    keep.add(index := kinds.index(kind, index + 1))
            seen.add(kind)
        yield from (lines[index] for index in sorted(keep) if lines[index])


def curves_of(rows: Iterable[Row]) -> dict[str, Curve]:
    """Each numeric metric against the step. A row without a step takes that of the row before."""
    points: defaultdict[str, list[float]] = defaultdict(list)
    step = 0
    for row in rows:
        if isinstance(row.get("step"), int | float) and abs(row["step"]) < MAX_DRAWN:
            step = row["step"]
        for name, value in row.items():
            if name == "step" or name == "epoch":
                continue
            if isinstance(value, (int, float)):
                points[name] += step, value if abs(value) < MAX_DRAWN else math.nan
            elif value is None:
                points[name] += step, math.nan
    curves = {}
    for name, flat in points.items():
        steps, values = np.array(flat, dtype=float).reshape(-1, 2).T
        order = np.argsort(steps, kind="stable")
        curves[name] = steps[order], values[order]
    return curves


def downsample(curve: Curve) -> Curve:
    """Keep the ends, and each bucket's minimum, maximum and first gap: the same picture from fewer points."""
    steps, values = curve
    if len(steps) <= 2 * BUCKETS:
        return curve
    width = math.ceil(len(steps) / BUCKETS)
    buckets = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    gaps = np.isnan(buckets)
    picks = [np.where(gaps, np.inf, buckets).argmin(1), np.where(gaps, -np.inf, buckets).argmax(1)]
    picks.append(np.where(gaps.any(1), gaps.argmax(1), picks[0]))
    indices = np.array(picks) + width * np.arange(len(buckets))
    keep = np.union1d(indices, [0, len(steps) - 1])
    return steps[keep], values[keep]


def printable(text: object) -> str:
    """Escape control characters, so that the text cannot control a terminal or break an encoder."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def is_learning_rate(name: str) -> bool:
    return name.partition("/")[0] == "lr"


def importance(name: str) -> int:
    """Sort key for metrics: losses, the user's other metrics, learning rates, timings."""
    return 3 if name.startswith("time/") else 2 if is_learning_rate(name) else 0 if "loss" in name else 1


def draw(axes: "Axes", curve: Curve, **style: Any) -> "Line2D":
    """One line, with dots on the points that have no neighbour and so would not show."""
    steps, values = downsample(curve)
    finite = np.pad(np.isfinite(values), 1)
    alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    if alone.any():
        style |= {"marker": "o", "markersize": 4, "markevery": alone}
    return axes.plot(steps, values, **style)[0]


def style_axes(axes: "Axes", name: str) -> None:
    """Set the scale, ticks and grid, once the lines are drawn."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    low, high = axes.dataLim.intervaly
    # Otherwise the first steps, or one run that diverged, flatten everything else.
    if 0 < 100 * low < high and not is_learning_rate(name):
        axes.set_yscale("log")
        axes.minorticks_off()
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def mean_and_deviation(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At the steps that lie within all the curves. Beyond those, a mean would be of the runs that have lasted."""
    steps = np.unique(np.concatenate([each[0] for each in curves]))
    steps = steps[(steps >= max(each[0][0] for each in curves)) & (steps <= min(each[0][-1] for each in curves))]
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, min(len(steps), BUCKETS)).astype(int))]
    values = np.array([np.interp(steps, *each) for each in curves])
    return steps, values.mean(0), values.std(0, ddof=1)


def draw_band(axes: "Axes", curves: Sequence[Curve], **style: Any) -> None:
    """Their mean, with one standard deviation to each side. The axis fits the means, and the bands if it can."""
    steps, mean, deviation = mean_and_deviation(curves)
    draw(axes, (steps, mean), **style)
    limits = axes.dataLim.frozen()
    axes.fill_between(steps, mean - deviation, mean + deviation, **style).set(alpha=0.15, linewidth=0)
    if axes.dataLim.y0 <= 0 < limits.y0:  # which would rule out a logarithmic axis
        axes.dataLim.y0 = limits.y0


def draw_parent(axes: "Axes", curve: Curve, own: Curve | None, **style: Any) -> "Line2D":
    """The curve of the run that a branch has started from, joined to the branch's `own`."""
    joined = (np.append(curve[0], own[0][:1]), np.append(curve[1], own[1][:1])) if own else curve
    return draw(axes, joined, alpha=0.35, **style)


def plot(rows: Sequence[Row], metrics: Sequence[str] | None = None, parent_rows: Sequence[Row] = ()) -> "Figure":
    """One run's curves: the named `metrics`, or all but the timings. `train_x` and `val_x` share a panel."""
    require_extra("matplotlib", "notebook", "Drawing curves")
    from matplotlib.figure import Figure

    own, inherited = curves_of(rows), curves_of(parent_rows)
    curves = inherited | own
    if metrics is None:
        names = sorted((name for name in curves if not name.startswith("time/")), key=importance)
    else:
        names = [metrics] if isinstance(metrics, str) else list(metrics)
    panels = defaultdict(list)
    for name in names:
        if name not in curves:
            raise ConfigError(f"No metric named {name!r} has been logged.{printable(suggest(name, curves))}")
        panels[_panel_of(name)].append(name)
    titles = list(panels)[: MAX_PANELS if metrics is None else None]

    across = 2 if len(titles) == 4 else max(1, min(3, len(titles)))
    down = max(1, math.ceil(len(titles) / across))
    figure = Figure(figsize=(4.2 * across, 3 * down), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = figure.add_subplot(down, across, number)
        # The longest curve goes underneath, where its noise hides no other.
        lines = []
        for order, name in enumerate(panels[title]):
            style = {"color": f"C{order}", "zorder": 2 + 1 / len(curves[name][0])}
            drawn = [draw(axes, own[name], **style)] if name in own else []
            drawn += [draw_parent(axes, inherited[name], own.get(name), **style)] if name in inherited else []
            lines.append(drawn[0])
        style_axes(axes, title)
        axes.set_title(printable(title if len(lines) > 1 else panels[title][0]), loc="left", parse_math=False)
        if len(lines) > 1:
            legend = axes.legend(lines, ["-"] * len(lines), frameon=False)
            for text, name in zip(legend.get_texts(), panels[title], strict=True):
                text.set(text=printable(name), parse_math=False)  # as a label, a leading _ would hide it
    if not titles:
        figure.text(0.5, 0.5, "No metrics logged yet", ha="center", color="gray")
    elif len(titles) < len(panels):
        figure.supxlabel(f"{len(panels) - len(titles)} more not shown; name the metrics to draw them", color="gray")
    # A notebook learns to show figures only when pyplot is imported.
    figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
    return figure


def _panel_of(name: str) -> str:
    if is_learning_rate(name):
        return "lr"
    # Lightning adds the suffixes: for a metric logged on step and on epoch, and for several dataloaders.
    return re.sub(r"^(train|val|test)[_/]|(_step|_epoch)?(/dataloader_idx_\d+)?$", "", name) or name


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
