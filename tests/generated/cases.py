"""Draws a case from a seed: a config for the classes in project/, a kind of comparison, and kill points.

To cover another key, add a line to KEYS. Each line has random numbers of its own, so the other choices of a seed stay.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

# Each kind of comparison, with its reference and its share of the cases. references.py has a function for each.
KINDS = {
    "resume": ("uninterrupted", 52),
    "stock": ("stock", 22),
    "evaluate": ("one rank", 6),
    "score": ("one rank", 5),
    "train": ("one rank", 7),
    "eager": ("eager", 8),
}

RNGS = ["python_rng", "numpy_rng", "legacy_rng", "torch_rng", "lazy_rng"]
SCHEDULES = ["counter", "counts", "flag", "phase", "annealed"]
AVERAGES = ["array", "tensor", "window", "replay"]
METRICS = ["mean_metric", "running_metric", "minmax_metric"]
TALLIES = [f"tally_{name}" for name in ("number", "array", "tensor", "list", "counter", "metric")]
UNSAVABLE, UNSAVABLE_CHANCE = ["iterator", "file"], 0.01


def nested(rng, kinds):
    """A spec for project/state.py."""
    if rng.random() < 0.35:
        return rng.choice(kinds)
    holder = rng.choice(["slots", "method", "submodule", "closure", "dict"])
    wrappers = rng.choices(["compose", "registry", "partial", "lambda", "deep"], k=rng.choice([0, 0, 1, 1, 2, 3]))
    return " ".join([rng.choice(kinds), holder, *wrappers])


def state(rng, tags, more=METRICS):
    if "train" in tags:  # what depends on a rank's samples cannot equal one rank's
        return nested(rng, RNGS + SCHEDULES)
    is_unsavable = rng.random() < UNSAVABLE_CHANCE
    return nested(rng, UNSAVABLE if is_unsavable else [*RNGS, "global_rng", *SCHEDULES, *AVERAGES, *more])


def data_state(rng, tags):
    """In a worker, plain state is a copy that the main process never sees, so real code seldom has any."""
    is_plain = not tags & {"workers", "val_workers"} or rng.random() < 0.1
    return state(rng, tags, more=[]) if is_plain else nested(rng, [*RNGS, "global_rng"])


def tally(rng, tags):
    return nested(rng, TALLIES)


class Key(NamedTuple):
    """A choice. Once made, it tags the case with its `name`, and with its value if that is text."""

    path: str  # in the config. With "+", the value is appended to a list
    values: Sequence | Callable[[Random, set], object]
    chance: float
    unless: str = ""  # any of these tags rules it out: the case's kind, or those of earlier lines
    only: str = ""  # if given, it needs one of these tags
    name: str = ""  # by default, the last word of the path


def habit(name, chance, unless="", only=""):
    return Key("model.init_args.habits+", [name], chance, unless, only, name)


def callback(name, arguments, chance, unless="", only=""):
    def draw(rng, tags):
        path = name if "." in name else f"lightning.pytorch.callbacks.{name}"
        return {"class_path": path, "init_args": arguments(rng, tags) if callable(arguments) else rng.choice(arguments)}

    return Key("trainer.callbacks+", draw, chance, unless, only, name.rpartition(".")[2])


def shifting(rng, tags):
    return {"state": state(rng, tags), "when": rng.choice(["batch", "batch", "epoch", "validation"])}


MODEL, DATA = "model.init_args.", "data.init_args."
RANKS, ROUNDED = "evaluate score train", "train eager"
STREAMS, FINDERS = "stream shuffled_stream", "LearningRateFinder BatchSizeFinder"
SWA, AVERAGING = "StochasticWeightAveraging", "StochasticWeightAveraging EMAWeightAveraging"
# fmt: off
KEYS = [
    Key("trainer.devices", [2], 1, only=RANKS),
    Key("trainer.devices", [2], 0.12, only="resume stock"),
    Key("zero.stage", [1, 2, 3], 0.15, only="devices", unless="stock evaluate score train", name="zero"),
    Key("zero.stage", [1, 2], 0.08, only="score train", name="zero"),
    Key("speed.compile", [True], 0.02, only="resume", unless="devices"),
    Key("speed.compile", [True], 1, only="eager"),
    Key("speed.compile", [False], 0.08, only="resume train", unless="compile zero", name="fused"),
    Key("bitsandbytes", [True], 0.08, only="resume score", unless="compile fused"),

    Key(MODEL + "optimizer", ["sgd"], 0.4, unless="fused bitsandbytes"),
    habit("manual", 0.15, unless="zero"),
    habit("batch_norm", 0.4, unless="train own_buffers"),
    Key(MODEL + "dropout", [0.2], 0.5, unless=ROUNDED),
    habit("tied", 0.2),
    habit("unused_head", 0.15, unless="zero"),
    habit("late_head", 0.1, unless="zero unused_head"),
    habit("buffer", 0.2, unless="own_buffers"),
    habit("unsaved_buffer", 0.05, unless="buffer"),
    habit("accuracy", 0.3, unless="eager"),
    habit("accuracy", 0.1, only="eager"),
    habit("collects", 0.15),
    habit("penalty", 0.07, unless="zero"),
    habit("thaw", 0.12, unless="zero stock"),
    habit("thaw", 0.12, only="stock", unless="devices"),  # stock DDP leaves such gradients out of its all-reduce
    habit("second_phase", 0.08, unless="manual devices"),
    habit("cached", 0.1, only="eager"),
    habit("nan", 0.06, only="resume", unless="manual"),
    habit("log_order", 0.3, only=RANKS),
    Key(MODEL + "step_state", state, 0.5, unless="eager evaluate"),
    Key(MODEL + "step_state", state, 0.25, only="eager"),
    Key(MODEL + "epoch_state", state, 0.2, unless="evaluate"),
    Key(MODEL + "block_state", state, 0.3, unless="evaluate"),
    Key(MODEL + "tally", tally, 0.9, only=RANKS),
    Key(MODEL + "tally", tally, 0.25, unless=RANKS),

    Key(DATA + "size", [20, 24], 0.6, unless="compile"),
    Key(DATA + "val_size", [1, 3, 5, 9, 9, 10, 17], 0.85),
    Key(DATA + "order", ["distributed", "distributed", "stream"], 1, only="train"),
    Key(DATA + "order", ["in_place", "in_place", *STREAMS.split()], 0.45, unless="order"),
    Key(DATA + "order", ["buckets"], 0.15, unless="order devices"),
    Key(DATA + "order", ["sequential", "generator", "weighted", "subset", "distributed"], 0.5, unless="order"),
    Key(DATA + "val_order", ["shuffle", "subset", "distributed"], 0.25),
    Key(DATA + "val_order", ["stream"], 0.2, only=RANKS, unless="val_order", name="val_stream"),
    Key(DATA + "containers", ["subset", "concat", "concat subset", "subset concat", "many"], 0.4),
    Key(DATA + "workers", [1, 2], 0.3, unless=f"{ROUNDED} evaluate"),
    Key(DATA + "val_workers", [1, 2], 0.07),
    Key(DATA + "persistent", [True], 0.5, only="workers val_workers"),
    Key(DATA + "dataset_state", data_state, 0.55, unless="train"),
    Key(DATA + "val_state", data_state, 0.12, unless=RANKS),
    Key(DATA + "sampler_state", lambda rng, tags: state(rng, tags, more=[]), 0.7, only="in_place"),
    Key(DATA + "collate_state", data_state, 0.3, unless="train"),
    Key(DATA + "collate_method", [True], 0.15, unless="train collate_state"),
    Key(DATA + "transfer_state", lambda rng, tags: state(rng, tags, more=[]), 0.2),

    callback("network.Shifting", shifting, 0.4, unless="eager evaluate"),
    callback("network.Shifting", shifting, 0.15, only="eager"),
    callback("network.Counting", lambda rng, tags: {"tally": tally(rng, tags)}, 0.7, only=RANKS),
    callback("network.Counting", lambda rng, tags: {"tally": tally(rng, tags)}, 0.15, unless=RANKS),
    callback("BackboneFinetuning", [{"unfreeze_backbone_at_epoch": n, "train_bn": n == 1} for n in (0, 1, 2)], 0.1,
             unless="manual thaw zero stock evaluate"),
    callback("BackboneFinetuning", [{"unfreeze_backbone_at_epoch": 1}], 0.1, "manual thaw devices", only="stock"),
    callback(SWA, [{"swa_lrs": 0.02, "swa_epoch_start": n, "annealing_epochs": 2, "device": "cpu"} for n in (1, 2)],
             0.08, unless=f"manual zero score evaluate BackboneFinetuning {STREAMS}"),
    callback("EMAWeightAveraging", [{"decay": 0.8}], 0.06, unless=f"zero score evaluate {SWA}"),
    callback("ModelPruning", [{"pruning_fn": "l1_unstructured", "amount": 0.2, "parameter_names": ["weight"]}], 0.06,
             only="resume stock", unless=f"zero tied compile {AVERAGING}"),
    callback("GradientAccumulationScheduler", [{"scheduling": {0: 2, 1: 1}}, {"scheduling": {1: 3}}], 0.08,
             unless=f"manual zero {SWA}"),
    callback("EarlyStopping", [{"monitor": "val_loss", "patience": n, "min_delta": 0.2} for n in (1, 2)], 0.12,
             unless="evaluate"),
    callback("ModelCheckpoint", [{"monitor": "val_loss", "save_top_k": 2}, {"every_n_train_steps": 3}], 0.08),
    callback("LearningRateMonitor", [{"logging_interval": "step"}, {}], 0.08),
    callback("LearningRateFinder", [{"num_training_steps": 14, "min_lr": 1e-3, "max_lr": 0.03}], 0.03,
             only="resume stock", unless=f"manual devices compile BackboneFinetuning ModelPruning {AVERAGING}"),
    callback("BatchSizeFinder", [{"init_val": 2, "max_trials": 1, "steps_per_trial": 1, "margin": 0.0}], 0.03,
             only="resume stock", unless=f"devices compile LearningRateFinder ModelPruning {AVERAGING} {STREAMS}"),

    Key(MODEL + "scheduler", ["step", "cosine", "lambda"], 0.35, unless="BackboneFinetuning"),
    Key(MODEL + "scheduler", ["plateau"], 0.12, unless=f"scheduler manual BackboneFinetuning {SWA} {FINDERS}"),
    Key("lr_scheduler", ["pl_train.WarmupCosine"], 0.15,
        unless=f"stock scheduler manual BackboneFinetuning {SWA} {FINDERS} {STREAMS}"),
    Key("trainer.max_epochs", [2, 4], 0.4, unless=SWA),
    Key("trainer.max_steps", [7, 10], 0.15, unless=f"{SWA} {FINDERS}"),
    Key("trainer.limit_train_batches", [2, 3], 0.1, unless=SWA),
    Key("trainer.val_check_interval", [2], 0.2),
    Key("trainer.check_val_every_n_epoch", [2], 0.1, unless="val_check_interval"),
    Key("trainer.num_sanity_val_steps", [0], 0.5),
    Key("trainer.log_every_n_steps", [2, 3], 0.3),
    Key("trainer.reload_dataloaders_every_n_epochs", [1, 2], 0.1),
    Key("trainer.gradient_clip_val", [0.5], 0.2, unless="manual"),
    Key("trainer.accumulate_grad_batches", [2, 3], 0.2, unless="manual GradientAccumulationScheduler"),
    Key("trainer.precision", ["bf16-mixed", "bf16-true"], 0.12, only="resume stock", unless="compile ModelPruning"),
    Key("trainer.precision", ["bf16-mixed"], 0.1, only="eager"),
    Key("trainer.precision", ["64-true"], 0.05, unless="precision zero bitsandbytes ModelPruning"),
    Key("trainer.strategy", ["ddp_find_unused_parameters_true"], 1, only="unused_head late_head", unless="one_device"),

    Key("ema.decay", [0.8], 0.15, unless=f"stock evaluate ModelPruning {AVERAGING}", name="ema"),
    Key("params.freeze", [["^embedding"], ["stem.bias", "norm"]], 0.1, unless="stock thaw BackboneFinetuning tied"),
    Key("params.groups", [[{"match": "heads", "lr": 0.02}]], 0.1, unless="stock"),
    Key("params.decay_biases_and_norms", [False], 0.1, unless="stock"),
    Key("guard.max_skipped_in_a_row", [5], 0.1),
    Key("guard.skip_spikes", [True], 0.15, only="resume train"),
    Key("guard.skip_steps", [[[1, 2]], [[0, 1], [3, 6]]], 0.15, only="resume train"),
    Key("run.save_source", [False], 0.1),
    Key("activation_checkpointing", [["Block"]], 0.12, unless="block_state"),
    Key("distributed.global_batch_size", [16], 0.1,
        unless=f"stock manual accumulate_grad_batches GradientAccumulationScheduler BatchSizeFinder {SWA}"),
    Key("distributed.seed_per_rank", [True], 0.3, only="devices", unless="stock train"),
    Key("evaluation.seed", [3], 0.15, unless="stock"),
    Key("evaluation.at_end", [False], 0.1, unless="score"),
    Key("checkpoint.every_steps", [1, 2, 3, 5], 0.8),
    Key("checkpoint.keep_every", [1, 2, 3], 0.4, only="resume"),
    Key("checkpoint.keep_best", [2], 0.1),
    Key("checkpoint.background", [False], 0.15),
    Key("params.freeze", [["backbone.0.linear"]], 0.12, only="resume score", name="frozen_linear",
        unless="freeze thaw BackboneFinetuning ModelPruning zero compile fused bitsandbytes"),
    Key("bitsandbytes.linear", ["nf4", "nf4", "int8"], 1, only="frozen_linear"),
    Key("checkpoint.trainable_only", [True], 0.4, only="freeze frozen_linear", unless="ModelPruning"),
]
# fmt: on


@dataclass
class Case:
    seed: int
    kind: str
    config: dict
    tags: set = field(repr=False)
    kills: list  # of [place, how far through the visits to that place that are left, signal]

    @property
    def reference(self):
        return KINDS[self.kind][0]


def draw(seed):
    rng = Random(seed)
    (kind,) = rng.choices(list(KINDS), [share for _, share in KINDS.values()])
    trainer = {"accelerator": "cpu", "devices": 1, "max_epochs": 3, "log_every_n_steps": 1}
    config = {"seed_everything": seed, "model": {"class_path": "network.Net"}, "data": {"class_path": "loading.Data"}}
    config["trainer"], tags, lines = trainer, {kind}, []
    for key in KEYS:
        name = key.name or key.path.rpartition(".")[2]
        lines.append(name)
        own = Random(f"{seed} {name} {lines.count(name)}")
        present = tags | (set() if "devices" in tags else {"one_device"})
        if {"stock", "devices", "manual"} <= tags:  # stock's ranks then validate with their own, as the manual says
            present.add("own_buffers")
        is_allowed = not present & set(key.unless.split()) and (not key.only or present & set(key.only.split()))
        if is_allowed and own.random() < key.chance:
            value = key.values(own, tags) if callable(key.values) else own.choice(key.values)
            put(config, key.path, value)
            tags |= {name, value} if isinstance(value, str) else {name}
    put(config, "trainer.callbacks+", {"class_path": "probes.Killer" if kind == "resume" else "probes.Witness"})
    places, signals = ["batch", "step", "step", "validation", "epoch_end"], ["SIGKILL", "SIGKILL", "SIGTERM"]
    count = rng.choice([1, 1, 1, 2]) if kind == "resume" else 0
    kills = [[rng.choice(places), round(rng.uniform(0.15, 0.99), 2), rng.choice(signals)] for _ in range(count)]
    return Case(seed, kind, config, tags, kills)


def put(config, path, value):
    *parents, name = path.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    if name.endswith("+"):
        config.setdefault(name[:-1], []).append(value)
    else:
        config[name] = value
