"""Refuses a model, optimizer or callback that ZeRO cannot train with."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import optim

from pl_train.compat.bitsandbytes_shards import is_bitsandbytes
from pl_train.errors import ConfigError
from pl_train.features.zero.config import ZeroConfig

# Each element's update depends on that element alone, so a shard is updated as it would be inside the whole.
_ELEMENTWISE = [optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD]
_ELEMENTWISE += [optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop]


def check_module(module: LightningModule, trainer: Trainer, config: ZeroConfig) -> None:
    name = type(module).__name__
    if not module.automatic_optimization:
        raise ConfigError(f"zero steps the optimizer itself, but {name} sets automatic_optimization = False.")
    if is_overridden("backward", module):
        raise ConfigError(f"zero runs the backward pass itself, but {name} overrides backward.")
    if is_overridden("configure_gradient_clipping", module):
        raise ConfigError(
            f"{name} overrides configure_gradient_clipping, but under zero no rank has the whole gradient. "
            "Use trainer.gradient_clip_val."
        )
    for hook in ("on_after_backward", "on_before_optimizer_step"):
        if is_overridden(hook, module):
            rank_zero_warn(f"{name}.{hook} is called, but under zero a parameter's .grad is not its gradient.")
    for path, child in module.named_modules():
        if getattr(child, "sparse", False) is True:
            raise ConfigError(f"zero cannot shard sparse gradients, but {path} has sparse=True.")
    for path, param in module.named_parameters():
        if isinstance(param, torch.nn.UninitializedParameter):
            raise ConfigError(f"zero shards parameters before the first batch, but {path} is lazy. Give its size.")
        if config.stage == 3 and type(param) is not torch.nn.Parameter:
            raise ConfigError(f"zero.stage: 3 cannot shard {path}, which is a {type(param).__name__}. Use stage 2.")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = type(callback).__name__
        if isinstance(callback, callbacks.BaseFinetuning | callbacks.ModelPruning):
            raise ConfigError(f"zero shards the trainable parameters once, at the start, but {name} changes them.")
        if config.stage == 3 and isinstance(callback, callbacks.WeightAveraging | callbacks.StochasticWeightAveraging):
            raise ConfigError(f"{name} needs whole weights, which no rank has under zero.stage: 3. Use stage 2.")


def check_optimizer(module: LightningModule, optimizers: list[optim.Optimizer], config: ZeroConfig) -> None:
    # Lightning puts a mock optimizer, without groups, where configure_optimizers returns None.
    if len(optimizers) != 1 or not optimizers[0].param_groups:
        raise ConfigError("zero needs exactly one optimizer.")
    optimizer = optimizers[0]
    name = type(optimizer).__name__
    if not (_is_elementwise(optimizer) or config.values.get("zero_allow_untested_optimizer")):
        raise ConfigError(
            f"Under zero the optimizer sees flat pieces of parameters, and {name} is not known to update each element "
            "on its own. If it does, set zero.config: {zero_allow_untested_optimizer: true}."
        )
    trained = {param for group in optimizer.param_groups for param in group["params"] if param.requires_grad}
    paths = {param: path for path, param in module.named_parameters()}
    if not trained:
        raise ConfigError("zero has nothing to shard: every parameter of the optimizer is frozen.")
    if not trained <= paths.keys():
        raise ConfigError("Under zero the optimizer may hold only the module's own parameters.")
    for param, path in paths.items():
        if param in trained and param.dtype != torch.float32 and config.precision not in ("bf16-true", "16-true"):
            raise ConfigError(
                f"{path} is {param.dtype}, but under zero trainer.precision: {config.precision} trains 32-bit weights. "
                "Build the model in float32, or use bf16-true."
            )
    claimed = {f"optimizer.params.{key}" for key in optimizer.defaults} | set(config.claims)
    actual = {key: optimizer.defaults.get(key.rpartition(".")[2]) for key in claimed if key.startswith("optimizer.")}
    config.check_claims({**actual, "optimizer.type": name.removesuffix("8bit")}, "the run's optimizer")


def _is_elementwise(optimizer: Any) -> bool:
    if is_bitsandbytes(optimizer):  # its LAMB and LARS use norms, and AdEMAMix has state of another shape
        return not optimizer.args.max_unorm and optimizer.optimizer_name not in ("ademamix", "lamb", "lars")
    return type(optimizer) in _ELEMENTWISE
