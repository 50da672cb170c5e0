"""Executes the commands of a `Run`: config, then start point, then ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from pl_train.compat.attributes import forget_trainer
from pl_train.compat.patching import replaced
from pl_train.config.checked import Config
from pl_train.config.layers import OURS, Source
from pl_train.config.references import escape
from pl_train.errors import ConfigError, Stopped
from pl_train.execute import execute_on_ranks, load_model
from pl_train.export.pretrained import AsBuilt
from pl_train.failures import explained_lack_of_space
from pl_train.feature import Context, Start
from pl_train.replay import Replayer
from pl_train.runtime import edits
from pl_train.runtime.console import print_block
from pl_train.runtime.given_loaders import with_evaluated, with_loaders
from pl_train.runtime.isolation import isolated
from pl_train.runtime.layout import Layout, find_layout
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.remote import places, urls
from pl_train.runtime.run_dir import RunDir, describe_best, step_in
from pl_train.runtime.signals import slurm_warning
from pl_train.start.evaluation import for_evaluation
from pl_train.start.fit import for_fit
from pl_train.start.named import Origin, all_checkpoints, run_of_step
from pl_train.start.nodes import fetch_from_first_node, share_with_other_nodes
from pl_train.timeline import Timeline

Overrides = Mapping[str, Any] | Sequence[tuple[str, Any]]
Adjust = Callable[[dict[str, Any]], None]
EDITS_REPLACED = (
    "The checkpoint replaces your changes to the model. To train on from them, start a new run with model=."
)


class Runner:
    """Holds what lasts from one command to the next: the config's sources, the run directory and the latest model.

    Args:
        objects: The `model` and `data` that take the place of the config's.
        command: The one that the config is checked for at once.
        adjust: Changes what the LightningCLI has built, before the command runs.
        hands_out_model: Whether the user can reach the model, and so change it between commands.
    """

    def __init__(
        self,
        config: Source | Sequence[Source] | None,
        overrides: Overrides,
        objects: dict[str, Any],
        command: str = "fit",
        command_line: str | None = None,
        adjust: Adjust | None = None,
        hands_out_model: bool = True,
    ) -> None:
        self.sources: list[Any] = list(config) if isinstance(config, list | tuple) else [config] if config else []
        self.overrides, self.objects = pairs(overrides), objects
        self._command_line, self._adjust, self._hands_out_model = command_line, adjust, hands_out_model
        self._context: Context | None = None
        self._late_signal = 0  # one that the latest command was too near its end to stop for
        with isolated():
            self.config = Config(self.sources, self.overrides, objects, command)
        self.as_given = AsBuilt(self.config.values["trainer"]["precision"])
        named = self.config.settings.run.dir
        self.path = urls.run_path(named, "run.dir") if named else None  # for a URL, of its local copy
        self._first_path, self._is_dir_ours = self.path, False

    @property
    def dir(self) -> Path | str | None:
        return self.path and (urls.url_of(self.path) or self.path)

    def own_run(self) -> RunDir | None:
        return RunDir(places.locate_run(self.dir, "run.dir")) if self.dir and self._is_dir_ours else None

    def take_loaders(self, **loaders: Any) -> None:
        """Add them to those that were given before."""
        if (objects := with_loaders(self.objects, **loaders)) is not self.objects:
            self.objects = objects
            with isolated():
                self.config = Config(self.sources, self.overrides, objects)

    def configure(self, overrides: Overrides, command: str) -> Config:
        pinned = ours({"run.dir": escape(str(self.dir))}) if self._is_dir_ours else []
        if (
            (more := [*pinned, *pairs(overrides)])
            or not self.config.serves(command)
            or (self.config.objects is not self.objects and self.objects)
        ):
            self._latest = Config(self.sources, [*self.overrides, *more], self.objects, command)
        else:
            self._latest = self.config
            self._latest.activate()
        self._latest.keys_of_call = {key.removeprefix(f"{OURS}.").partition(".")[0] for key, _ in pairs(overrides)}
        return self._latest

    def fit(self, overrides: Overrides) -> None:
        """Train, and then run the commands that keys ask for, such as a test."""
        self._late_signal = 0
        has_trained = self._execute("fit", overrides)
        assert self.path
        for section in self._latest.sections:
            if follow_up := section.follow_up(RunDir(self.path), has_trained):
                self._stop_if_asked()
                command, changes = follow_up
                changes = changes | {"run.quiet": self._latest.settings.run.quiet}
                self._execute(command, [*pairs(overrides), *ours(changes)])
        if self._hands_out_model:  # to a script, which may have further runs to start
            self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        """A signal during the last step or validation lets the run finish, but nothing begin."""
        warning, _ = slurm_warning(self._latest.values["trainer"]["plugins"])  # which leaves some time, and no requeue
        if self._late_signal not in (0, warning):
            raise Stopped(self._late_signal)

    def evaluate(self, command: str, overrides: Overrides, dataloaders: Any) -> Any:
        if dataloaders is None:
            return self._execute(command, overrides)
        with replaced(self, "objects", with_evaluated(self.objects, command, dataloaders)):
            return self._execute(command, overrides)

    def _evaluate_each(self, command: str, overrides: Overrides, paths: list[Path]) -> dict[str, Any]:
        results = {}
        for path in paths:
            named = [*pairs(overrides), *ours({"ckpt_path": escape(urls.shown(path))})]
            name = urls.shown(path) if path.name in results else path.name
            results[name] = self._execute(command, named, is_one_of_all=True)
        return results

    def _execute(self, command: str, overrides: Overrides, is_one_of_all: bool = False) -> Any:
        with isolated(), explained_lack_of_space(), ExitStack() as claims:
            config = self.configure(overrides, command)
            claims.enter_context(config.secrets.hidden_in_errors())
            if paths := all_checkpoints(config, command, self.own_run()):
                return self._evaluate_each(command, overrides, paths)
            edited = self.edited_model()
            layout = config.validate(command, find_layout(config.values["trainer"]))
            origin, ranks = self.open_step(config, command, claims), RankGroup(layout)
            evaluation = partial(for_evaluation, command=command, is_edited=edited is not None)
            choose = for_fit if command == "fit" else evaluation
            share = share_with_other_nodes if ranks.layout.nodes > 1 else lambda start: start
            start = ranks.decide(lambda: share(choose(config, claims=claims, origin=origin)))
            start.is_one_of_all = is_one_of_all
            if ranks.layout.node_rank:
                fetch_from_first_node(start, command)
            if command == "fit" or self.path is None:
                self.path = start.run_dir.path
                self._is_dir_ours = command == "fit" or start.ckpt_path is None
            if start.is_finished:
                self._say_finished(config, start, ranks)
                return False
            if edited is not None and command == "fit" and start.ckpt_path:
                start.messages.append(EDITS_REPLACED)
            was_edited, edited = edited is not None, edited if start.keeps_weights else None
            for given in (*self.objects.values(), *([] if edited is None else [edited])):
                forget_trainer(given)
            if command == "fit" and "model" in self.objects:
                self.as_given.note(self.objects["model"])
            context = Context(command, config, start, ranks, self._command_line, self._adjust, edited)
            try:
                result, was_edited = execute_on_ranks(context, claims), False
                self._late_signal = context.stop.number
                return True if command == "fit" else result
            finally:
                if not was_edited:  # a command that failed may have left the changes in place
                    self._context = context if context.trainer else None
                    self.remember(context)

    def _say_finished(self, config: Config, start: Start, ranks: RankGroup) -> None:
        if ranks.rank == 0 and not config.settings.run.quiet:
            print(f"{start.run_dir.name} is finished. A larger trainer.max_steps or trainer.max_epochs continues it.")
            summary = start.run_dir.read_summary()
            print_block(({"ended": summary["ended"]} if summary.get("ended") else {}) | describe_best(summary))
        if self.objects and self._context is None and start.ckpt_path and self.edited_model() is None:
            self._context = self.load_model(config, start)  # a cell that is run again has made a new, untrained model

    def replayer(self, config: Config, claims: ExitStack, is_quiet: bool = False) -> Replayer:
        return Replayer(config, claims, not self._hands_out_model, is_quiet)

    def open_step(self, config: Config, command: str, claims: ExitStack) -> Origin | None:
        """Find or replay the checkpoint that `ckpt_path: step:N` asks for."""
        if (step := step_in(config.settings.ckpt_path or "")) is None:
            return None

        def choose() -> tuple[Timeline, int] | None:
            first = RunDir(places.locate_run(urls.shown(self._first_path), "run.dir")) if self._first_path else None
            run_dir = run_of_step(config, command, self.own_run(), first)
            return (Timeline(run_dir, config.settings.trusted), step) if run_dir else None

        replayer = self.replayer(config, claims, is_quiet=command == "fit" and config.settings.run.quiet)
        origin, legs = replayer.plan(choose) or (None, [])
        replayer.run(legs)
        return origin

    def edited_model(self) -> LightningModule | None:
        """The model object that the user holds, if they have changed its weights since our last command on it."""
        model: Any = self.objects.get("model", self._context.built.get("model") if self._context else None)
        return model if model is not None and edits.is_edited(model) else None

    def remember(self, context: Context) -> None:
        """Note the model's weights, to see later whether the user has changed them."""
        if self._hands_out_model and context.built.get("model") is not None and not context.start.keeps_weights:
            edits.remember(context.model)

    def load_model(self, config: Config, start: Start, adjust: Adjust | None = None) -> Context:
        ranks = RankGroup(config.validate("export", Layout(devices=1)))
        context = Context("export", config, start, ranks, None, adjust)
        load_model(context)
        self.remember(context)
        return context

    def built(self) -> Context:
        """That of the latest command. Before any, the model is built with the weights that `validate` would use."""
        if self._context is None:
            with isolated(), ExitStack() as claims:
                config, is_edited = self.configure((), "fit"), self.edited_model() is not None
                origin = None if self._is_dir_ours else self.open_step(config, "export", claims)
                start = for_evaluation(config, "export", is_edited=is_edited, origin=origin)
                self._context = self.load_model(config, start)
        return self._context

    def given_or_built(self, key: str) -> Any:
        return self.objects[key] if key in self.objects else getattr(self.built(), key)


def pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, DataLoader | LightningModule):
        raise ConfigError("This argument is for overrides. Name the others, as in `fit(train_dataloaders=loader)`.")
    return list(overrides.items() if isinstance(overrides, Mapping) else overrides)


def ours(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Overrides of our own keys, whichever names a project's CLI has taken."""
    return [(f"{OURS}.{key}", value) for key, value in values.items()]
