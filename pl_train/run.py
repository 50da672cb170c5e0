"""`Run`: the one path that the command line and a notebook both take."""

import html
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from pl_train import start as starts
from pl_train.compat.trainer import forget_trainer
from pl_train.config.checked import Config
from pl_train.config.layers import Source, escape
from pl_train.errors import Stopped, TrainingError, require_extra
from pl_train.execute import execute, execute_as, load_model
from pl_train.export import check_target, write_safetensors
from pl_train.feature import Context, Start
from pl_train.runtime import checkpoint_io, curves
from pl_train.runtime.console import duration, print_block
from pl_train.runtime.isolation import isolated
from pl_train.runtime.launcher import LOST_PEER, local_ranks
from pl_train.runtime.layout import Layout, find_layout
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.run_dir import RunDir, describe_best

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Overrides = Mapping[str, Any] | Sequence[tuple[str, Any]]


class Run:
    """A config, and the commands that can be run on it.

    Args:
        config: A YAML file, a run directory, a recipe's name or a dict; or a list of them, weakest first.
        overrides: Dotted keys and their values, like flags. Each command takes more, for that call alone.
        model: A LightningModule to use in place of the config's.
        data: A LightningDataModule to use in place of the config's.
    """

    def __init__(
        self,
        config: Source | Sequence[Source] | None = None,
        overrides: Overrides = (),
        *,
        model: LightningModule | None = None,
        data: LightningDataModule | None = None,
    ) -> None:
        self._sources: list[Any] = list(config) if isinstance(config, list | tuple) else [config] if config else []
        self._overrides = _pairs(overrides)
        self._objects = {key: value for key, value in {"model": model, "data": data}.items() if value is not None}
        self._command_line: str | None = None
        self._context: Context | None = None
        with isolated():
            self._config = Config(self._sources, self._overrides, self._objects)
        named = self._config.settings.run.dir
        self._dir = Path(named).expanduser() if named else None
        self._is_dir_ours = False

    def fit(self, overrides: Overrides = ()) -> "Run":
        """Start, resume, or say that the run is finished. An interrupt saves and returns."""
        try:
            self._fit(overrides)
        except Stopped as stopped:
            if stopped.signal_number != signal.SIGINT:
                raise
        return self

    def validate(self, overrides: Overrides = ()) -> dict[str, float]:
        """Evaluate the best checkpoint on the validation data. Return the metrics, which eval/validate.json gets."""
        return self._execute("validate", overrides)

    def test(self, overrides: Overrides = ()) -> dict[str, float]:
        """Evaluate the best checkpoint on the test data. Return the metrics, which eval/test.json gets."""
        return self._execute("test", overrides)

    def predict(self, overrides: Overrides = ()) -> Any:
        """Write predictions.jsonl and return its path or, with `return_predictions`, this rank's predictions."""
        return self._execute("predict", overrides)

    def export(self, out: str | Path, overrides: Overrides = ()) -> Path:
        """Write the weights that `validate` would use to one safetensors file."""
        with isolated():
            check_target(out := Path(out).expanduser())
            config = self._configure(overrides)
            start = starts.for_evaluation(config, "export")
            print_block({"using": start.source})
            checkpoint = checkpoint_io.peek(start.ckpt_path, config.settings.trusted) if start.ckpt_path else {}
            is_complete = "state_dict" in checkpoint and not checkpoint_io.left_out(checkpoint)
            state = checkpoint["state_dict"] if is_complete else _load_model(config, start).model.state_dict()
            write_safetensors(state, out)
        return out

    def _fit(self, overrides: Overrides) -> None:
        has_trained = self._execute("fit", overrides)
        assert self._dir
        for section in self._latest.sections:
            if follow_up := section.follow_up(RunDir(self._dir), has_trained):
                self._execute(follow_up[0], [*_pairs(overrides), *follow_up[1].items()])

    def _configure(self, overrides: Overrides) -> Config:
        pinned = [("run.dir", escape(str(self._dir)))] if self._is_dir_ours else []
        more = [*pinned, *_pairs(overrides)]
        self._latest = Config(self._sources, [*self._overrides, *more], self._objects) if more else self._config
        return self._latest

    def _execute(self, command: str, overrides: Overrides) -> Any:
        with isolated(), ExitStack() as claims:
            config = self._configure(overrides)
            ranks = RankGroup(config.validate(command, find_layout(config.values["trainer"])))
            choose = starts.for_fit if command == "fit" else partial(starts.for_evaluation, command=command)
            start = ranks.decide(partial(choose, config, claims=claims))
            if command == "fit" or self._dir is None:
                self._dir = start.run_dir.path
                self._is_dir_ours = command == "fit" or start.ckpt_path is None
            if start.is_finished:
                self._say_finished(config, start, ranks)
                return False
            for given in self._objects.values():
                forget_trainer(given)
            context = Context(command, config, start, ranks, self._command_line)
            if ranks.layout.launcher is None and ranks.layout.per_node > 1:
                claims.enter_context(local_ranks(ranks, partial(execute_as, context), mentions=repr(config.values)))
            try:
                result = execute(context)
                return True if command == "fit" else result
            except RuntimeError as error:
                if ranks.layout.launcher and LOST_PEER.search(str(error)):
                    raise TrainingError(f"Rank {ranks.rank} stops, because another rank has died.") from None
                raise
            finally:
                self._context = context if context.trainer else None

    def _say_finished(self, config: Config, start: Start, ranks: RankGroup) -> None:
        if ranks.rank == 0 and not config.settings.run.quiet:
            print(f"{start.run_dir.path} is finished. A larger trainer.max_steps or trainer.max_epochs continues it.")
            print_block(describe_best(start.run_dir.read_summary()))
        if self._objects and self._context is None and start.ckpt_path:
            self._context = _load_model(config, start)  # a cell that is run again has made a new, untrained model

    @property
    def _built(self) -> Context:
        if self._context is None:
            with isolated():
                config = self._configure(())
                self._context = _load_model(config, starts.for_evaluation(config, "export"))
        return self._context

    def _given_or_built(self, key: str) -> Any:
        return self._objects[key] if key in self._objects else getattr(self._built, key)

    @property
    def model(self) -> LightningModule:
        """The model of the latest command. Before any, it is built with the weights that `validate` would use."""
        return self._given_or_built("model")

    @property
    def data(self) -> LightningDataModule | None:
        return self._given_or_built("data")

    @property
    def trainer(self) -> Trainer:
        assert self._built.trainer
        return self._built.trainer

    @property
    def dir(self) -> Path | None:
        """The run directory. Without `run.dir`, there is none before the first command."""
        return self._dir

    @property
    def metrics(self) -> "DataFrame":
        """metrics.jsonl, a row for each of its lines."""
        require_extra("pandas", "notebook", "run.metrics")
        import pandas

        return pandas.DataFrame(self._rows())

    def plot(self, *metrics: str) -> "Figure":
        """Plot the named metrics, or all of them."""
        return curves.plot(self._rows(), metrics or None)

    def _rows(self) -> list[dict[str, Any]]:
        return RunDir(self._dir).read_metrics() if self._dir else []

    def _describe(self) -> dict[str, str]:
        summary = RunDir(self._dir).read_summary() if self._dir else {}
        lines = {"run": str(self._dir or self._config.name), "status": summary.get("status", "not started")}
        lines["model"] = (self._config.values["model"] or {}).get("class_path", "none")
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
        self, config: Source | Sequence[Source], overrides: Overrides, command_line: str | None = None
    ) -> None:
        super().__init__(config, overrides)
        self.config, self._command_line = self._config, command_line

    def fit(self, overrides: Overrides = ()) -> Run:
        self._fit(overrides)
        return self


def _pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    return list(overrides.items() if isinstance(overrides, Mapping) else overrides)


def _load_model(config: Config, start: Start) -> Context:
    context = Context("export", config, start, RankGroup(config.validate("export", Layout(devices=1))), None)
    load_model(context)
    return context
