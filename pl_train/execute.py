"""Runs one command on one rank, and calls the features in order while the CLI builds and runs the user's objects."""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy

from pl_train import failures, features
from pl_train.compat.attributes import unwrapped
from pl_train.compat.strategies import backend_of, own_timeout, set_rank
from pl_train.compat.trainer import Trainer
from pl_train.errors import ConfigError, Stopped, TrainingError
from pl_train.feature import Context, Feature
from pl_train.runtime import checkpoint_io, rng
from pl_train.runtime.console import Console, print_block
from pl_train.runtime.files import write_text
from pl_train.runtime.given_loaders import GivenLoaders
from pl_train.runtime.isolation import isolated
from pl_train.runtime.launcher import LOST_PEER, cause_of, local_ranks
from pl_train.runtime.layout import threads_per_rank
from pl_train.runtime.remote.places import locate
from pl_train.runtime.run_dir import RunDir, is_relative_name
from pl_train.runtime.signals import StopRequest, requeue_slurm_job, slurm_warning
from pl_train.runtime.watchdog import Watchdog
from pl_train.runtime.workers import protect_resource_tracker
from pl_train.runtime.yaml_files import as_list
from pl_train.trainer import CPU_ONLY, check_layout, make_trainer

FEATURES = features.callbacks()
BEFORE_THE_USERS = tuple(FEATURES[: features.ORDER.index(features.USER_CALLBACKS)])


def execute_on_ranks(context: Context, claims: ExitStack) -> Any:
    """Run the command here and, without a launcher, in this node's other ranks, which last until `claims` closes."""
    config, ranks = context.config, context.ranks
    if ranks.layout.launcher is None and ranks.layout.per_node > 1:
        mentions = None if config.settings.cli else repr(config.values)
        claims.enter_context(local_ranks(ranks, partial(execute_as, context), mentions))
    try:
        return execute(context)
    except RuntimeError as error:
        if ranks.layout.launcher and LOST_PEER.search(str(error)):
            raise TrainingError(f"Rank {ranks.rank} stops, because another rank has died.") from None
        raise


def execute(context: Context) -> Any:
    """Run the command, and return its result."""
    ranks, run_dir = context.ranks, context.start.run_dir
    log = run_dir.log if context.command == "fit" else run_dir.eval / f"{context.command}.log"
    warning_signal, requeues = slurm_warning(context.config.values["trainer"]["plugins"])
    _attach_to_process(context)
    with (
        context.stop.handling([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, warning_signal]),
        context.console.capturing(log if ranks.rank == 0 else None),
        failures.explained(context),
        context.cleanup,
    ):
        ranks.set_environment()
        set_rank(ranks.rank)
        torch.set_num_threads(threads_per_rank(ranks.layout))
        protect_resource_tracker()
        _introduce(context)
        try:
            return _Execution(context).run()
        except BaseException as raised:
            error = cause_of(raised, ranks, context.stop.number)
            if isinstance(error, Stopped):
                print("Stopped.")
            for feature in context.features:
                feature.on_failure(error)
            if context.command == "fit" and ranks.rank == 0 and not isinstance(error, ConfigError | Stopped):
                _record_failure_to_build(context)
            wants_requeue = isinstance(error, Stopped) and error.signal_number == warning_signal and requeues
            if wants_requeue or (isinstance(error, Stopped) and run_dir.url):
                ranks.first_before_exit(partial(_before_exit, context, wants_requeue))
            if (error := ranks.failure or error) is not raised:
                raise error from None
            raise


def _record_failure_to_build(context: Context) -> None:
    """So that a report counts it. Once the objects are built, a feature keeps these files."""
    config, run_dir = context.config, context.start.run_dir
    if not (context.features or context.replay or run_dir.config.exists()):
        with suppress(OSError, TrainingError):
            write_text(run_dir.config, config.to_yaml(config.for_run(context.start)))
            run_dir.update_summary(status="failed")


def _before_exit(context: Context, requeues: bool) -> None:
    if context.start.uploader:
        with suppress(TrainingError):  # the last upload reports it
            context.start.uploader.flush()
    if requeues:
        requeue_slurm_job()


