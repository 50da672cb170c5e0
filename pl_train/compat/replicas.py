"""The collectives that a strategy itself starts in a forward pass."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel


def is_sharded(trainer: Trainer) -> bool:
    """Whether the weights may be sharded. The libraries that do so count on every rank to run every forward pass."""
    parameters = trainer.lightning_module.parameters()
    has_shards = any(hasattr(each, "ds_id") or hasattr(each, "to_local") for each in parameters)
    return has_shards or not isinstance(trainer.strategy, DDPStrategy)


def will_broadcast_buffers(trainer: Trainer) -> bool:
    """Whether DDP's next forward pass does, as the first after a training step."""
    model = trainer.strategy.model
    return isinstance(model, DistributedDataParallel) and bool(model.will_sync_module_buffers())


def broadcast_buffers(trainer: Trainer) -> None:
    """Do that now, if it is due, in place of the next forward pass."""
    model = trainer.strategy.model
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False
