"""`Run`: the one path that the command line and a notebook both take."""

import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from pl_train import plan
from pl_train.checkpoint import storage
from pl_train.checkpoint.export import check_target, write_safetensors
from pl_train.checkpoint.start import Start, peek
from pl_train.config.checked import Config
from pl_train.config.layers import Source, escape
from pl_train.distributed.launch import LOST_PEER, Ranks
from pl_train.distributed.ranks import Layout, find_layout
from pl_train.distributed.team import Team
from pl_train.errors import Stopped, TrainingError, require_extra
from pl_train.internals.trainer import forget_trainer
from pl_train.isolation import isolated
from pl_train.job import Job
from pl_train.rundir import RunDir
from pl_train.tracking import curves, notebook
from pl_train.tracking.progress import duration, print_block
from pl_train.tracking.record import best_of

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
        self._job: Job | None = None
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
        """The metrics of the best checkpoint on the validation data, also written to eval/validate.json."""
        return self._execute("validate", overrides)

    def test(self, overrides: Overrides = ()) -> dict[str, float]:
        """The metrics of the best checkpoint on the test data, also written to eval/test.json."""
        return self._execute("test", overrides)

    def predict(self, overrides: Overrides = ()) -> Any:
        """The path of predictions.jsonl; or, with `return_predictions`, this rank's predictions."""
        return self._execute("predict", overrides)

    def export(self, out: str | Path, overrides: Overrides = ()) -> Path:
        """Write the weights that `validate` would use to one safetensors file."""
        with isolated():
            check_target(out := Path(out).expanduser())
            config = self._configure(overrides)
            start = plan.plan_evaluation(config, None)
            print(*start.messages)
            checkpoint = peek(start.ckpt_path, config.settings.trusted) if start.ckpt_path else {}
            if "state_dict" in checkpoint and not storage.ours(checkpoint).get("left_out"):
                write_safetensors(checkpoint["state_dict"], out)
            else:
                write_safetensors(_loaded(config, start).model.state_dict(), out)
        return out

    def _fit(self, overrides: Overrides) -> None:
        has_trained = self._execute("fit", overrides)
        is_tested = self._dir is not None and (RunDir(self._dir).eval / "test.json").exists()
        if self._latest.settings.evaluation.test_after_fit and (has_trained or not is_tested):
            self._execute("test", [*_pairs(overrides), ("ckpt_path", None), ("wandb", False)])

    def _configure(self, overrides: Overrides) -> Config:
        pinned = [("run.dir", escape(str(self._dir)))] if self._is_dir_ours else []
        more = [*pinned, *_pairs(overrides)]
        self._latest = Config(self._sources, [*self._overrides, *more], self._objects) if more else self._config
        return self._latest

    def _execute(self, command: str, overrides: Overrides) -> Any:
        with isolated(), ExitStack() as claims:
            config = self._configure(overrides)
            layout = find_layout(config.values["trainer"])
            plan.refuse_impossible(config, command, layout)
            team = Team(layout, timedelta(minutes=config.settings.distributed.timeout_minutes))
            start = team.decide(partial(plan.plan_fit if command == "fit" else plan.plan_evaluation, config, claims))
            if command == "fit" or self._dir is None:
                self._dir = start.run_dir.path
                self._is_dir_ours = command == "fit" or start.ckpt_path is None
            if start.is_finished:
                self._say_finished(config, start, team)
                return False
            for given in self._objects.values():
                forget_trainer(given)
            job = Job(command, config, start, team, self._command_line)
            if layout.launcher is None and layout.per_node > 1:
                ranks = Ranks(team.layout, job.run_as, mentions=repr(config.values))
                claims.enter_context(ranks.running())
                team.check_alive = ranks.check_alive
            try:
                return job.run()
            except RuntimeError as error:
                if layout.launcher and LOST_PEER.search(str(error)):
                    raise TrainingError(f"Rank {team.rank} stops, because another rank has died.") from None
                raise
            finally:
                self._job = job if hasattr(job, "trainer") else None

    def _say_finished(self, config: Config, start: Start, team: Team) -> None:
        summary = start.run_dir.read_summary()
        if team.rank == 0 and not config.settings.run.quiet:
            print(f"{start.run_dir.path} is finished. A larger trainer.max_steps or trainer.max_epochs continues it.")
            print_block(best_of(summary))
        if self._objects and self._job is None and start.ckpt_path:
            self._job = _loaded(config, start)  # a cell that is run again has made a new, untrained model

    @property
    def _built(self) -> Job:
        if self._job is None:
            with isolated():
                config = self._configure(())
                self._job = _loaded(config, plan.plan_evaluation(config, None))
        return self._job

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
        """The curves of the named metrics, or of all."""
        return curves.plot(self._rows(), metrics or None)

    def _rows(self) -> list[dict[str, Any]]:
        return curves.read_metrics(self._dir) if self._dir else []

    def _facts(self) -> dict[str, str]:
        summary = RunDir(self._dir).read_summary() if self._dir else {}
        facts = {"run": str(self._dir or self._config.name), "status": summary.get("status", "not started")}
        facts["model"] = (self._config.values["model"] or {}).get("class_path", "none")
        with suppress(KeyError):
            facts["trained"] = f"{summary['step']:,} steps in {duration(summary['timings']['seconds'])}"
        return facts | best_of(summary)

    def __repr__(self) -> str:
        return f"Run({', '.join(f'{name}: {text}' for name, text in self._facts().items())})"

    def _repr_html_(self) -> str:
        return notebook.table(self._facts())


def _pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    return list(overrides.items() if isinstance(overrides, Mapping) else overrides)


def _loaded(config: Config, start: Start) -> Job:
    layout = Layout(devices=1)
    plan.refuse_impossible(config, "export", layout)
    job = Job("export", config, start, Team(layout, timedelta()), None)
    job.load_model(start.ckpt_path)
    return job
