"""docs/reference.md. To bring it up to date: python -m pl_train.commands.reference > docs/reference.md"""

from pl_train.commands import keys

HEAD = """\
# Reference of keys

Each key can stand in the YAML file, or be given as a flag such as `--checkpoint.keep_best 3`. All but `model` are
optional. `pl-train fit --checkpoint.help` prints a section in the terminal.

This page is made from the source: `python -m pl_train.commands.reference > docs/reference.md`.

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


def _row(key: keys.Key) -> str:
    default = key.default_text if key.default is keys.REQUIRED else f"`{key.default_text}`"
    return f"| `{key.name}` | {_cell(keys.type_text(key.hint))} | {default} | {_cell(key.meaning)} |"


def _cell(text: str) -> str:
    parts = text.replace("|", "\\|").split("`")
    return "`".join(part if n % 2 else part.replace("<", "&lt;") for n, part in enumerate(parts))


if __name__ == "__main__":
    print(page(), end="")
