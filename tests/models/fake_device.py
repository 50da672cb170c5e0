"""A second device, "fake", on torch's PrivateUse1 backend. Importing this changes the process for good.

Its tensors hold real data in host memory, and CPU kernels compute them. Like a GPU it has a generator of its own and
refuses to mix with CPU tensors. Like MPS it has no float64, and like CUDA it has kernels that are not deterministic.
It has no streams, no collectives and no compiler, and autocast casts nothing on it.
"""

import contextlib

import lightning.pytorch as pl
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten, HostGenerator = torch.ops.aten, torch.Generator
GENERATORS = {}
HOST_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
TAKE_HOST_INDICES = ("aten::index", "aten::_index_put_impl_", "aten::index_put")
# Of those that the documentation of `torch.use_deterministic_algorithms` lists for CUDA.
NONDETERMINISTIC = ("adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "avg_pool3d_backward", "histc")
NONDETERMINISTIC += ("nll_loss2d_forward", "reflection_pad1d_backward", "grid_sampler_2d_backward")


class _AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, as a backend in Python cannot give torch a generator."""

    device = property(lambda self: DEVICE)

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "fake" else HostGenerator(device)

    def __init__(self, device):
        GENERATORS[self._cdata] = self  # a kernel gets another Python object for the same generator

    def get_state(self):
        """It is longer than a CPU generator's, so that neither takes the other's."""
        return torch.cat([super().get_state(), torch.zeros(8, dtype=torch.uint8)])

    def set_state(self, state):
        return super().set_state(state[:-8].clone())


class Backend(backend_registration._DummyBackendModule):
    """`torch.fake`, which is what `torch.cuda` is to a GPU."""

    def manual_seed(self, seed):
        default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return default_generator.get_state()

    def set_rng_state(self, state, device=None):
        default_generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass

    def device(self, device):
        return contextlib.nullcontext()

    _lazy_init = empty_cache = synchronize


backend_registration._setup_privateuseone_for_python_backend("fake", Backend())
DEVICE = torch.device("fake", 0)
default_generator, torch.Generator = Generator(DEVICE), Generator
torch.autograd.set_multithreading_enabled(False)  # a fork may have inherited an engine that knows of no device
torch.__future__.set_swap_module_params_on_conversion(True)  # so `to` keeps each Parameter, as it does for a GPU
torch.utils.swap_tensors = torch._C._swap_tensor_impl  # the original refuses the references that Python kernels hold


def is_fake(value):
    return isinstance(value, torch.Tensor) and value.device.type == "fake"


def storage_for(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    return storage


def point_at(tensor, host):
    """Make a fake tensor an alias of one on the host."""
    if host.dtype in (torch.float64, torch.complex128):
        raise TypeError("The fake device has no float64.")
    layout = storage_for(host.untyped_storage()), host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(HOST_KERNEL, tensor, *layout)


def on_device(host):
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def on_host(value):
    """An alias on the host for a fake tensor, and the host for a device."""
    if not is_fake(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    host = torch.empty(0, dtype=value.dtype, device="cpu")
    if not value.numel():
        return host.new_empty(value.shape)
    return host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())


def check_arguments(op, given):
    if not op.name().startswith(TAKE_HOST_INDICES):
        for each in tree_leaves(given):
            if isinstance(each, torch.Tensor) and each.is_cpu and each.ndim:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got fake:0 and cpu.")
    if (given.get("generator") or default_generator)._cdata not in GENERATORS:
        raise RuntimeError(f"Expected a generator of the fake device in {op}, but got one of the CPU.")
    if torch.are_deterministic_algorithms_enabled() and op.__name__.partition(".")[0].lstrip("_") in NONDETERMINISTIC:
        raise RuntimeError(f"{op} does not have a deterministic implementation.")


@contextlib.contextmanager
def drawing_on_device():
    host_state = torch.get_rng_state()
    torch.set_rng_state(HostGenerator.get_state(default_generator))
    try:
        yield
    finally:
        HostGenerator.set_state(default_generator, torch.get_rng_state())
        torch.set_rng_state(host_state)


def run_on_host(op, *args, **kwargs):
    schema = op._schema.arguments
    given = {each.name: value for each, value in zip(schema, args, strict=False)} | kwargs
    check_arguments(op, given)
    host = tree_map(on_host, given)
    for each in schema:  # torch hands Python a number where C++ had a tensor that wraps it
        if isinstance(each.type, torch.TensorType) and isinstance(host.get(each.name), bool | int | float):
            dtype = torch.float64 if isinstance(host[each.name], float) else None
            host[each.name] = torch.tensor(host[each.name], dtype=dtype, device="cpu")
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with torch.no_grad(), drawing_on_device() if draws else contextlib.nullcontext():
        result = op(**host)
    written = [each.name for each in schema if each.is_write and is_fake(given.get(each.name))]
    for name in written:
        if given[name].shape != host[name].shape:
            point_at(given[name], host[name])
    originals = {id(host[name]): given[name] for name in written}
    return tree_map_only(
        torch.Tensor, lambda each: originals[id(each)] if id(each) in originals else on_device(each), result
    )


def empty(size, dtype=None, memory_format=None, **_):
    return on_device(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format))


def empty_strided(size, stride, dtype=None, **_):
    return on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def copy_from(source, target, non_blocking=False):
    on_host(target).data.copy_(on_host(source).data)
    return target


def resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else point_at(tensor, on_host(tensor).resize_(size))


def convolution_backward(gradient, inputs, weight, *options):
    return run_on_host(aten.convolution_backward.default, gradient, inputs, weight, [len(weight)], *options)


KERNELS = {
    "empty.memory_format": empty,
    "empty_strided": empty_strided,
    "_copy_from": copy_from,
    "resize_": resize,
    "convolution_overrideable": lambda *args: run_on_host(aten.convolution.default, *args),
    "convolution_backward_overrideable": convolution_backward,
}
# These only describe memory, so the host's kernels can take fake tensors as they are.
AS_THEY_ARE = {name: getattr(aten, name).default for name in VIEWS}
AS_THEY_ARE |= {f"set_.source_{name}": getattr(aten.set_, f"source_{name}") for name in ("Storage", "Tensor")}
AS_THEY_ARE["set_.source_Storage_storage_offset"] = aten.set_.source_Storage_storage_offset
KERNELS |= {name: lambda *args, op=op: op.redispatch(HOST_KERNEL, *args) for name, op in AS_THEY_ARE.items()}

named, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for name, kernel in KERNELS.items():
    named.impl(name, kernel, "PrivateUse1")
rest.fallback(run_on_host, "PrivateUse1")
rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

# The backend has no allocator, which copying and loading a storage would call.
clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: storage_for(clone(self.host)) if self.device == DEVICE else clone(self)
torch.serialization.register_package(0, lambda _: None, lambda each, to: storage_for(each) if "fake" in to else None)


class Accelerator(pl.accelerators.Accelerator):
    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    parse_devices = staticmethod(int)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "fake")


class Strategy(pl.strategies.SingleDeviceStrategy):
    def __init__(self):
        super().__init__(DEVICE)