def execute_as(context: Context, local_rank: int) -> None:
    """Run the command in a process that this node's first rank has started."""
    with isolated():
        context.ranks.become(local_rank)
        context.ranks.set_environment()  # for the project's script, which runs again in this process
        set_rank(context.ranks.rank)
        context.config.activate()
        execute(context)


def load_model(context: Context) -> None:
    """Build the model and load its weights, in this process alone, and run nothing."""
    _attach_to_process(context)
    with context.cleanup:
        trainer = _Execution(context).build()
        with failures.explained(context):
            trainer.load_model(context.model, context.data, context.start.ckpt_path)


def _attach_to_process(context: Context) -> None:
    """Add what cannot be sent to another process."""
    context.console = Console(context.config.secrets, context.ranks.rank > 0 or _is_quiet(context))
    context.stop = StopRequest(give_up=(lambda: os._exit(130)) if context.command_line else None)
    context.ranks.report_failure = partial(failures.report_from_thread, context)


def _is_quiet(context: Context) -> bool:
    """An evaluation's output is its result. So a `run.quiet` that may have been meant for training does not count."""
    config = context.config
    is_meant = ("run", "quiet") in config.flags or not (context.command_line or config.names_run)
    return config.settings.run.quiet and (context.command == "fit" or is_meant)


def _introduce(context: Context) -> None:
    config, start = context.config, context.start
    print_block({"run": start.run_dir.name} | ({"using": start.source} if start.source else {}))
    if context.command == "fit" and context.command_line and not config.settings.run.dir:
        print_block({"to resume": context.command_for("fit")})
    for message in (*config.notes, *start.messages):
        print(message)
    if context.command == "fit":
        context.console.log(f"--- config ---\n{config.to_yaml(config.for_run(start))}---\n")


