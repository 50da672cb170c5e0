"""The table as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
import unicodedata
from typing import Any

from pl_train.commands.report.comparison import Comparison
from pl_train.runtime.curves import printable

MARK = "Written by pl-train report"
LATEX = {each: f"\\{each}" for each in "&%$#_{}"} | {"±": r"$\pm$", '"': r"\texttt{\char34}", "`": r"\`{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "-": "-{}", "'": "'{}", "ß": r"\ss{}"}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
# Inside a document, where \@nodocument is \relax, the file is only the table. Alone, it is a document.
LATEX_OPENING = rf"""% {MARK}. Compile it alone, or \input it.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\pltrainend{{}}\else
\documentclass{{article}}\def\pltrainend{{\end{{document}}}}\begin{{document}}\fi"""


def to_csv(comparison: Comparison) -> str:
    def cell(value: Any) -> Any:
        if value is None or type(value) in (int, float):
            return value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # a spreadsheet's formula

    rows = [comparison.sheet, *zip(*comparison.sheet.values(), strict=True)]
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerows(map(cell, row) for row in rows)
    return buffer.getvalue()


def is_our_csv(content: bytes) -> bool:
    header = content.partition(b"\n")[0].rstrip()
    return header.endswith(b",failed,unfinished,unevaluated") or header.startswith(b"run,status,step,best")


def _markdown(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)


def to_markdown(comparison: Comparison) -> str:
    columns = comparison.columns
    rows = [
        [_markdown(cell) for cell in row] for row in zip(*([each.title, *each.cells] for each in columns), strict=True)
    ]
    rows.insert(1, ["---:" if each.is_numeric else "---" for each in columns])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    # A note begins with a run's name, which must not begin a heading or a list.
    return table + "".join(f"\nNote: {_markdown(note)}\n" for note in comparison.notes) + f"\n<!-- {MARK} -->\n"


def _latex(text: str) -> str:
    def character(each: str) -> str:
        letter, *marks = list(unicodedata.normalize("NFD", each))
        if each.isascii() or each in LATEX:
            return LATEX.get(each, each)
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
            return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
        return f"[U+{ord(each):04X}]"  # which pdflatex's fonts lack

    escaped = re.sub(r"(?<=[-'])\{}(?![-'])", "", "".join(map(character, text)))  # needed only against ligatures
    return f"{{}}{escaped}" if escaped.startswith(("[", "*")) else escaped  # else an option of the line's `\\`


def to_latex(comparison: Comparison) -> str:
    columns = comparison.columns
    cells = (
        [
            _latex(each.title),
            *(re.sub("^-(?=.)", "$-$", _latex(cell)) if each.is_numeric else _latex(cell) for cell in each.cells),
        ]
        for each in columns
    )
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*cells, strict=True))
    opening = rf"\begin{{tabular}}{{{''.join('r' if each.is_numeric else 'l' for each in columns)}}}"
    lines = [LATEX_OPENING, *(f"% {_latex(note)}" for note in comparison.notes), opening]
    return "\n".join([*lines, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", "\\pltrainend\n"])
