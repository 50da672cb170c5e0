"""Generates the tables that end docs/reference.md and docs/features.md. `make docs` runs this."""

from pathlib import Path

from pl_train import features
from pl_train.config import keys

MARKER = "<!-- `make docs` writes the rest of this page. -->\n\n"
TABLE = ["| Key | Type | Default | Means |", "|---|---|---|---|"]


def key_tables() -> str:
    tops = keys.our_keys()
    lines = [*TABLE, *(_row(key) for key in tops if not key.parts)]
    for top in (key for key in tops if key.parts):
        is_off = " Off until it is set." * (top.default is None)
        lines += ["", f"## {top.name}", "", _cell(top.meaning) + is_off, "", *TABLE, *map(_row, top.rows())]
    return "\n".join(lines) + "\n"


def feature_tables() -> str:
    order, entries = [], []
    for kind in features.callbacks():
        name, about = f"`{kind.__name__}`", _cell(kind.__doc__.partition("\n")[0])
        later = "; ".join(f"`{other}`: {reason}" for other, reason in kind.before.items())
        order.append(f"| {name} | {about} | {_cell(later)} |")
        entries += [f"| `{entry}` | {name} | {_cell(meaning)} |" for entry, meaning in kind.saves.items()]
    order.insert(features.ORDER.index(features.USER_CALLBACKS), f"| {features.USER_CALLBACKS} | | |")
    lines = ["## Callback order", "", "| Callback | Job | Must come before |", "|---|---|---|", *order, ""]
    lines += ["## Checkpoint entries", "", "| Entry | Owner | Holds |", "|---|---|---|", *entries]
    return "\n".join(lines) + "\n"


def _row(key: keys.Key) -> str:
    default = key.default_text if key.default is keys.REQUIRED else f"`{key.default_text}`"
    return f"| `{key.name}` | {_cell(keys.type_text(key.hint))} | {default} | {_cell(key.meaning)} |"


def _cell(text: str) -> str:
    parts = text.replace("|", "\\|").split("`")
    return "`".join(part if n % 2 else part.replace("<", "&lt;") for n, part in enumerate(parts))


PAGES = {"docs/reference.md": key_tables, "docs/features.md": feature_tables}

if __name__ == "__main__":
    for name, tables in PAGES.items():
        Path(name).write_text(Path(name).read_text().partition(MARKER)[0] + MARKER + tables())
