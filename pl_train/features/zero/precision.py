"""The precision plugin, which hands the backward pass and the optimizer's step to the engine."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch import Tensor, nn

from pl_train.compat.deepspeed import Engine
from pl_train.compat.optimizers import run_closure
from pl_train.features.zero.optimizer import ShardedOptimizer
from pl_train.hooks import hooks

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class ZeroPrecision(Precision):
    """Casts as Lightning does: `-mixed` is autocast over 32-bit weights, and `-true` makes the weights 16-bit."""

    hides_gradients = True

    def __init__(self, precision: Any, clip_value: float | None) -> None:
        self.precision = precision
        self.device_type = "cpu"
        self._clip_value = clip_value
        self._casts = HalfPrecision(precision) if precision in ("bf16-true", "16-true") else Precision()
        self._training: tuple[Engine, ShardedOptimizer] | None = None
        self._scaler_state: dict[str, Any] = {}
        self._has_gradients = False

    def attach(self, engine: Engine, optimizer: ShardedOptimizer) -> None:
        self._training, self._has_gradients = (engine, optimizer), False

    def teardown(self) -> None:
        self._scaler_state, self._training = self.state_dict(), None

    def convert_module(self, module: nn.Module) -> nn.Module:
        return self._casts.convert_module(module)

    def convert_input(self, data: Any) -> Any:
        return self._casts.convert_input(data)

    def forward_context(self) -> AbstractContextManager:
        if self.precision in _AUTOCAST:
            return torch.autocast(self.device_type, _AUTOCAST[self.precision], cache_enabled=False)
        return self._casts.forward_context()

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        assert self._training is not None
        self._training[0].backward(tensor)
        self._has_gradients = True

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        """Clipping is part of the step: the gradients are not averaged before it."""

    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        assert self._training is not None
        engine, sharded = self._training
        loss = run_closure(self, model, optimizer, closure)
        could_be_the_scale = engine.can_lower_scale
        allowed: bool | None = None
        factors = [hook(model.trainer) for hook in hooks(model.trainer, "gradient_factor")]
        factor = math.prod(float(each) for each in factors if each is not None)

        def allows(is_finite: bool, norm: float) -> bool:
            trainer = model.trainer
            answers = [hook(trainer, is_finite, norm) for hook in hooks(trainer, "allows_update")]  # collectives
            return all(answers)

        def update(partition: Tensor) -> None:
            nonlocal allowed
            if allowed is None:
                allowed = allows(True, engine.gradient_norm * factor)
            for hook in hooks(model.trainer, "on_gradient_shards"):
                hook({shard.param: gradient for shard, gradient in sharded.gradients_in(partition)})
            if allowed:
                if self._clip_value is not None:
                    nn.utils.clip_grad_value_(partition, self._clip_value)
                sharded.step(partition)

        stepped, self._has_gradients = self._has_gradients, False
        if stepped:
            engine.step(update, factor)
        if allowed is None:  # nothing to apply, or DeepSpeed has found gradients that are not finite and dropped them
            allows(not stepped or could_be_the_scale, math.nan if stepped else 0.0)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self._training[0].scaler_state() if self._training else self._scaler_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._training:
            self._training[0].load_scaler_state(state_dict)
