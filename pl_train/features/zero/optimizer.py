"""The module's own optimizer, stepping on this rank's shards.

DeepSpeed hands an optimizer one flat tensor for many parameters. Here the module's optimizer gets one view of it for
each of its parameters instead. So its groups, per-parameter settings and saved state stay as they are without ZeRO.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from pl_train.compat import bitsandbytes_shards as eight_bit
from pl_train.compat.deepspeed import Shard
from pl_train.errors import TrainingError
from pl_train.features.zero.weights import join, to_cpu
from pl_train.runtime.rank_group import RankGroup

# Beside "state" and "param_groups", where `Optimizer.load_state_dict` ignores it.
_EXACT_8BIT = "zero_8bit_shards"


class ShardedOptimizer:
    """Points `optimizer` at the shards of its parameters, and converts its state to and from the whole form."""

    def __init__(self, optimizer: Optimizer, partitions: dict[Tensor, list[Shard]], ranks: RankGroup) -> None:
        self.optimizer, self._partitions, self._ranks = optimizer, partitions, ranks
        whole_state = optimizer.state_dict()  # Adagrad has state from the start
        shards = {shard.param: shard for group in partitions.values() for shard in group}
        self._shards = {index: shards[param] for index, param in enumerate(self._params()) if param in shards}
        self._frozen = [param for param in self._params() if not param.requires_grad]
        self._count = len(self._params())
        for group in optimizer.param_groups:
            group["params"] = [shards[param].values if param in shards else param for param in group["params"]]
        if eight_bit.is_bitsandbytes(optimizer):
            eight_bit.configure_shards(optimizer, shards.values())
        self.load_state_dict(whole_state)

    def _params(self) -> list[Parameter]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def check_unchanged(self) -> None:
        """Refuse parameters that join later. They would go untrained, or be trained differently on each rank."""
        if len(self._params()) != self._count or any(param.requires_grad for param in self._frozen):
            raise TrainingError(
                "A parameter was unfrozen or added to the optimizer during training, but ZeRO shards the trainable "
                "parameters once, at the start. Train in two runs, and start the second from the first with `weights`."
            )

    def gradients_in(self, partition: Tensor) -> list[tuple[Shard, Tensor]]:
        """The trained shards in one of DeepSpeed's flat partitions, each with its gradient."""
        assert partition.grad is not None
        found = []
        for shard in self._partitions[partition]:
            if shard.values.numel() and shard.param.requires_grad:
                offset = shard.values.storage_offset() - partition.storage_offset()
                found.append((shard, partition.grad[offset : offset + shard.values.numel()].view(shard.values.shape)))
        return found

    def step(self, partition: Tensor) -> None:
        gradients = self.gradients_in(partition)
        for shard, gradient in gradients:
            shard.values.grad = gradient
        self.optimizer.step()
        for shard, _ in gradients:
            shard.values.grad = None

    def state_dict(self) -> dict[str, Any]:
        """On rank 0, what the optimizer would save without ZeRO. Every rank must call it."""
        if self._ranks.size > 1 and not torch.distributed.is_initialized():
            raise TrainingError("The other ranks have ended, and their shards with them. Use the run's last.ckpt.")
        saved = self.optimizer.state_dict()
        state, exact = dict(saved["state"]), {}
        for index, shard in self._shards.items():
            mine = apply_to_collection(state.pop(index, {}), Tensor, to_cpu)
            parts = [part for part in self._ranks.gather((shard.start, shard.stop, mine)) if part[2]]
            states = [part[2] for part in parts]
            if len(states) == 1:
                state[index] = states[0]
            elif states and eight_bit.is_quantized(states[0]):
                state[index] = eight_bit.requantize(states, partial(torch.reshape, shape=shard.shape))
                exact[index] = parts
            elif states:
                state[index] = _join_states(states, shard.shape)
        return {**saved, "state": state, **({_EXACT_8BIT: exact} if exact else {})}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take this rank's part of a whole state, whatever strategy saved it. Every rank must call it."""
        state, rounded = dict(saved["state"]), False
        for index, shard in self._shards.items():
            whole = state.pop(index, None)
            if not whole or not shard.values.numel():
                continue
            exact = {(start, stop): part for start, stop, part in saved.get(_EXACT_8BIT, {}).get(index, [])}
            if (shard.start, shard.stop) in exact:
                state[index] = exact[shard.start, shard.stop]
            elif shard.is_whole:
                state[index], rounded = whole, rounded or bool(exact)
            elif eight_bit.is_quantized(whole):
                state[index], rounded = eight_bit.requantize([whole], shard.cut), True
            else:
                state[index] = apply_to_collection(whole, Tensor, _cut_state, shard)
        # Copies, because the optimizer would otherwise update the checkpoint's own tensors.
        state = apply_to_collection(state, Tensor, torch.clone)
        self.optimizer.load_state_dict({"state": state, "param_groups": saved["param_groups"]})
        if any(self._ranks.gather(rounded)):
            rank_zero_warn(
                "The 8-bit optimizer state was saved with other shards across the ranks, so it is rounded to 8 bits "
                "once more. The run continues, but not bit for bit."
            )

    def release(self) -> None:
        """Move the shards off the GPU. The state can still be saved afterwards."""
        self._partitions = {}
        for shard in self._shards.values():
            shard.values.data = to_cpu(shard.values)


def _join_states(states: list[Any], shape: torch.Size) -> Any:
    first = states[0]
    if isinstance(first, dict):
        return {key: _join_states([state[key] for state in states], shape) for key in first}
    # Anything else, such as the step count, is the same on every rank.
    per_element = isinstance(first, Tensor) and first.ndim == 1 and sum(map(len, states)) == shape.numel()
    return join(states, shape) if per_element else first


def _cut_state(value: Tensor, shard: Shard) -> Tensor:
    return shard.cut(value) if value.shape == shard.shape else value
