"""The order in which gradients reach DDP, which decides how three or more ranks sum them."""

from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from pl_train.compat.torch import rebuild_buckets


def has_sparse(module: LightningModule) -> bool:
    return any(getattr(child, "sparse", False) is True for child in module.modules())


def restore_or_record(trainer: Trainer, saved: list[str]) -> list[str]:
    """Give DDP the `saved` order if it fits the model. Otherwise return a list that the first backward pass fills."""
    ddp, module = trainer.strategy.model, trainer.lightning_module
    if not isinstance(ddp, DistributedDataParallel) or ddp.find_unused_parameters or ddp.static_graph:
        return []
    if has_sparse(module):
        return []
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if sorted(saved) == sorted(trained):
        rebuild_buckets(ddp, [trained[name] for name in saved])
        return saved
    order: list[str] = []

    def record(name: str) -> None:
        order.append(name)
        handles[name].remove()

    handles = {
        name: parameter.register_post_accumulate_grad_hook(lambda _, name=name: record(name))
        for name, parameter in trained.items()
    }
    return order
