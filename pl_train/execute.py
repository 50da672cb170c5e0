"""Runs one command on one rank: builds the user's objects and the Trainer, and calls the features in order."""

import os
import signal
from typing import Any

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.strategies import ParallelStrategy

from pl_train import failures, features
from pl_train.compat.trainer import Trainer, backend_of, own_timeout, set_rank
from pl_train.errors import Stopped
from pl_train.feature import Context
from pl_train.runtime import checkpoint_io
from pl_train.runtime.console import Console, print_block
from pl_train.runtime.isolation import isolated
from pl_train.runtime.layout import threads_per_rank
from pl_train.runtime.signals import StopRequest, handling, requeue_slurm_job, slurm_warning
from pl_train.runtime.yaml_files import as_list
from pl_train.trainer import CPU_ONLY, make_trainer

FEATURES = features.callbacks()
BEFORE_THE_USERS = tuple(FEATURES[: features.ORDER.index(features.USER_CALLBACKS)])


def execute(context: Context) -> Any:
    """Run the command, and return its result."""
    ranks, run_dir = context.ranks, context.start.run_dir
    log = run_dir.log if context.command == "fit" else run_dir.eval / f"{context.command}.log"
    warning_signal, requeues = slurm_warning(context.config.values["trainer"]["plugins"])
    _attach_to_process(context)
    with (
        handling([signal.SIGINT, signal.SIGTERM, warning_signal], context.stop),
        context.console.capturing(log if ranks.rank == 0 else None),
        failures.explained(context),
        context.cleanup,
    ):
        ranks.set_environment()
        set_rank(ranks.rank)
        torch.set_num_threads(threads_per_rank(ranks.layout))
        _introduce(context)
        try:
            return _run(context, _build(context, {}))
        except BaseException as error:
            if isinstance(error, Stopped):
                print("Stopped.")
            for feature in context.features:
                feature.on_failure(error)
            if isinstance(error, Stopped) and error.signal_number == warning_signal and requeues and ranks.rank == 0:
                requeue_slurm_job()
            raise


def execute_as(context: Context, local_rank: int) -> None:
    """Run the command in a process that this node's first rank has started."""
    with isolated():
        context.ranks.become(local_rank)
        execute(context)


def load_model(context: Context) -> None:
    """Build the model and load its weights, in this process alone, and run nothing."""
    _attach_to_process(context)
    with context.cleanup:
        trainer = _build(context, CPU_ONLY)
        with failures.explained(context):
            trainer.load_model(context.model, context.data, context.start.ckpt_path)


def _attach_to_process(context: Context) -> None:
    """Add what cannot be sent to another process."""
    context.console = Console(context.config.secrets, context.ranks.rank > 0 or context.config.settings.run.quiet)
    context.stop = StopRequest(give_up=(lambda: os._exit(130)) if context.command_line else None)


def _introduce(context: Context) -> None:
    config, start = context.config, context.start
    print_block({"run": str(start.run_dir.path)} | ({"using": start.source} if start.source else {}))
    if context.command == "fit" and context.command_line and not config.settings.run.dir:
        print_block({"to resume": context.command_for("fit")})
    for message in start.messages:
        print(message)
    if context.command == "fit":
        context.console.log(f"--- config ---\n{config.to_yaml(config.for_run(start))}---\n")


def _build(context: Context, forced_arguments: dict[str, Any]) -> Trainer:
    config, start = context.config, context.start
    if start.ckpt_path:
        checkpoint = checkpoint_io.peek(start.ckpt_path, config.settings.trusted)
        context.saved, context.first_step = checkpoint_io.entries(checkpoint), checkpoint.get("global_step", 0)
    candidates = [kind(context) for kind in FEATURES if context.command in kind.commands]

    if start.seed is not None:
        seed_everything(start.seed, workers=True, verbose=False)
    context.built = config.build()
    arguments = context.built["trainer"]
    arguments |= forced_arguments

    context.features = [feature for feature in candidates if feature.is_enabled()]
    for feature in context.features:
        feature.before_trainer(arguments)
    first = sum(isinstance(feature, BEFORE_THE_USERS) for feature in context.features)
    callbacks = [*context.features[:first], *as_list(arguments["callbacks"]), *context.features[first:]]
    trainer = context.trainer = make_trainer(context, arguments | {"callbacks": callbacks})
    for feature in context.features:
        feature.after_trainer(trainer)
    return trainer


def _run(context: Context, trainer: Trainer) -> Any:
    if isinstance(strategy := trainer.strategy, ParallelStrategy):
        group = context.ranks.process_group(backend_of(strategy), strategy.root_device, own_timeout(strategy))
        context.cleanup.enter_context(group)
    options: dict[str, Any] = {"datamodule": context.data, "ckpt_path": context.start.ckpt_path}
    if context.command == "predict":
        options["return_predictions"] = bool(context.config.settings.return_predictions)
    elif context.command != "fit":
        options["verbose"] = False
    result = getattr(trainer, context.command)(context.model, **options)
    for feature in context.features:
        result = feature.finish(trainer, result)
    return result
