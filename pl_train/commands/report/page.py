"""The report as one HTML file that needs nothing else. Users' text enters it only through `escape`."""

import base64
import hashlib
import io
import re
from collections import Counter
from html import escape
from pathlib import Path

from pl_train.commands.report.comparison import Column, Comparison
from pl_train.commands.report.survey import RunInfo
from pl_train.runtime.curves import (
    Curve,
    curves_of,
    draw,
    draw_band,
    draw_parent,
    importance,
    printable,
    sample_lines,
    style_axes,
)
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.run_dir import parse_rows

OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="pl-train report">'
MAX_PANELS = 24
COLORS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#eab308", "#06b6d4", "#f472b6", "#92400e", "#84cc16", "#64748b"]
STYLE, SCRIPT = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".css", ".js"))


def render(comparison: Comparison) -> str:
    curves = [[_curves(run, run.dir.metrics) for run in row] for row in comparison.rows]
    branches = [row[0] if comparison.status and row[0].parent else None for row in comparison.rows]
    parents = [_curves(run, run.dir.parent_metrics) if run else {} for run in branches]
    monitors = {run.best.metric for row in comparison.rows for run in row if run.best}
    counts = Counter(name for row, parent in zip(curves, parents, strict=True) for own in row for name in own | parent)
    names = sorted(counts, key=lambda name: (name not in monitors, importance(name), -counts[name]))

    figures = [
        f"<figure><figcaption>{escape(printable(name))}</figcaption>{_svg(name, curves, parents)}</figure>"
        for name in names[:MAX_PANELS]
    ]
    if not names:
        footer = "No metrics have been logged."
    else:
        footer = "Point at a run to pick it out, untick it to hide it, click a heading to sort. "
        footer += "A metric logged more than about 2,000 times is sampled, so a brief spike in it may not show."
    if names and not comparison.status:
        footer = (
            footer.replace("a run", "a row") + " A line is the mean of a row's finished runs, over the steps that all "
        )
        footer += "of them have, and its band is one standard deviation to each side."
    if any(parents):
        footer += " A branch has its parent's curve, paler, up to the fork."
    if len(names) > MAX_PANELS:
        footer += f" Not drawn: {printable(', '.join(names[MAX_PANELS:]))}."

    # The browser then runs no script but ours and fetches nothing, whatever the page holds.
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            OPENING,
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(comparison.title)}</title><style>{STYLE}</style>",
            f"<h1>{escape(comparison.title)}</h1>",
            f'<div class="scroll">{_table(comparison)}</div>',
            *(f"<p>{escape(note)}</p>" for note in comparison.notes),
            f"<main>{''.join(figures)}</main>",
            f"<p>{escape(footer)}</p>",
            f"<script>{SCRIPT}</script></html>\n",
        ]
    )


def _curves(run: RunInfo, path: Path) -> dict[str, Curve]:
    if run.status == "newer format":
        return {}
    try:
        with fetched(path).open("rb") as file:
            return curves_of(parse_rows(sample_lines(file)))
    except FileNotFoundError:
        return {}
    except OSError as error:
        run.problems.append(f"{path.name} cannot be read: {error.strerror}")
        return {}


def _color(row: int) -> str:
    return COLORS[row % len(COLORS)]


def _checkbox(color: str, label: str) -> str:
    return f'<input type="checkbox" checked autocomplete="off" style="accent-color: {color}" aria-label="{label}">'


def _table(comparison: Comparison) -> str:
    def classes(column: Column) -> str:
        divides = column is next(iter(comparison.settings if comparison.status else comparison.results), None)
        long = max(map(len, column.cells)) > 60
        return ("number " if column.is_numeric else "") + ("divide " if divides else "") + "long" * long

    head, body = "", [""] * len(comparison.rows)
    for column in comparison.columns:
        kind = classes(column)
        box = _checkbox("#475569", "show all") if column is comparison.names else ""
        head += f'<th class="{kind}" title="{escape(column.meaning)}">{box}<button>{escape(column.title)}</button></th>'
        for row, cell in enumerate(map(escape, column.cells)):
            if column is comparison.names:
                cell = f"<label>{_checkbox(_color(row), cell)}{cell}</label>"
            elif column is comparison.status:
                cell = f'<span data-status="{cell}">{cell}</span>'
            body[row] += f'<td class="{kind}">{cell}</td>'
    labels = comparison.names.cells
    if not comparison.status:
        settings = [comparison.names, *comparison.settings]
        labels = [", ".join(f"{each.title}={each.cells[row]}" for each in settings) for row in range(len(body))]
    rows = "\n".join(f'<tr data-run="{n}" data-name="{escape(labels[n])}">{cells}</tr>' for n, cells in enumerate(body))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"


def _svg(name: str, curves: list[list[dict[str, Curve]]], parents: list[dict[str, Curve]]) -> str:
    import matplotlib.style
    from matplotlib.figure import Figure

    grey = dict.fromkeys(["axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], "#64748b")
    pale = dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], "#cbd5e1")
    # Not the user's own style, which may be dark or need LaTeX.
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "font.size": 9, **grey, **pale}]):
        figure = Figure(figsize=(5, 3.2))
        axes = figure.add_axes((0.15, 0.14, 0.81, 0.8))
        for row in reversed(range(len(curves))):  # the best run on top
            style = {"color": _color(row), "linewidth": 1.1, "gid": f"run-{row}"}
            own = [each[name] for each in curves[row] if name in each]
            if name in parents[row]:
                draw_parent(axes, parents[row][name], own[0] if own else None, zorder=1.9, **style)
            if own:
                draw_band(axes, own, **style) if own[1:] else draw(axes, own[0], **style)
        style_axes(axes, name)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    svg = re.sub(r'<g id="run-(\d+)"', r'<g data-run="\1"', svg[svg.index("<svg") :])
    return re.sub(r"(\.\d\d)\d{4} \n?", r"\1 ", svg)  # hundredths of a point are plenty, and a third smaller
