"""Swaps optimizers, embeddings and linear layers in place. Importing this imports bitsandbytes."""

import copy
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.compat.patching import replaced

TORCH_ONLY = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")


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


class Int8Linear(nn.Linear):
    """A frozen layer whose weight is held in int8. Its state dict is still that of the nn.Linear that it was."""

    scale: Tensor  # each row's largest magnitude
    saved_dtype: torch.dtype

    def quantize(self, weight: Tensor) -> None:
        rows, scale, _ = bnb.functional.int8_vectorwise_quant(weight.detach().to(self.weight.device, torch.float16))
        self.weight.data = rows
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        bias = 0 if self.bias is None else self.bias.to(input.dtype)
        return _Int8Matmul.apply(input, self.weight, self.scale) + bias

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = _dequantized(self.weight.cpu(), self.scale.cpu(), self.saved_dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.shape == self.weight.shape:
            self.quantize(weight)
            state_dict[f"{prefix}weight"] = self.weight.data
        super()._load_from_state_dict(state_dict, prefix, *args)


class _Int8Matmul(torch.autograd.Function):
    """Dequantizes the weight for each matmul, so that no full-precision copy is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(rows, scale)
        return nn.functional.linear(input, _dequantized(rows, scale, input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, scale = ctx.saved_tensors
        return gradient @ _dequantized(rows, scale, gradient.dtype), None, None


def _dequantized(rows: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (rows * (scale.float()[:, None] / 127)).to(dtype)


def _needs_forward(*_: Any) -> None:
    """A no-op hook. While a submodule has one, torch's transformer layers call it instead of reading its weight."""


def convert_to_int8(layer: Any) -> None:
    if not isinstance(layer, Int8Linear):
        layer.__class__, layer.saved_dtype = Int8Linear, layer.weight.dtype
        layer.quantize(layer.weight)
        layer.register_forward_pre_hook(_needs_forward)
