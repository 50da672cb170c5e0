"""A CUDA graph's ways on a CPU, so that all but the calls into CUDA are tested without a GPU.

As with the real thing, a capture changes no tensor, refuses to read one, and leaves rubbish in its results. A replay
repeats the operations on the same memory, with the Python numbers of the capture, and runs none of the step's Python.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pl_train.speed import features
from pl_train.speed.graphs import cuda

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def pinned(tensor):
    """The memory that `tensor` has now, whatever becomes of the object."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def waits(func, args):
    if func is torch.ops.aten.index.Tensor:
        return any(each.dtype is torch.bool for each in tensors(args[1]))
    return bool(WAITS & set(func.tags)) or func is torch.ops.aten.lift_fresh.default  # torch.tensor(...)


class Tape(TorchDispatchMode):
    def __init__(self, made):
        super().__init__()
        self.operations, self.before, self.made = [], {}, made

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        if waits(func, args):
            raise RuntimeError("called a synchronizing CUDA operation")
        inputs = {address(each): each.untyped_storage() for each in tensors([args, kwargs])}
        for key in inputs.keys() - self.before.keys() - self.made.keys():
            self.before[key] = inputs[key], inputs[key].clone()
        arguments = tree_map_only(torch.Tensor, pinned, (args, kwargs or {}))
        returned = func(*args, **kwargs or {})
        new = {at: pinned(each) for at, each in enumerate(tensors(returned)) if address(each) not in inputs}
        self.made |= {address(each): each.untyped_storage() for each in new.values()}
        if new or torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, arguments, new, torch.is_grad_enabled()))
        return returned

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, (args, kwargs), new, is_for_training in self.operations:
                with torch.set_grad_enabled(is_for_training):  # by which the LSTM's kernel keeps its workspace
                    results = tensors(func(*args, **kwargs))
                for at, fixed in new.items():
                    fixed.copy_(results[at])


class Recorder:
    is_full = False

    def __init__(self, device):
        self.made = {}

    warming = contextlib.nullcontext

    def capture(self, work):
        tape, random_state = Tape(self.made), torch.get_rng_state()
        self.fill(0)  # the CPU's kernels check the indices that an earlier capture has left
        try:
            with cuda.as_unsafe(), tape:
                return tape.replay, work()
        finally:
            torch.set_rng_state(random_state)
            for storage, content in tape.before.values():
                storage.copy_(content)
            self.fill(255)  # which is NaN

    def fill(self, byte):
        for storage in self.made.values():
            storage.fill_(byte)

    def is_crowded(self):
        return self.is_full

    def release(self):
        self.made = {}


def install():
    cuda.Recorder, features.runs_ahead = Recorder, lambda device: True
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # a tape cannot see into Inductor's kernels
