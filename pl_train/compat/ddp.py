"""DDP's reducer, which fixes the parameters whose gradients it averages when it is built."""

from collections.abc import Collection

import torch.distributed as dist
from lightning.pytorch.overrides.distributed import prepare_for_backward
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def shared_parameters(ddp: DistributedDataParallel) -> dict[str, nn.Parameter]:
    """The module's parameters, less those that DDP was told to leave to each rank."""
    return {name: each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}


def shared_buffers(ddp: DistributedDataParallel) -> set[str]:
    """The names of the buffers that a checkpoint holds, less those that DDP was told to leave to each rank."""
    names = {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, child in ddp.module.named_modules()
        for name in child._buffers.keys() - child._non_persistent_buffers_set
    }
    return names - ddp.parameters_to_ignore


def keeps_weights_equal(ddp: DistributedDataParallel) -> bool:
    """Whether all ranks get the same gradients. With a communication hook, such as local SGD's, they need not."""
    return ddp.process_group is dist.group.WORLD and not ddp._comm_hooks


def can_rebuild_reducer(ddp: DistributedDataParallel) -> bool:
    return ddp.process_group is dist.group.WORLD and not (ddp.static_graph or ddp.mixed_precision)


def rebuild_reducer(ddp: DistributedDataParallel, parameters: Collection[nn.Parameter]) -> None:
    """Have `ddp` average the gradients of `parameters`. Unlike a new wrapper, this works in the middle of a step."""
    flags = {each: each.requires_grad for each in ddp.module.parameters()}
    for each in flags:
        each.requires_grad_(each in parameters)
    ddp._remove_autograd_hooks()
    ddp.__setstate__(dict(vars(ddp)))
    for each, flag in flags.items():
        each.requires_grad_(flag)
    comm_hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in comm_hooks:
        ddp.register_comm_hook(state, hook)


def expect_backward(ddp: DistributedDataParallel, loss: Tensor) -> None:
    """Tell the reducer of the coming backward pass, as the end of DDP's forward pass does."""
    prepare_for_backward(ddp, loss)
