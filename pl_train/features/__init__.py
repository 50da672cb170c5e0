"""The list of features. This module imports nothing heavy, so that `--help` can read it."""

import ast
import tokenize
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

USER_CALLBACKS = "the user's callbacks"

# The callbacks, as "module:Class", in the order in which they are called. Each class's `before` says what matters.
ORDER = (
    "checkpoint.same_file:SameCheckpoint",
    "ema:FinalAverage",
    "checkpoint.final_weights:FinalWeights",
    "cli:ProjectCli",
    "history.initial:InitialWeights",
    "checkpoint.monitor:Monitor",
    "checkpoint.scored_weights:ScoredWeights",
    "resume:EpochStart",
    "resume.attributes:Attributes",
    "distributed.shared_buffers:SharedBuffers",
    USER_CALLBACKS,
    "evaluation.exact:ExactEvaluation",
    "ema:Ema",
    "bitsandbytes:EmbeddingSwap",
    "weights:StartingWeights",
    "params:Params",
    "checkpoint.trainable_only:TrainableOnly",
    "bitsandbytes:EightBit",
    "bitsandbytes:UnwrittenBits",
    "weight_averaging:AveragedCopies",
    "run:Debug",
    "activation_checkpointing:ActivationCheckpointing",
    "distributed.micro_batch:MicroBatch",
    "zero:Zero",
    "speed:Speed",
    "speed.graphs:Graphs",
    "speed.compiler:Compiler",
    "ema:TrainedWeights",
    "optimizer:Optimizers",
    "params:LateChanges",
    "optimizer.stepping:SchedulerStepping",
    "resume.changed_config:ChangedConfig",
    "distributed.logged_values:StepValues",
    "distributed.logged_values:EpochValues",
    "guard:Guard",
    "distributed:GlobalBatch",
    "distributed:SeedPerRank",
    "distributed.token_mean:TokenMean",
    "distributed.gradient_order:GradientOrder",
    "distributed.unfreezing:Unfreezing",
    "distributed.same_samples:SameSamples",
    "distributed.sampler_order:SamplerOrder",
    "resume.stock_callbacks:Finders",
    "resume.stock_callbacks:Spikes",
    "resume.stock_callbacks:Averaging",
    "resume.pruning:Pruning",
    "resume.trainer_settings:TrainerSettings",
    "resume:Resume",
    "resume.branch:Branch",
    "resume.reproduction:Reproduction",
    "logging.throughput:Throughput",
    "speed.mfu:Mfu",
    "wandb:Wandb",
    "logging.loggers:Loggers",
    "logging.continued:ContinuedLogs",
    "history.attempts:Attempts",
    "logging.record:RunRecord",
    "logging.ending:Ending",
    "logging.live_curves:LiveCurves",
    "prediction.writer:Predictions",
    "evaluation:Evaluation",
    "logging.startup:StartupSummary",
    "logging.progress:ProgressDisplay",
    "checkpoint.late_state:LateState",
    "checkpoint:NoCheckpoints",
    "checkpoint._stand_in:StandIn",
    "evaluation.at_end:EndValidation",
    "checkpoint.checkpointer:Checkpointer",
    "distributed.equal_weights:EqualWeights",
    "history.inspection:StepInspection",
    "history.replay:Replay",
    "run:ObjectStorage",
)


@cache
def keys() -> dict[str, str]:
    """Each feature's top-level key and its line of help, from a module docstring of the form "`key`: Help."."""
    found = {}
    for name in sorted({entry.partition(":")[0].partition(".")[0] for entry in ORDER if entry != USER_CALLBACKS}):
        path = Path(__file__).with_name(name)
        with tokenize.open(path / "__init__.py" if path.is_dir() else path.with_suffix(".py")) as file:
            docstring = ast.literal_eval(next(tokenize.generate_tokens(file.readline)).string)
        if docstring.startswith(prefix := f"`{name}`: "):
            found[name] = docstring.removeprefix(prefix).partition("\n")[0]
    return found


def settings() -> dict[str, Any]:
    """The type of each key: its module's `Settings`."""
    return {key: import_module(f"{__name__}.{key}").Settings for key in keys()}


def callbacks() -> list[Any]:
    """The classes in `ORDER`, less the user's."""
    entries = (entry.split(":") for entry in ORDER if entry != USER_CALLBACKS)
    return [getattr(import_module(f"{__name__}.{module}"), name) for module, name in entries]
