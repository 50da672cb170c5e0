"""Emulate CUDA graphs on a CPU, so that all but CUDA itself is tested without a GPU.

As with the real thing, a capture changes no tensor, refuses to read one, and leaves garbage in its results. A replay
repeats the operations on the same memory, with the Python numbers of the capture, and runs none of the step's Python.
"""

import contextlib
import functools
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pl_train.features import speed
from pl_train.features.speed.graphs import cuda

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
    def __init__(self, made, cuda):
        super().__init__()
        self.operations, self.before, self.made = [], {}, made
        self.cuda, self.is_invalid = cuda, False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, classes, args=(), kwargs=None):
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        if waits(func, args):
            if self.cuda.sync_debug_mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            self.is_invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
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


class Graph:
    def replay(self):
        self.tape.replay()


class Cuda:
    """What pl_train.features.speed.graphs.cuda calls of `torch.cuda`."""

    CUDAGraph = Graph
    graph_pool_handle = dict  # of the storages that its graphs have made, by address
    sync_debug_mode = 0

    def Stream(self, device):
        return types.SimpleNamespace(wait_stream=lambda other: None)

    current_stream = Stream

    def stream(self, stream):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        cuda_graph.tape, rng_state = Tape(pool, self), torch.get_rng_state()
        fill(pool, 0)  # the CPU's kernels check the indices that an earlier capture has left
        try:
            with cuda_graph.tape:
                yield
        finally:
            torch.set_rng_state(rng_state)
            for storage, content in cuda_graph.tape.before.values():
                storage.copy_(content)
            fill(pool, 255)  # which is NaN
            if cuda_graph.tape.is_invalid:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def get_sync_debug_mode(self):
        return self.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self.sync_debug_mode = mode

    def memory_reserved(self, device):
        return 1

    def mem_get_info(self, device):
        return 79, 80


def fill(pool, byte):
    for storage in pool.values():
        storage.fill_(byte)


def install():
    cuda.torch = types.SimpleNamespace(cuda=Cuda(), OutOfMemoryError=torch.OutOfMemoryError)
    speed.is_asynchronous = lambda device: True
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # a tape cannot see into Inductor's kernels
