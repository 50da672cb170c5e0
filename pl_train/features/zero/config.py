"""DeepSpeed's JSON config: derived from our keys, with the user's own merged in."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError, suggest
from pl_train.runtime.files import local_path

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}

# DeepSpeed's own 500M elements would hold 2 GB, and at stage 2 every gradient of a smaller model. This is DDP's order.
_BUCKET = 2**23

# DeepSpeed ignores keys that it does not know, and many that it knows need a training loop or a layout of its own.
# So only these, which tune it, may be added.
_TUNABLE = {
    "": """communication_data_type comms_logger dump_state log_level memory_breakdown steps_per_print
        wall_clock_breakdown zero_allow_untested_optimizer""",
    "data_types.": "grad_accum_dtype",
    "fp16.": "consecutive_hysteresis hysteresis initial_scale_power loss_scale loss_scale_window min_loss_scale",
    "zero_optimization.": """allgather_bucket_size allgather_partitions contiguous_gradients ignore_unused_parameters
        leaf_module memory_efficient_linear offload_optimizer.pin_memory offload_param.pin_memory overlap_comm
        parameter_alignment reduce_bucket_size reduce_scatter round_robin_gradients
        stage3_gather_16bit_weights_on_model_save
        stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold
        stage3_module_granularity_threshold stage3_param_persistence_threshold stage3_prefetch_bucket_size
        sub_group_size use_multi_rank_bucket_allreduce""",
}
_TUNABLE_KEYS = [prefix + name for prefix, names in _TUNABLE.items() for name in names.split()]
_BATCH_KEYS = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")


@dataclass
class ZeroConfig:
    """What the engine is started with. Keys are dotted paths into DeepSpeed's JSON."""

    values: dict[str, Any]
    # What the user's JSON says of the optimizer and the batch size, which can be checked only once they exist.
    claims: dict[str, Any]
    precision: str
    clip_value: float | None

    @property
    def stage(self) -> int:
        return self.values["zero_optimization.stage"]

    def fit_to(self, parameters: int) -> None:
        """Set the defaults that depend on the model's size."""
        if self.stage == 3:
            # DeepSpeed keeps up to a billion elements gathered, which for a smaller model is all of it.
            for name in ("stage3_max_live_parameters", "stage3_max_reuse_distance"):
                self.values.setdefault(f"zero_optimization.{name}", min(parameters // 8, 10**9))

    def as_json(self, **top_level: Any) -> dict[str, Any]:
        """The nested form that DeepSpeed reads."""
        tree: dict[str, Any] = {}
        for key, value in {**self.values, **top_level}.items():
            *parents, name = key.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        return tree

    def check_claims(self, actual: Mapping[str, Any], source: str) -> None:
        """Refuse where the user's JSON disagrees with `actual`, which is known from `source`."""
        for key in actual.keys() & self.claims.keys():
            _agree(key, self.claims[key], actual[key], source)


def derive_config(settings: Any, trainer: Mapping[str, Any]) -> ZeroConfig:
    """Merge the `zero` settings, the Trainer's and the user's JSON into one config."""
    precision = str(trainer.get("precision") or "32-true")
    precision = _SHORT_PRECISIONS.get(precision, precision)
    if precision not in PRECISIONS:
        raise ConfigError(f"zero cannot train with trainer.precision: {precision}. Use one of {', '.join(PRECISIONS)}.")
    clip = float(trainer.get("gradient_clip_val") or 0)
    by_value = str(trainer.get("gradient_clip_algorithm")).lower() == "value"
    fixed = _fixed(settings, precision, 0.0 if by_value else clip)

    values = {key: value for key, (value, _) in fixed.items()} | {"zero_optimization.reduce_bucket_size": _BUCKET}
    claims = {}
    for key, value in _leaves(_read(settings.config)):
        if key.startswith("scheduler"):
            raise ConfigError("zero.config has a scheduler, but Lightning steps the schedule. Move it to lr_scheduler.")
        if value == "auto":
            continue
        if key in fixed:
            _agree(key, value, *fixed[key])
        elif key in _BATCH_KEYS or key == "optimizer.type" or key.startswith("optimizer.params."):
            claims[key] = value
        elif key in _TUNABLE_KEYS:
            values[key] = value
        else:
            raise ConfigError(
                f"zero.config sets {key}, which is not among the DeepSpeed settings that work with pl-train "
                f"(docs/zero.md lists them).{suggest(key, [*fixed, *_TUNABLE_KEYS, *_BATCH_KEYS])}"
            )
    if settings.stage == 1 and values.get("zero_optimization.overlap_comm"):
        raise ConfigError("zero.config sets zero_optimization.overlap_comm, which needs zero.stage: 2 or 3.")
    config = ZeroConfig(values, claims, precision, clip if by_value and clip > 0 else None)
    if (accumulation := trainer.get("accumulate_grad_batches") or 1) > 1:  # else a global batch size may yet set it
        config.check_claims({"gradient_accumulation_steps": accumulation}, "trainer.accumulate_grad_batches")
    return config


def _fixed(settings: Any, precision: str, max_norm: float) -> dict[str, tuple[Any, str]]:
    """The DeepSpeed settings that follow from ours, each with where it comes from."""
    source = f"trainer.precision: {precision} (DeepSpeed's bf16 and fp16 are bf16-true and 16-true)"
    return {
        "zero_optimization.stage": (settings.stage, "zero.stage"),
        "zero_optimization.offload_optimizer.device": (_device(settings.offload_optimizer), "zero.offload_optimizer"),
        "zero_optimization.offload_param.device": (_device(settings.offload_params), "zero.offload_params"),
        "bf16.enabled": (precision == "bf16-true", source),
        "fp16.enabled": (precision == "16-true", source),
        "gradient_clipping": (max_norm, "trainer.gradient_clip_val (by norm)"),
        # Lightning says when to step, so an epoch's last, short window ends as it does under DDP.
        "managed_gradient_accumulation": (False, "Lightning's training loop"),
        "zero_force_ds_cpu_optimizer": (False, "the use of the module's own optimizer"),
    }


def _device(offload: bool) -> str:
    return "cpu" if offload else "none"


def _agree(key: str, theirs: Any, ours: Any, source: str) -> None:
    theirs, ours = (json.loads(json.dumps(value, default=float)) for value in (theirs, ours))  # tuples become lists
    if theirs != ours and not (isinstance(theirs, str) and theirs.lower() == str(ours).lower()):
        raise ConfigError(
            f"zero.config sets {key} to {json.dumps(theirs)}, but {source} makes it {json.dumps(ours)}. "
            'Change one of them, or write "auto" in zero.config.'
        )


def _read(source: str | Path | Mapping[str, Any] | None) -> Mapping[str, Any]:
    if source is None or isinstance(source, Mapping):
        return source or {}
    try:
        content = json.loads(local_path(source, "zero.config").read_bytes())  # given bytes, json skips a BOM
    except OSError as error:
        raise ConfigError(f"zero.config: cannot read {source}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"zero.config: {source} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"zero.config: {source} must hold a JSON object.")
    return content


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _TUNABLE_KEYS:
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value
