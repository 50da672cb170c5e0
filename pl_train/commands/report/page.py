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
from pl_train.runtime.curves import Curve, curves_of, draw, importance, printable, sample_lines, style_axes
from pl_train.runtime.run_dir import parse_rows

OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="pl-train report">'
MAX_PANELS = 24
COLORS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#eab308", "#06b6d4", "#f472b6", "#92400e", "#84cc16", "#64748b"]
STYLE, SCRIPT = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".css", ".js"))


def render(comparison: Comparison) -> str:
    curves = [_curves(run) for run in comparison.runs]
    monitors = {run.best.metric for run in comparison.runs if run.best}
    counts = Counter(name for run_curves in curves for name in run_curves)
    names = sorted(counts, key=lambda name: (name not in monitors, importance(name), -counts[name]))

    figures = [
        f"<figure><figcaption>{escape(printable(name))}</figcaption>{_svg(name, curves)}</figure>"
        for name in names[:MAX_PANELS]
    ]
    if not names:
        footer = "No metrics have been logged."
    else:
        footer = "Point at a run to pick it out, untick it to hide it, click a heading to sort. "
        footer += "A metric logged more than about 2,000 times is sampled, so a brief spike in it may not show."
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


def _curves(run: RunInfo) -> dict[str, Curve]:
    if run.status == "newer format":
        return {}
    try:
        with run.dir.metrics.open("rb") as file:
            return curves_of(parse_rows(sample_lines(file)))
    except FileNotFoundError:
        return {}
    except OSError as error:
        run.problems.append(f"metrics.jsonl cannot be read: {error.strerror}")
        return {}


def _color(row: int) -> str:
    return COLORS[row % len(COLORS)]


def _checkbox(color: str, label: str) -> str:
    return f'<input type="checkbox" checked autocomplete="off" style="accent-color: {color}" aria-label="{label}">'


def _table(comparison: Comparison) -> str:
    def classes(column: Column) -> str:
        first_setting = comparison.settings and column is comparison.settings[0]
        long = max(map(len, column.cells)) > 60
        return ("number " if column.is_numeric else "") + ("divide " if first_setting else "") + "long" * long

    head, body = "", [""] * len(comparison.runs)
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
    rows = "\n".join(f'<tr data-run="{row}">{cells}</tr>' for row, cells in enumerate(body))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"


def _svg(name: str, curves: list[dict[str, Curve]]) -> str:
    import matplotlib.style
    from matplotlib.figure import Figure

    grey = dict.fromkeys(["axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], "#64748b")
    pale = dict.fromkeys(["axes.edgecolor", "xtick.color", "ytick.color"], "#cbd5e1")
    # Not the user's own style, which may be dark or need LaTeX.
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "font.size": 9, **grey, **pale}]):
        figure = Figure(figsize=(5, 3.2))
        axes = figure.add_axes((0.15, 0.14, 0.81, 0.8))
        for row in reversed(range(len(curves))):  # the best run on top
            if name in curves[row]:
                draw(axes, curves[row][name], color=_color(row), linewidth=1.1, gid=f"run-{row}")
        style_axes(axes, name)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    svg = re.sub(r'<g id="run-(\d+)"', r'<g data-run="\1"', svg[svg.index("<svg") :])
    return re.sub(r"(\.\d\d)\d{4} \n?", r"\1 ", svg)  # hundredths of a point are plenty, and a third smaller
