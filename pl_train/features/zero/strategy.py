"""DDP's collectives, with DeepSpeed's engine in place of DDP's wrapper while fitting."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from pl_train.compat.deepspeed import Engine
from pl_train.compat.loaders import batch_size_of
from pl_train.compat.strategies import skip_distributed_sampler, sync_batchnorm
from pl_train.compat.torch import broadcast_buffers
from pl_train.errors import ConfigError, Stopped
from pl_train.features.zero.config import ZeroConfig
from pl_train.features.zero.limits import check_module, check_optimizer
from pl_train.features.zero.optimizer import ShardedOptimizer
from pl_train.features.zero.precision import ZeroPrecision
from pl_train.features.zero.weights import ShardedWeights
from pl_train.runtime import rng
from pl_train.runtime.files import write_text
from pl_train.runtime.rank_group import RankGroup


class ZeroStrategy(DDPStrategy):
    """ZeRO with ordinary checkpoints. Outside `fit` it is DDP with whole weights, and DeepSpeed is not imported."""

    strategy_name = "zero"

    def __init__(self, config: ZeroConfig, save_config_to: Path, ranks: RankGroup) -> None:
        self._precision = ZeroPrecision(config.precision, config.clip_value)
        super().__init__(precision_plugin=self._precision, timeout=ranks.layout.timeout)
        self._config, self._save_config_to, self._ranks = config, save_config_to, ranks
        self._engine: Engine | None = None
        self._weights: ShardedWeights | None = None
        self._sharded_optimizer: ShardedOptimizer | None = None
        self._failed_alone = False
        self._buffers_are_due = True

    def setup_distributed(self) -> None:
        if self.root_device.type not in ("cpu", "cuda"):
            raise ConfigError(f"zero runs on cuda and on cpu, but the device is {self.root_device.type}.")
        if self.root_device.index not in (None, self.local_rank):
            raise ConfigError(
                f"DeepSpeed puts local rank {self.local_rank} on GPU {self.local_rank}, but trainer.devices puts it on "
                f"GPU {self.root_device.index}. Choose GPUs with CUDA_VISIBLE_DEVICES, and give their number."
            )
        self._precision.device_type = self.root_device.type
        super().setup_distributed()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # What `configure_model` builds for stage 3 may not fit on the device before it is sharded.
        with nullcontext() if self._config.stage == 3 else super().tensor_init_context(empty_init):
            yield

    def setup(self, trainer: Trainer) -> None:
        if self.world_size == 1:  # so that the data comes in the order that it has without ZeRO
            skip_distributed_sampler(trainer)
        if trainer.state.fn != TrainerFn.FITTING:
            super().setup(trainer)
            return
        module = self.lightning_module
        assert module is not None and self.accelerator is not None
        self.accelerator.setup(trainer)
        check_module(module, trainer, self._config)
        sync_batchnorm(self)
        self.setup_optimizers(trainer)
        check_optimizer(module, self.optimizers, self._config)

        (optimizer,) = self.optimizers
        optimized = {param for group in optimizer.param_groups for param in group["params"]}
        # In the module's order, so that the backward pass finishes one rank's gradients after another's.
        params = [param for param in module.parameters() if param in optimized and param.requires_grad]
        is_16_bit = self._config.precision in ("bf16-true", "16-true")
        originals = {param: param.data for param in params} if is_16_bit else {}
        self._precision.convert_module(module)
        self._config.fit_to(sum(param.numel() for param in module.parameters()))
        with rng.preserved():  # the run must not depend on what importing DeepSpeed draws
            self._engine = Engine(module, params, self._config.as_json(), self._config.precision, self.root_device)
        self._weights = ShardedWeights(module, self._engine, self._ranks)
        if is_16_bit:
            self._weights.restore_precision(originals, self.root_device)
        self._sharded_optimizer = ShardedOptimizer(optimizer, self._engine.partitions, self._ranks)
        self._precision.attach(self._engine, self._sharded_optimizer)
        self._failed_alone, self._buffers_are_due = False, True

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        loader = trainer.train_dataloader  # only now is there one to ask
        size = None if isinstance(loader, dict | list | tuple) else batch_size_of(loader)
        total = size and size * self.world_size * trainer.accumulate_grad_batches
        sizes = {"train_micro_batch_size_per_gpu": size or "auto", "train_batch_size": total or "auto"}
        sizes["gradient_accumulation_steps"] = trainer.accumulate_grad_batches
        self._config.check_claims(sizes, "the run's batching")
        if self.is_global_zero:
            write_text(self._save_config_to, json.dumps(self._config.as_json(**sizes), indent=2) + "\n")

    def _sync_buffers(self) -> None:
        """Give every rank rank 0's buffers, as DDP does. They are the ones that a checkpoint holds."""
        assert self.lightning_module is not None
        if self.world_size > 1:
            broadcast_buffers(self.lightning_module)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._engine is not None and self._sharded_optimizer is not None
        self._sharded_optimizer.check_unchanged()
        if self._buffers_are_due:
            self._sync_buffers()
            self._buffers_are_due = False
        # The engine turns off any autocast around it, so Lightning's contexts go inside.
        return self._engine.forward(partial(super().training_step, *args, **kwargs))

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        loss = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._buffers_are_due = True
        return loss

    def on_validation_start(self) -> None:
        if self._engine is not None:
            self._sync_buffers()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().validation_step, *args, **kwargs)
        if self._engine is None:
            return step()
        outputs: list[Any] = []  # past stage 3's hooks, which cannot take just any object
        self._engine.forward(lambda: outputs.append(step()))
        return outputs[0]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._weights.state_dict() if self._weights else super().lightning_module_state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._weights:
            self._weights.load_state_dict(checkpoint["state_dict"], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._sharded_optimizer is not None
        return self._sharded_optimizer.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._sharded_optimizer is not None
        for state in checkpoint["optimizer_states"]:
            self._sharded_optimizer.load_state_dict(state)

    def on_exception(self, exception: BaseException) -> None:
        self._failed_alone = not isinstance(exception, Stopped)  # the ranks agree on a signal before they raise it

    def teardown(self) -> None:
        weights, self._weights, self._engine = self._weights, None, None
        if weights and self._sharded_optimizer:
            self._sharded_optimizer.release()
        if weights and not weights.release(together=not self._failed_alone):
            rank_zero_warn(
                "The module's weights were sharded across the ranks when the run failed, and are now NaN. "
                "Resume the run, or load its last checkpoint."
            )
        super().teardown()
