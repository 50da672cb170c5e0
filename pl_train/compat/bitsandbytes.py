"""Swaps optimizers, embeddings and linear layers in place. Importing this imports bitsandbytes."""

import copy
import sys
from functools import cache
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.compat.patching import replaced
from pl_train.compat.quantized import Quantized

TORCH_ONLY = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")
BLOCK = 64  # the weights that share a scale in NF4


def swap_embedding(table: nn.Embedding, stable: bool) -> None:
    if stable and not isinstance(table, bnb.nn.StableEmbedding):
        table.__class__ = bnb.nn.StableEmbedding
        table.norm = nn.LayerNorm(table.embedding_dim, device=table.weight.device)
    elif type(table) is nn.Embedding:  # a subclass keeps its own code, and only gets the 32-bit state
        table.__class__ = bnb.nn.Embedding


class _WithoutHostSync:
    """Skips bitsandbytes' host sync after each parameter, which only paged state or a side stream needs."""

    def step(self, closure: Any = None) -> Any:
        library = bnb.optim.optimizer
        is_in_order = not torch.cuda.is_initialized() or torch.cuda.current_stream() == torch.cuda.default_stream()
        wait = library.sync_gpu
        with replaced(library, "sync_gpu", lambda each: None if is_in_order and not each.is_xpu else wait(each)):
            return library.Optimizer8bit.step(self, closure)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self.defaults.pop("differentiable")  # which torch adds on loading, so later groups would differ on a resume


class AdamW8bit(_WithoutHostSync, bnb.optim.AdamW8bit):
    """bitsandbytes' AdamW8bit, without its host syncs."""


class Adam8bit(_WithoutHostSync, bnb.optim.Adam8bit):
    """8-bit Adam that adds weight decay to the gradient, as torch's does. bitsandbytes' own would decouple it."""

    @torch.no_grad()
    def update_step(self, group: dict[str, Any], p: Tensor, gindex: int, pindex: int) -> None:
        gradient = p.grad
        if group["weight_decay"] and gradient is not None:
            p.grad = gradient.add(p, alpha=group["weight_decay"])
        super().update_step(group | {"weight_decay": 0.0}, p, gindex, pindex)
        p.grad = gradient


def swap_optimizer(optimizer: Optimizer, tables: list[Tensor]) -> int:
    """Turn an Adam or AdamW into its 8-bit version, in place, and return the bytes of state that this saves."""
    is_decoupled = isinstance(optimizer, torch.optim.AdamW) or optimizer.defaults.get("decoupled_weight_decay")
    for group in optimizer.param_groups:
        for name in TORCH_ONLY:
            group.pop(name, None)
    defaults = {name: optimizer.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
    swapped = (AdamW8bit if is_decoupled else Adam8bit)(optimizer.param_groups, **defaults)
    hooks = {name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")}
    is_scheduled = "step" in vars(optimizer)  # a scheduler has wrapped the old class's `step`
    optimizer.__class__, optimizer.__dict__ = type(swapped), vars(swapped) | hooks
    if is_scheduled:
        torch.optim.lr_scheduler.LRScheduler.__init__(_StepWrapper(), optimizer)
    keep_in_32_bits(optimizer, tables)

    wide = set(map(id, tables))
    trained = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    narrow = [each for each in trained if id(each) not in wide and each.numel() >= swapped.args.min_8bit_size]
    # Two moments, each a byte in place of the parameter's own width, and a float32 scale for each block of 256.
    return sum(2 * (each.numel() * (each.element_size() - 1) - 4 * -(-each.numel() // 256)) for each in narrow)


class _StepWrapper(torch.optim.lr_scheduler.LRScheduler):
    """A scheduler whose constructor only wraps `optimizer.step`, as the real scheduler expects."""

    def __init__(self) -> None:
        pass

    def _initial_step(self) -> None:
        pass


def keep_in_32_bits(optimizer: Any, tables: list[Tensor]) -> None:
    # A manager of its own, because the global one would keep the tables alive.
    optimizer.mng = copy.copy(optimizer.mng)
    optimizer.mng.pid2config = optimizer.mng.pid2config | {id(table): {"optim_bits": 32} for table in tables}


class Int8Linear(Quantized, nn.Linear):  # type: ignore[override]
    """Holds a byte for each weight, and each row's largest magnitude."""

    label, buffers_added = "int8", ("scale",)

    @staticmethod
    def pack(weight: Tensor) -> tuple[Tensor, ...]:
        return tuple(bnb.functional.int8_vectorwise_quant(weight.to(torch.float16))[:2])

    @staticmethod
    def unpack(stored: tuple[Tensor, ...], shape: torch.Size, dtype: torch.dtype) -> Tensor:
        rows, scale = stored
        return (rows * (scale.float()[:, None] / 127)).to(dtype)


class _Nf4(Quantized):
    """Holds four bits for each weight, then the bytes of each block's scale, which no cast or broadcast then touches.

    bitsandbytes' own Linear4bit has other keys, and on some CPUs computes in 16 bits once it has been evaluated.
    """

    label = "NF4"

    @staticmethod
    def pack(weight: Tensor) -> tuple[Tensor, ...]:
        blocks = nn.functional.pad(weight.float().flatten(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
        codes, state = bnb.functional.quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
        return (torch.cat([codes.flatten().view(torch.int8), state.absmax.view(torch.int8)]),)

    @staticmethod
    def unpack(stored: tuple[Tensor, ...], shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape[0] * shape[1]
        blocks = -(-size // BLOCK)
        codes, scales = stored[0].split([blocks * BLOCK // 2, blocks * 4])
        narrow = torch.float32 if dtype == torch.float64 else dtype
        state = bnb.functional.QuantState(
            scales.view(torch.float32), (blocks, BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=narrow
        )
        weight = bnb.functional.dequantize_4bit(codes.view(torch.uint8)[:, None], state)
        return weight.flatten()[:size].view(shape).to(dtype)


class Nf4Linear(_Nf4, nn.Linear):  # type: ignore[override]
    """An nn.Linear in NF4."""


@cache
def _nf4_conv1d(conv1d: type) -> Any:
    return type("Nf4Conv1D", (_Nf4, conv1d), {"is_transposed": True, "__doc__": "GPT-2's linear layer in NF4."})


def quantized_class(layer: nn.Module, is_nf4: bool) -> type[Quantized] | None:
    """None for a subclass, whose own code may do anything with the weight."""
    kind: Any = layer.original if isinstance(layer, Quantized) else type(layer)
    if kind is nn.Linear:
        return Nf4Linear if is_nf4 else Int8Linear
    is_conv1d = kind is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return _nf4_conv1d(kind) if is_conv1d and is_nf4 else None
