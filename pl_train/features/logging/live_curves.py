"""The curves that a run draws in a notebook."""

import time
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Feature
from pl_train.hooks import SafePoint
from pl_train.runtime import curves

FIRST_SECONDS = 1.0
SECONDS_BETWEEN_PLOTS = 3.0
SHARE_FOR_PLOTS = 0.05


class LiveCurves(Feature):
    """Redraws the metrics' curves in place while a notebook's cell trains."""

    _handle: Any = None
    _has_drawn = False

    def is_enabled(self) -> bool:
        console = self.context.console
        return console.is_notebook and console.is_live and find_spec("matplotlib") is not None

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        self._next = time.monotonic() + FIRST_SECONDS

    def on_train_batch_start(self, *_: Any) -> None:
        if self._handle is None:
            from IPython.display import display

            # Reserve the output now, since one that came later would strand the progress bar above it.
            self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if time.monotonic() >= self._next:
            self._draw()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw()

    def _draw(self) -> None:
        began = time.monotonic()
        if not self._handle or not (rows := self.context.start.run_dir.read_metrics()):
            return
        self._handle.update(curves.plot(rows))
        cost = time.monotonic() - began if self._has_drawn else 0.0  # the first time, it is mostly imports
        self._next, self._has_drawn = began + max(SECONDS_BETWEEN_PLOTS, cost / SHARE_FOR_PLOTS), True
