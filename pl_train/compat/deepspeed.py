"""Starts DeepSpeed's engine on a module, and takes it off again. DeepSpeed is imported only then."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError, TrainingError

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass
class Shard:
    """Elements `start` to `stop` of a flattened parameter. The ranks' shards follow each other in rank order."""

    param: nn.Parameter
    shape: torch.Size
    start: int
    # A view of DeepSpeed's memory, in 32 bits where the parameter is trained. Flat, unless it is the whole parameter.
    values: Tensor

    def __post_init__(self) -> None:
        if self.is_whole:
            self.values = self.values.view(self.shape)

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    @property
    def is_whole(self) -> bool:
        return self.values.numel() == self.shape.numel()

    def cut(self, whole: Tensor) -> Tensor:
        """This shard's part of a tensor that has the parameter's shape."""
        return whole.reshape(-1)[self.start : self.stop].view(self.values.shape)


class FlatOptimizer(Optimizer):
    """The optimizer that DeepSpeed sees. Its step passes each flat partition, with its gradient, to `update`."""

    def __init__(self, params: list[nn.Parameter]) -> None:
        super().__init__(params, {"lr": 0.0})
        self.update: Callable[[Tensor], None] = lambda partition: None

    def step(self, closure: Any = None) -> Any:
        for partition in self.param_groups[0]["params"]:
            self.update(partition)


