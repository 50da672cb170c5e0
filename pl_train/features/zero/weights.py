"""A module's weights between their whole form, which checkpoints hold, and the form that ZeRO trains."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import Parameter

from pl_train.compat.deepspeed import Engine, Shard
from pl_train.runtime.rank_group import RankGroup


class ShardedWeights:
    """Saves and loads the whole weights of a sharded module. Every rank must call each method."""

    def __init__(self, module: nn.Module, engine: Engine, ranks: RankGroup) -> None:
        self._module, self._engine, self._ranks = module, engine, ranks
        self._trained = {shard.param: shard for shards in engine.partitions.values() for shard in shards}
        self._live = {shard.param: shard for shard in engine.live_shards()}

    def _whole(self, everywhere: bool) -> dict[nn.Parameter, Tensor]:
        """The parameters that DeepSpeed has taken over, on the CPU, in the best precision that any rank has."""
        whole = {}
        for param, shard in (self._live | self._trained).items():
            if self._live or param.dtype != shard.values.dtype:
                whole[param] = assemble(shard, self._ranks, everywhere)
            else:  # a copy, since it is a view of one flat buffer
                whole[param] = to_cpu(param) if everywhere or not self._ranks.rank else param.data
        return whole

    def state_dict(self) -> dict[str, Any]:
        """The module's state. Only rank 0's is complete; the others have its keys."""
        with swapped_data(self._whole(everywhere=False)):
            return self._module.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
        self._engine.forget_gathered()
        whole = self._whole(everywhere=True)  # for the keys that `state` lacks
        with swapped_data(whole):
            self._module.load_state_dict(state, strict=strict)
            whole = {param: param.data for param in whole}
        for param, tensor in whole.items():
            self._write(param, tensor)

    def restore_precision(self, originals: Mapping[nn.Parameter, Tensor], device: torch.device) -> None:
        """Copy rank 0's unrounded weights into the 32-bit shards, which DeepSpeed has made from 16-bit ones."""
        for param, shard in self._trained.items():
            whole = originals[param].to(device, torch.float32).contiguous()
            dist.broadcast(whole, src=0)
            shard.values.copy_(shard.cut(whole))

    def _write(self, param: nn.Parameter, whole: Tensor) -> None:
        for shards in (self._trained, self._live):
            if param in shards:
                shards[param].values.copy_(shards[param].cut(whole))
        if not self._live:
            param.data.copy_(whole)

    def release(self, together: bool) -> bool:
        """Close the engine and leave plain parameters on the CPU. Return whether they kept their values.

        At stage 3 that takes all ranks `together`: one that failed alone would wait for the others forever.
        """
        kept = together or not self._live or self._ranks.size == 1
        plain = {}
        for param, shard in (self._trained | self._live).items():
            if not self._live:
                plain[param] = to_cpu(param)
            elif kept:
                plain[param] = assemble(shard, self._ranks, everywhere=True)
            else:
                plain[param] = torch.full(shard.shape, torch.nan, dtype=param.dtype)
        self._engine.close()
        for param, tensor in plain.items():
            param.data = tensor
        return kept


def assemble(shard: Shard, ranks: RankGroup, everywhere: bool) -> Tensor:
    """Gather the whole parameter on rank 0, or `everywhere`. The other ranks get an empty tensor."""
    parts = (ranks.all_gather if everywhere else ranks.gather)(to_cpu(shard.values))
    return join(parts, shard.shape) if parts else torch.empty(0)


def to_cpu(tensor: Tensor) -> Tensor:
    # Always a copy: pickling a view would take along the whole flat buffer behind it.
    return tensor.detach().to("cpu", copy=True)


def join(parts: Sequence[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts]).view(shape)


@contextmanager
def swapped_data(tensors: dict[Parameter, Tensor]) -> Iterator[None]:
    """Give parameters other data for the block, so that a module's own `state_dict` code sees whole weights."""
    before = {param: param.data for param in tensors}
    try:
        for param, tensor in tensors.items():
            param.data = tensor
        yield
    finally:
        for param, tensor in before.items():
            param.data = tensor
