"""The report as one HTML file that needs nothing else. Users' text enters it only through `escape`."""

import base64
import hashlib
import io
import re
from collections import Counter
from html import escape

from pl_train.tracking.comparison import Column, Comparison
from pl_train.tracking.curves import Curve, curves_of, draw, dress, importance, parse, printable, sample_lines
from pl_train.tracking.survey import Found

OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="pl-train report">'
MAX_PANELS = 24
COLORS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#eab308", "#06b6d4", "#f472b6", "#92400e", "#84cc16", "#64748b"]

STYLE = """
body { margin: 0 auto; padding: 24px; max-width: 1500px; background: #f6f7f9; color: #1e293b;
       font: 14px/1.45 system-ui, sans-serif }
h1 { margin: 0 0 14px; font-size: 20px; overflow-wrap: anywhere }
p { margin: 10px 2px; color: #64748b; font-size: 13px; overflow-wrap: anywhere }
.scroll, figure { background: #fff; border: 1px solid #e2e8f0; border-radius: 8px }
.scroll { max-height: 42vh; overflow: auto }
table { width: 100%; border-spacing: 0; font-variant-numeric: tabular-nums }
th, td { padding: 6px 14px; text-align: left; white-space: nowrap }
th { position: sticky; top: 0; background: #f1f5f9 }
th button { all: unset; cursor: pointer; outline: revert }
th[aria-sort=ascending] button::after { content: " \\2191" }
th[aria-sort=descending] button::after { content: " \\2193" }
td { border-top: 1px solid #eef1f5 }
td.long { min-width: 40ch; white-space: normal; overflow-wrap: anywhere }
.number { text-align: right }
.divide { border-left: 1px solid #e2e8f0 }
label { cursor: pointer }
input { margin: 0 9px 0 0; vertical-align: -2px }
[data-status] { padding: 2px 9px; border-radius: 10px; font-size: 12px; background: #fef3c7; color: #92400e }
[data-status=finished] { background: #dcfce7; color: #166534 }
[data-status=running] { background: #dbeafe; color: #1e40af }
[data-status=failed], [data-status=killed], [data-status=damaged] { background: #fee2e2; color: #991b1b }
main { display: grid; gap: 14px; margin-top: 14px;
       grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)) }
figure { margin: 0; padding: 12px 8px 4px }
figcaption { padding: 0 8px; font-weight: 600; overflow-wrap: anywhere }
svg { display: block; width: 100%; height: auto }
svg text { font-family: inherit !important }
tr.lit { background: #eff6ff }
g.dim { opacity: .12 }
g.lit > path { stroke-width: 2 !important }
g.off { display: none }
"""

SCRIPT = """
const all = selector => [...document.querySelectorAll(selector)];
const rows = all("tbody tr"), lines = all("g[data-run]"), boxes = all("tbody input");

document.addEventListener("mouseover", event => {
  const run = event.target.closest("[data-run]")?.dataset.run;
  const drawn = run !== undefined && boxes[run].checked;
  for (const item of [...rows, ...lines]) item.classList.toggle("lit", item.dataset.run === run);
  for (const line of lines) line.classList.toggle("dim", drawn && line.dataset.run !== run);
});

document.addEventListener("change", event => {
  if (event.target.closest("th")) for (const box of boxes) box.checked = event.target.checked;
  for (const line of lines) line.classList.toggle("off", !boxes[line.dataset.run].checked);
});

for (const line of lines) {
  const title = document.createElementNS(line.namespaceURI, "title");
  title.textContent = rows[line.dataset.run].cells[0].textContent;
  line.append(title);
}

for (const header of all("th")) header.querySelector("button").addEventListener("click", () => {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of all("th")) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = row => row.cells[header.cellIndex].textContent;
  const unset = row => ["-", "?"].includes(text(row));
  const order = header.classList.contains("number")
    ? (a, b) => a.replaceAll(",", "") - b.replaceAll(",", "")
    : new Intl.Collator("en", {numeric: true}).compare;
  const sorted = [...rows].sort((a, b) => unset(a) - unset(b) || sign * order(text(a), text(b)));
  document.querySelector("tbody").append(...sorted);
});
"""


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


def _curves(run: Found) -> dict[str, Curve]:
    if run.status == "newer format":
        return {}
    try:
        with (run.dir / "metrics.jsonl").open("rb") as file:
            return curves_of(parse(sample_lines(file)))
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
        dress(axes, name)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    svg = re.sub(r'<g id="run-(\d+)"', r'<g data-run="\1"', svg[svg.index("<svg") :])
    return re.sub(r"(\.\d\d)\d{4} \n?", r"\1 ", svg)  # hundredths of a point are plenty, and a third smaller
