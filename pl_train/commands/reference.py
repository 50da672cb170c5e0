"""Prints docs/reference.md or, given `features`, the tables that end docs/features.md. `make docs` writes both."""

import sys

from pl_train import features
from pl_train.config import keys

HEAD = """\
# Reference of keys

Each key can be set in the YAML file, or by a flag such as `--checkpoint.keep_best 3`. All but `model` are
optional. `pl-train fit --checkpoint.help` prints a section in the terminal.

`make docs` generates this page from the source.

## LightningCLI's keys

| Key | Default | Means |
|---|---|---|
| `model` | required | The LightningModule, as a `class_path` and its `init_args`. `--model.help CLASS` lists them. |
| `data` | `null` | The LightningDataModule, likewise. Without it, the module's own loaders. |
| `trainer` | | The arguments of Lightning's Trainer. `--trainer.help` lists them. |
| `optimizer` | `null` | An optimizer's `class_path` and `init_args`. Without it, the module's `configure_optimizers`. |
| `lr_scheduler` | `null` | A scheduler's, for either source of optimizer. |
| `lr_scheduler.interval` | `null` | `step` or `epoch`. Unset: step for pl-train's schedules, else epoch. |
| `seed_everything` | `0` | The seed. `true` picks one and records it; `false` seeds nothing. |

## Single keys

`base` names a file, run directory or recipe that this file builds on, or a list of them.
"""
TABLE = ["| Key | Type | Default | Means |", "|---|---|---|---|"]


def page() -> str:
    tops = keys.our_keys()
    lines = [HEAD, *TABLE, *(_row(key) for key in tops if not key.parts)]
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


if __name__ == "__main__":
    print(feature_tables() if sys.argv[1:] == ["features"] else page(), end="")
