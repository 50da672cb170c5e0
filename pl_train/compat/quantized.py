"""Frozen layers whose weight is held in fewer bits, and still reads as the tensor that it was."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pl_train.compat.malloc import trim_now_and_then
from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError

READ_ONLY = "bitsandbytes.linear: a quantized weight cannot be changed in place or unfrozen. Leave its layer trainable."
_is_lazy = ContextVar("is_lazy", default=False)


def plain(value: Any) -> Any:
    return value.compute() if isinstance(value, Dequantized) else value


@contextmanager
def lazy_state_dicts() -> Iterator[None]:
    """In the block, a state dict has each quantized weight as a `Dequantized`, which takes no memory."""
    token = _is_lazy.set(True)
    try:
        yield
    finally:
        _is_lazy.reset(token)


class Dequantized(Tensor):
    """A quantized weight with its own shape and type. Each operation on it dequantizes it anew."""

    compute: Callable[[], Tensor]
    source_checksum: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, strides: Any = None) -> "Dequantized":
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # which `.data` is too, so a write through it is noticed
            vars(same := cls(args[0].shape, args[0].dtype, args[0].device, args[0].stride())).update(vars(args[0]))
            return same
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ConfigError(READ_ONLY)
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls._read_only, result) if func.is_view else result

    @classmethod
    def _read_only(cls, view: Tensor) -> "Dequantized":
        """A write to a plain view would be lost."""
        wrapped = cls(view.shape, view.dtype, view.device, view.stride())
        wrapped.compute = view.detach
        return wrapped

    def tolist(self) -> list[Any]:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise ConfigError(READ_ONLY)
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())


class Quantized(nn.Module):
    """Takes the place of a layer's class. The parameter `weight` holds the bits, and the attribute gives their value.

    Its state dict is still that of the layer that it was.
    """

    label: ClassVar[str]
    is_transposed: ClassVar[bool] = False  # whether the weight has the inputs first
    buffers_added: ClassVar[tuple[str, ...]] = ()
    original: type[nn.Module]
    bias: Any
    shape: torch.Size  # outputs by inputs
    saved_dtype: torch.dtype
    compute_dtype: torch.dtype  # which follows a cast of the module
    checksum: Callable[[Tensor], int]
    source_checksum: int  # of the tensor that it was made from
    _has_lost_a_write = False

    @staticmethod
    def pack(weight: Tensor) -> tuple[Tensor, ...]:
        """Return the parameter's int8 data, and the `buffers_added`."""
        raise NotImplementedError

    @staticmethod
    def unpack(stored: tuple[Tensor, ...], shape: torch.Size, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    @classmethod
    def convert(cls, layer: Any, checksum: Callable[[Tensor], int]) -> None:
        weight, layer.original, layer.__class__ = layer.weight.detach(), type(layer), cls
        layer.shape, layer.checksum = (weight.T if cls.is_transposed else weight).shape, checksum
        layer.saved_dtype = layer.compute_dtype = weight.dtype
        layer._parameters["weight"].requires_grad_(False)
        layer._store(weight)
        layer._hook = layer.register_forward_pre_hook(_needs_forward)

    def restore(self: Any) -> None:
        """Become the plain layer again, with the dequantized weight."""
        self._parameters["weight"] = nn.Parameter(self.weight.compute(), requires_grad=False)
        for name in self.buffers_added:
            del self._buffers[name]
        self._hook.remove()
        self.__class__ = self.original

    @property
    def stored(self) -> tuple[Any, ...]:
        return self._parameters["weight"], *(self._buffers.get(name) for name in self.buffers_added)

    @property
    def weight(self) -> Tensor:
        return self._dequantized(self.stored[0].device, self.compute_dtype)

    @contextmanager
    def weight_hidden(self) -> Iterator[None]:
        """In the block, `parameters()` and `buffers()` leave out what is `stored`."""
        parameters, buffers = self._parameters | {"weight": None}, self._buffers | dict.fromkeys(self.buffers_added)
        with replaced(self, "_parameters", parameters), replaced(self, "_buffers", buffers):
            yield

    def _store(self, weight: Tensor) -> None:
        parameter = self.stored[0]
        bits, *buffers = packed = self.pack((weight.T if self.is_transposed else weight).to(parameter.device))
        if parameter.dtype == bits.dtype and all(map(torch.equal, self.stored, packed)):
            return  # a checkpoint's copy of this very weight
        parameter.data, self.source_checksum = bits, self.checksum(weight.to(self.saved_dtype))
        for name, each in zip(self.buffers_added, buffers, strict=True):
            self.register_buffer(name, each, persistent=False)

    def _dequantized(self, device: torch.device, dtype: torch.dtype) -> Dequantized:
        view = Dequantized(torch.Size(self.shape[::-1]) if self.is_transposed else self.shape, dtype, device)
        vars(view).update(vars(self.stored[0]), source_checksum=self.source_checksum)  # with the marks of libraries
        stored = tuple(each.detach() for each in self.stored)
        view.compute = partial(_compute, type(self), stored, self.shape, dtype, device)
        return view

    def forward(self, input: Tensor) -> Tensor:
        if self._has_lost_a_write:
            raise ConfigError(READ_ONLY)
        if not torch.compiler.is_compiling() and input.is_cpu:
            trim_now_and_then()
        output = _Matmul.apply(input, self.unpack, self.shape, *self.stored)
        return output if self.bias is None else output + self.bias.to(input.dtype)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self._dequantized(torch.device("cpu"), self.saved_dtype)
        destination[f"{prefix}weight"] = weight if keep_vars or _is_lazy.get() else self._watched(weight.compute())

    def _watched(self, copy: Tensor) -> Tensor:
        """A write to a state dict is meant for the layer, as in a teacher's moving average."""

        def compare(bits: Tensor, before: int) -> None:
            self._has_lost_a_write |= int(bits.sum()) != before

        bits = copy.detach().view(torch.int16)  # whose sum, unlike that of floats, is the same in any thread
        weakref.finalize(copy, compare, bits, int(bits.sum())).atexit = False
        return copy

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.shape == self.weight.shape:
            self._store(plain(weight).detach())
            state_dict[f"{prefix}weight"] = self.stored[0].data
        super()._load_from_state_dict(state_dict, prefix, *args)


def _compute(kind: Any, stored: tuple[Tensor, ...], shape: torch.Size, dtype: torch.dtype, device: Any) -> Tensor:
    weight = kind.unpack(tuple(each.to(device) for each in stored), shape, dtype)
    return weight.T.contiguous() if kind.is_transposed else weight


class _Matmul(torch.autograd.Function):
    """Dequantizes the weight for each matmul, so that no full-precision copy is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, unpack: Any, shape: torch.Size, *stored: Tensor) -> Tensor:
        ctx.save_for_backward(*stored)
        ctx.unpack, ctx.shape = unpack, shape
        return nn.functional.linear(input, unpack(stored, shape, input.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored = ctx.saved_tensors
        return gradient @ ctx.unpack(stored, ctx.shape, gradient.dtype), None, None, *(None for _ in stored)


def _needs_forward(*_: Any) -> None:
    """A no-op hook. While a submodule has one, torch's transformer layers call it instead of reading its weight."""


def quantized_layers(module: nn.Module) -> list[Quantized]:
    return [each for each in module.modules() if isinstance(each, Quantized)]
