"""What a run shows in a notebook."""

import html
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.internals.hooks import Hooks, Rest
from pl_train.tracking import curves

SECONDS_BETWEEN_PLOTS = 3.0
SHARE_FOR_PLOTS = 0.05


class LiveCurves(Hooks):
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._handle: Any = None
        self._next = time.monotonic() + 1

    @staticmethod
    def can_draw() -> bool:
        return find_spec("matplotlib") is not None

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        if time.monotonic() >= self._next:
            self._draw()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        began = time.monotonic()
        figure = curves.plot(curves.read_metrics(self.run_dir))
        if self._handle:
            self._handle.update(figure)
        else:
            self._handle = display(figure, display_id=True)
        self._next = began + max(SECONDS_BETWEEN_PLOTS, (time.monotonic() - began) / SHARE_FOR_PLOTS)


def table(facts: dict[str, str]) -> str:
    rows = (
        f"<tr><th style='text-align:right'>{html.escape(name)}</th><td style='text-align:left'>{html.escape(text)}</td></tr>"
        for name, text in facts.items()
    )
    return f"<table>{''.join(rows)}</table>"
