"""bitsandbytes' optimizer state on ZeRO's shards, which cut through its quantization blocks of 256 values."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pl_train.compat.deepspeed import Shard

_BLOCK = 256
_WRAPPED = "__bnb_optimizer_quant_state__"  # where its `state_dict` puts the tensors


def is_bitsandbytes(optimizer: object) -> bool:
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    return module is not None and isinstance(optimizer, module.Optimizer8bit)


def configure_shards(optimizer: Any, shards: Iterable[Shard]) -> None:
    """Give each shard the settings of its parameter, so that embedding tables and small tensors keep 32-bit state."""
    overrides = dict(optimizer.mng.pid2config)
    overrides |= {id(getattr(module, name)): c for module, name, c in optimizer.mng.module_weight_config_triple}
    # The manager may be the process-wide one, which must not keep ids that outlive their tensors.
    manager = object.__new__(type(optimizer.mng))
    manager.initialize()
    for shard in shards:
        config = overrides.get(id(shard.param), {})
        is_small = shard.shape.numel() < config.get("min_8bit_size", optimizer.args.min_8bit_size)
        manager.pid2config[id(shard.values)] = {**config, "min_8bit_size": sys.maxsize if is_small else 0}
    optimizer.mng = manager


def is_quantized(state: dict[str, Any]) -> bool:
    return _WRAPPED in state and state[_WRAPPED]["state1"].dtype == torch.uint8


def requantize(states: list[dict[str, Any]], select: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Dequantize saved states, concatenate them, and quantize what `select` takes from the result."""
    from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise

    parts = [state[_WRAPPED] for state in states]
    result: dict[str, Tensor] = {}
    for moment in "12":
        codes, scales, table = f"state{moment}", f"absmax{moment}", f"qmap{moment}"
        if codes in parts[0]:
            code = parts[0][table].cpu()
            decode = partial(dequantize_blockwise, code=code, blocksize=_BLOCK)
            decoded = [decode(part[codes].cpu().flatten(), absmax=part[scales].cpu()) for part in parts]
            values = select(torch.cat(decoded))
            encoded, quantization = quantize_blockwise(values.flatten(), code=code, blocksize=_BLOCK)
            result |= {codes: encoded.view(values.shape), scales: quantization.absmax, table: code}
    return {**states[0], _WRAPPED: result}
