"""`Run`: the one path that the command line and a notebook both take."""

import html
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from pl_train.config.layers import Source
from pl_train.errors import Stopped, require_extra
from pl_train.explain.command import explain, print_explanation
from pl_train.explain.explanation import Explanation
from pl_train.export.command import export
from pl_train.runner import Adjust, Overrides, Runner
from pl_train.runtime import curves
from pl_train.runtime.console import duration
from pl_train.runtime.given_loaders import GivenLoaders, with_loaders
from pl_train.runtime.remote import places
from pl_train.runtime.remote.storage import StorageError
from pl_train.runtime.run_dir import RunDir, describe_best, step_of_best

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Run:
    """A config, and the commands that can be run on it.

    Args:
        config: A YAML file, a run directory, a recipe's name or a dict; or a list of them, weakest first.
        overrides: Dotted keys and their values, like flags. Each command takes more, for that call alone.
        model: A LightningModule to use in place of the config's.
        data: A LightningDataModule to use in place of the config's.
        train_dataloaders: Instead of `data`, plain loaders, as for `Trainer.fit`. The commands take them too.
        val_dataloaders: Likewise.
    """

    def __init__(
        self,
        config: Source | Sequence[Source] | None = None,
        overrides: Overrides = (),
        *,
        model: LightningModule | None = None,
        data: LightningDataModule | None = None,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
    ) -> None:
        objects = {key: value for key, value in {"model": model, "data": data}.items() if value is not None}
        self._runner = Runner(config, overrides, with_loaders(objects, train=train_dataloaders, val=val_dataloaders))

    def fit(self, overrides: Overrides = (), *, train_dataloaders: Any = None, val_dataloaders: Any = None) -> "Run":
        """Start, resume, or say that the run is finished. An interrupt saves and returns."""
        self._runner.take_loaders(train=train_dataloaders, val=val_dataloaders)
        try:
            self._runner.fit(overrides)
        except Stopped as stopped:
            if stopped.signal_number != signal.SIGINT:
                raise
        return self

    def validate(self, overrides: Overrides = (), *, dataloaders: Any = None) -> dict[str, Any]:
        """Evaluate the best checkpoint on the validation data. Return the metrics, which eval/validate.json gets.

        With `ckpt_path: all`, return those of each checkpoint, by its name.
        """
        return self._runner.evaluate("validate", overrides, dataloaders)

    def test(self, overrides: Overrides = (), *, dataloaders: Any = None) -> dict[str, Any]:
        """Evaluate the best checkpoint on the test data. Return the metrics, which eval/test.json gets."""
        return self._runner.evaluate("test", overrides, dataloaders)

    def predict(self, overrides: Overrides = (), *, dataloaders: Any = None) -> Any:
        """Write predictions.jsonl and return its path or, with `return_predictions`, the outputs of its batches."""
        return self._runner.evaluate("predict", overrides, dataloaders)

    def export(
        self, out: str | Path, overrides: Overrides = (), *, format: str | None = None, module: str | None = None
    ) -> Path | str:
        """Write the weights that `validate` would use to one safetensors file. Return its path, or its URL.

        Args:
            format: `hf` writes a folder for `from_pretrained` instead, with adapters merged; `adapter`, peft's folder.
            module: The attribute that holds the model to write so, if there are several.
        """
        return export(self._runner, out, overrides, format, module)

    def explain(self, step: int | None = None, overrides: Overrides = ()) -> Explanation | None:
        """Replay up to `step` and run it: by default the first that was skipped, else the largest spike.

        The result prints as `pl-train explain` does, and has the `model` and the `batch` as the step found them.
        """
        return explain(self._runner, step, overrides)

    @property
    def model(self) -> LightningModule:
        """The model of the latest command. Before any, it is built with the weights that `validate` would use."""
        return self._runner.given_or_built("model")

    @property
    def data(self) -> LightningDataModule | None:
        data = self._runner.given_or_built("data")
        return None if isinstance(data, GivenLoaders) else data

    @property
    def trainer(self) -> Trainer:
        trainer = self._runner.built().trainer
        assert trainer
        return trainer

    @property
    def dir(self) -> Path | str | None:
        """The run directory, or its URL. Without `run.dir`, there is none before the first command."""
        return self._runner.dir

    @property
    def metrics(self) -> "DataFrame":
        """metrics.jsonl, a row for each of its lines."""
        require_extra("pandas", "notebook", "run.metrics")
        import pandas

        return pandas.DataFrame(self._rows())

    @property
    def best(self) -> dict[str, Any] | None:
        """The best checkpoint's `metric`, `mode`, `value` and `step`, or None if there is none."""
        best = self._summary().get("best")
        return best and {name: best[name] for name in ("metric", "mode", "value")} | {"step": step_of_best(best)}

    def plot(self, *metrics: str) -> "Figure":
        """Plot the named metrics, or all of them. A branch has its parent's curves, paler, up to the fork."""
        rows, path = self._rows(), self._runner.path
        return curves.plot(rows, metrics or None, RunDir(path).read_parent_metrics() if path else ())

    def _rows(self) -> list[dict[str, Any]]:
        return RunDir(places.locate_run(self.dir, "run.dir")).read_metrics() if self.dir else []

    def _summary(self) -> dict[str, Any]:
        with suppress(StorageError):  # a cell's result is shown in an outage too
            places.locate_run(self.dir or ".", "run.dir")
        return RunDir(path).read_summary() if (path := self._runner.path) else {}

    def _describe(self) -> dict[str, str]:
        summary, config = self._summary(), self._runner.config
        lines = {"run": str(self.dir or config.name), "status": summary.get("status", "not started")}
        cli, model = config.settings.cli, config.values["model"] or {}
        lines["model"] = model.get("class_path", f"that of {cli}" if cli else "none")
        with suppress(KeyError):
            lines["trained"] = f"{summary['step']:,} steps in {duration(summary['timings']['seconds'])}"
        return lines | describe_best(summary)

    def __repr__(self) -> str:
        return f"Run({', '.join(f'{name}: {text}' for name, text in self._describe().items())})"

    def _repr_html_(self) -> str:
        row = "<tr><th style='text-align:right'>{}</th><td style='text-align:left'>{}</td></tr>"
        rows = (row.format(html.escape(name), html.escape(text)) for name, text in self._describe().items())
        return f"<table>{''.join(rows)}</table>"


class CommandRun(Run):
    """`Run` as the commands use it. It is not exported: it shows the config, and any signal raises `Stopped`."""

    def __init__(
        self,
        config: Source | Sequence[Source],
        overrides: Overrides,
        command_line: str | None = None,
        command: str = "fit",
        adjust: Adjust | None = None,
    ) -> None:
        self._runner = Runner(config, overrides, {}, command, command_line, adjust, hands_out_model=False)
        self.config = self._runner.config

    def fit(self, overrides: Overrides = (), **_: Any) -> Run:
        self._runner.fit(overrides)
        return self

    def print_explanation(self, step: int | None, out: str | None) -> None:
        print_explanation(self._runner, step, out)
