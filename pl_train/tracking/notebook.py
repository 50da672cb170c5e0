"""What a run shows in a notebook."""

import html
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.internals.hooks import Hooks, Rest
from pl_train.tracking import curves

FIRST_SECONDS = 1.0
SECONDS_BETWEEN_PLOTS = 3.0
SHARE_FOR_PLOTS = 0.05


class LiveCurves(Hooks):
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._handle: Any = None
        self._has_drawn = False
        self._next = time.monotonic() + FIRST_SECONDS

    @staticmethod
    def can_draw() -> bool:
        return find_spec("matplotlib") is not None

    def on_train_batch_start(self, *_: Any) -> None:
        if self._handle is None:
            from IPython.display import display

            # Its place is taken now, since an output that came later would strand the progress bar above it.
            self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        if time.monotonic() >= self._next:
            self._draw()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw()

    def _draw(self) -> None:
        began = time.monotonic()
        if not self._handle or not (rows := curves.read_metrics(self.run_dir)):
            return
        self._handle.update(curves.plot(rows))
        cost = time.monotonic() - began if self._has_drawn else 0.0  # the first time, it is mostly imports
        self._next, self._has_drawn = began + max(SECONDS_BETWEEN_PLOTS, cost / SHARE_FOR_PLOTS), True


def table(facts: dict[str, str]) -> str:
    row = "<tr><th style='text-align:right'>{}</th><td style='text-align:left'>{}</td></tr>"
    rows = (row.format(html.escape(name), html.escape(text)) for name, text in facts.items())
    return f"<table>{''.join(rows)}</table>"