class _Execution:
    """Our side of the CLI: it calls the first three methods, and the Trainer that it makes calls `_drive`."""

    def __init__(self, context: Context) -> None:
        self.context, start = context, context.start
        self._is_resume = context.command == "fit" and bool(start.ckpt_path) and not start.is_named
        # A resume tells the CLI what the first start did, so that its hooks do the same again.
        named, parent = context.config.settings.ckpt_path, start.run_dir.parent_checkpoint
        if named and is_relative_name(named):
            named = parent if parent.exists() else None
        path = named if self._is_resume else start.ckpt_path
        self._told = str(path) if path else None
        self._has_begun = self._keeps_predictions = False
        self._ready: list[Any] = []  # the models that the features have been told of
        self._result: Any = None

    def build(self) -> Trainer:
        self.context.config.launch(None, self.context.start.setup_seed, self._told, self)
        return self._trainer

    def run(self) -> Any:
        context = self.context
        context.config.launch(context.command, context.start.setup_seed, self._told, self)
        if not self._trainer.has_run_command:
            raise ConfigError(f"cli: {context.config.settings.cli} ended without calling trainer.{context.command}.")
        # The run is not finished while a rank may be stuck in its last hooks. A signal in them is for all ranks.
        (context.stop.number,) = context.ranks.all_reduce_max(context.stop.number)
        for feature in context.features:
            self._result = feature.finish(self._trainer, self._result)
        return self._result

    def before_build(self, ckpt_path: Any) -> None:
        context, start = self.context, self.context.start
        if self._is_another(ckpt_path):
            self._told, start.ckpt_path = ckpt_path and str(ckpt_path), ckpt_path and locate(ckpt_path, "ckpt_path")
            start.checkpoints_run = RunDir.holding(start.ckpt_path) if start.ckpt_path else None
            start.is_temporary, start.ckpt_step = False, None
            print_block({"using": f"{ckpt_path or 'no checkpoint'}, as {context.config.settings.cli} has chosen"})
        if start.ckpt_path:
            checkpoint = checkpoint_io.peek(start.ckpt_path, context.config.settings.trusted)
            context.saved, context.first_step = checkpoint_io.entries(checkpoint), checkpoint.get("global_step", 0)
            context.start_step = checkpoint_io.step_of(checkpoint)
        with rng.preserved():  # the CLI has set the seed
            self._candidates = [kind(context) for kind in FEATURES if context.command in kind.commands]

    def _is_another(self, ckpt_path: Any) -> bool:
        """Whether the CLI's code wants another checkpoint than ours, and may have it."""
        is_the_same = ckpt_path in ("best", "last") or (ckpt_path and str(ckpt_path)) == self._told
        return not (is_the_same or self._is_resume or (ckpt_path is None and self.context.command != "fit"))

    def make_trainer(self, built: dict[str, Any], arguments: dict[str, Any], construct: Callable[..., Trainer]) -> None:
        context = self.context
        context.built = built | {"trainer": arguments}
        if context.command == "export":
            arguments |= CPU_ONLY
        if context.adjust:
            context.adjust(arguments)
        if context.command != "export" and context.config.settings.cli:
            check_layout(context, arguments)
        context.features = [feature for feature in self._candidates if feature.is_enabled()]
        for feature in context.features:
            feature.before_trainer(arguments)
        callbacks = _around(as_list(arguments["callbacks"]), context.features)
        trainer = context.trainer = self._trainer = make_trainer(
            context, arguments | {"callbacks": callbacks}, construct
        )
        trainer.driver = self._drive
        context.cleanup.callback(setattr, trainer, "driver", None)
        for feature in context.features:
            feature.after_trainer(trainer)

    def begin(self, keeps_predictions: bool) -> None:
        self._has_begun, self._keeps_predictions = True, keeps_predictions

    def _drive(self, name: str, method: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Run the command, or another one that the CLI's code calls before or after it."""
        context, trainer = self.context, self._trainer
        is_command = name == context.command and self._has_begun and not (trainer.is_tuning or trainer.has_run_command)
        if name == context.command == "fit" and not (is_command or trainer.is_tuning):
            raise ConfigError(f"cli: {context.config.settings.cli} calls trainer.fit twice, but a run holds one fit.")
        if context.edited is not None:
            options["model"] = context.edited
        if isinstance(given := options.get("datamodule"), GivenLoaders):
            options |= given.as_arguments(name)
            context.built["data"] = None
        if not trainer.has_run_command:
            self._prepare(trainer, options, is_command)
        if not is_command:
            return method(**options)
        self._result = method(**self._with_ours(options))
        trainer.has_run_command, context.stop.defers = True, False
        return self._result

    def _prepare(self, trainer: Trainer, options: dict[str, Any], is_command: bool) -> None:
        context = self.context
        if not self._ready and isinstance(strategy := trainer.strategy, ParallelStrategy):
            group = context.ranks.process_group(backend_of(strategy), strategy.root_device, own_timeout(strategy))
            context.cleanup.enter_context(group)
            if context.ranks.size > 1:
                context.ranks.position = partial(failures.position_of, trainer)
                context.cleanup.enter_context(Watchdog(context.ranks).watching())
        context.built["model"] = unwrapped(options.get("model", context.model))
        if options.get("datamodule") is not None:
            context.built["data"] = options["datamodule"]
        if context.model not in self._ready:
            self._ready.append(context.model)
            for feature in context.features:
                feature.before_run(trainer)
        # What runs ahead of the command, such as a Tuner, gets the right model, and is no part of the run.
        taking_part = [each for each in context.features if is_command or "export" in each.commands]
        trainer.set_callbacks(
            _around([each for each in trainer.callbacks if not isinstance(each, Feature)], taking_part)
        )

    def _with_ours(self, options: dict[str, Any]) -> dict[str, Any]:
        context, settings = self.context, self.context.config.settings
        if self._is_another(chosen := options.get("ckpt_path")):
            advice = f"Add `--ckpt_path {chosen}`." if chosen else "To load only its weights, give it as weights.path."
            raise ConfigError(
                f"cli: {settings.cli} passes ckpt_path={chosen} to trainer.{context.command}, after the run has "
                f"started from {self._told or 'no checkpoint'}. {advice}"
            )
        options = options | {"ckpt_path": context.start.ckpt_path}
        if context.command == "predict" and options.get("return_predictions") is None:
            wanted = settings.return_predictions
            options["return_predictions"] = self._keeps_predictions if wanted is None else wanted
        return options | {"verbose": False} if context.command in ("validate", "test") else options


def _around(callbacks: list[Any], ours: list[Feature]) -> list[Any]:
    first = sum(isinstance(feature, BEFORE_THE_USERS) for feature in ours)
    return [*ours[:first], *callbacks, *ours[first:]]