class _Root(nn.Module):
    """The engine's model. Its forward pass is a whole step, during which the module may call itself freely."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class Engine:
    """DeepSpeed's engine, training `params` of `module` on the default process group."""

    def __init__(
        self, module: nn.Module, params: list[nn.Parameter], json: dict[str, Any], precision: str, device: torch.device
    ) -> None:
        self._module, self._stage = module, json["zero_optimization"]["stage"]
        self._flat_optimizer = FlatOptimizer(params)
        self._must_be_used: list[nn.Parameter] = []
        self._used: set[Tensor] = set()
        # DeepSpeed wants a batch size, to count samples with. It is told of no accumulation, or it would divide the
        # loss a second time. And the optimizer that it sees is always ours.
        json = json | {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
        os.environ["DS_ACCELERATOR"] = device.type  # for the length of the command
        os.environ.setdefault("LOCAL_RANK", "0")
        with ExitStack() as undo:
            deepspeed = undo.enter_context(_deepspeed_on(device))
            if precision == "16-true" and not deepspeed.get_accelerator().is_fp16_supported():
                raise ConfigError("DeepSpeed cannot train 16-true on this device. Use trainer.precision: bf16-true.")
            try:
                deepspeed.DeepSpeedConfig(json)
            except (ValueError, TypeError, AssertionError) as error:
                raise ConfigError(f"DeepSpeed does not accept zero.config: {error}") from None
            root = _Root(module)
            undo.enter_context(_unmarked_afterwards(module))
            if self._stage == 3:
                # Split first, so that the whole model is never on the device.
                deepspeed.zero.Init(module=root, config_dict_or_path=json)
                for param in module.parameters(recurse=False):  # a step uses these without calling the module
                    deepspeed.zero.register_external_parameter(root, param)
            module.to(device)
            self._engine, self._zero, *_ = deepspeed.initialize(model=root, optimizer=self._flat_optimizer, config=json)
            undo.callback(self._engine.destroy)
            if dist.get_world_size() > 1 and not json["zero_optimization"].get("ignore_unused_parameters"):
                self._must_be_used = params
                for param in params:
                    undo.enter_context(param.register_post_accumulate_grad_hook(self._used.add))
            self._undo = undo.pop_all()
        if precision in ("16-mixed", "16-true"):
            self._set_up_scaler()
        # Each flat tensor that the optimizer updates, with the shards in it.
        self.partitions = self._stage_3_partitions() if self._stage == 3 else self._stage_1_and_2_partitions()

    def _stage_1_and_2_partitions(self) -> dict[Tensor, list[Shard]]:
        zero, rank = self._zero, dist.get_rank()
        (partition,) = zero.single_partition_of_fp32_groups
        live = zero.parallel_partitioned_bit16_groups[0][rank]
        if live.dtype == partition.dtype and not zero.cpu_offload:
            # A second 32-bit copy would cost memory, and undo whatever a hook does to the weights between steps.
            partition.data = live
        shards, first, size = [], rank * len(partition), len(partition)
        for param, offset in zip(zero.round_robin_bit16_groups[0], zero.round_robin_bit16_offsets[0], strict=True):
            low, high = (min(max(edge - first, 0), size) for edge in (offset, offset + param.numel()))
            start = min(max(first - offset, 0), param.numel())
            shards.append(Shard(param, param.shape, start, partition.detach()[low:high]))
        return {partition: shards}

    def _stage_3_partitions(self) -> dict[Tensor, list[Shard]]:
        partitions: dict[Tensor, list[Shard]] = {}
        for partition, params in zip(self._zero.fp32_partitioned_groups_flat, self._zero.fp16_groups, strict=True):
            padded = partition.detach().split([param.partition_numel() for param in params])
            partitions[partition] = [_stage_3_shard(*pair) for pair in zip(params, padded, strict=True)]
        return partitions

    def live_shards(self) -> list[Shard]:
        """At stage 3, the shards that forward passes gather. Frozen parameters have them too."""
        if self._stage < 3:
            return []
        return [_stage_3_shard(param, param.ds_tensor) for param in self._module.parameters()]  # type: ignore[attr-defined]

    def forget_gathered(self) -> None:
        """Drop the whole parameters that stage 3 caches, which go stale when the shards are overwritten."""
        self._engine.empty_partition_cache()

    def _set_up_scaler(self) -> None:
        from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler

        # DeepSpeed would scale the loss only for 16-bit weights, and raise once the scale is at its minimum.
        engine = self._engine
        arguments = {**engine.dynamic_loss_scale_args(), "raise_error_at_min_scale": False}
        scaler = CreateLossScaler(torch.half, engine.loss_scale(), engine.dynamic_loss_scale(), arguments)
        self._zero.loss_scaler, self._zero.dynamic_loss_scale = scaler, scaler.dynamic

    @property
    def can_lower_scale(self) -> bool:
        """Whether an overflow may be caused by the loss scale."""
        scaler = self._zero.loss_scaler
        return scaler.dynamic and scaler.cur_scale > scaler.min_scale

    def scaler_state(self) -> dict[str, Any]:
        scaler = self._zero.loss_scaler
        return {name: getattr(scaler, name) for name in _SCALER_STATE} if scaler.dynamic else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self._zero.loss_scaler.dynamic:
            vars(self._zero.loss_scaler).update({name: state[name] for name in _SCALER_STATE})

    def forward(self, step: Callable[[], Any]) -> Any:
        return self._engine(step)

    def backward(self, loss: Tensor) -> None:
        self._used.clear()
        self._engine.backward(loss)
        # DeepSpeed pairs the ranks' gradients by their order of arrival, so one that is missing shifts the rest.
        if len(self._used) < len(self._must_be_used):
            unused = set(self._must_be_used) - self._used
            names = [name for name, param in self._module.named_parameters() if param in unused and param.requires_grad]
            if names:
                raise TrainingError(
                    f"The loss does not depend on {names[0]} ({len(names)} such parameters), and ZeRO mixes gradients "
                    "up if the ranks differ in that. Freeze them with params.freeze. If all ranks always leave out "
                    "the same ones, set zero.config: {zero_optimization: {ignore_unused_parameters: true}}."
                )

    def step(self, update: Callable[[Tensor], None], factor: float) -> None:
        """Average, scale and clip the gradients, call `update` on each partition if all are finite, and drop them."""

        def scaled(partition: Tensor) -> None:
            if factor != 1 and partition.grad is not None:
                partition.grad.mul_(factor)
            update(partition)

        self._flat_optimizer.update = scaled
        with replaced(self._zero, "clip_grad", self._zero.clip_grad / factor):  # DeepSpeed clips first
            self._engine.step()

    @property
    def gradient_norm(self) -> float:
        """During `step`, that of the averaged gradients before clipping."""
        return float(self._zero._global_grad_norm)

    def close(self) -> None:
        """Remove every trace from the module and the process. Stage 3's parameters are left empty."""
        self._undo.close()


def _stage_3_shard(param: Any, padded: Tensor) -> Shard:
    start = min(dist.get_rank() * len(padded), param.ds_numel)
    return Shard(param, param.ds_shape, start, padded[: param.ds_numel - start])


@contextmanager
def _deepspeed_on(device: torch.device) -> Iterator[Any]:
    """Import `deepspeed`, and connect it to the current process group for the length of the block."""
    import deepspeed
    from deepspeed.comm import comm
    from deepspeed.runtime.zero import parameter_offload
    from deepspeed.utils import groups

    if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise ConfigError(
            f"DeepSpeed was imported for {chosen} in this process and cannot change to {device.type}. "
            "Start a new process, and do not import deepspeed yourself."
        )
    backend: Any = import_module("deepspeed.comm.torch")  # as an attribute, the name means torch itself
    linear, build_shm_op = nn.functional.linear, backend.build_shm_op
    try:
        backend.build_shm_op = lambda: None  # takes over a minute to compile, and serves only inference
        # Stage 3 numbers modules and parameters from counters that it never resets, and the ranks must agree on them.
        deepspeed.zero.Init.param_id = 0
        parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__ = ([0],)
        comm.cdb = None
        deepspeed.init_distributed(dist_backend=dist.get_backend())
        groups._WORLD_GROUP = dist.group.WORLD  # else it makes a copy, without our timeout, that nobody destroys
        with _quiet():
            yield deepspeed
    finally:
        comm.cdb = None
        groups._release_process_group_references()
        parameter_offload.FWD_MODULE_STACK.clear()  # a failed forward pass leaves its modules there
        nn.functional.linear, backend.build_shm_op = linear, build_shm_op  # stage 3 never restores `linear`


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the warnings that no user can act on, and those of skipped steps, which are reported in our own words."""

    def is_useful(record: logging.LogRecord) -> bool:
        return not any(words in record.getMessage() for words in ("untested optimizer", "OVERFLOW!"))

    logger = logging.getLogger("DeepSpeed")
    level = logger.level  # the user's JSON may change it
    logger.addFilter(is_useful)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_useful)
        logger.setLevel(level)


@contextmanager
def _unmarked_afterwards(module: nn.Module) -> Iterator[None]:
    """Remove the attributes that DeepSpeed adds, with which a module neither pickles nor trains again."""
    params = {param: set(vars(param)) for param in module.parameters()}
    modules = {child: set(vars(child)) for child in module.modules()}
    marks = ("ds_", "pre_bwd_fn", "post_bwd_fn", "applied_pre_backward", "all_parameters", "_external_params")
    try:
        yield
    finally:
        for param, before in params.items():
            param.grad = None
            for name in vars(param).keys() - before:
                del vars(param)[name]
        for child, before in modules.items():
            child._parameters = dict(child._parameters.items())
            for name in vars(child).keys() - before:  # a module's own code may have added some meanwhile
                if name.startswith((*marks, "_original_parameters")):
                    del vars(child)[name]
