"""What compiling and fusing need. Each `*_blocker` returns the reason why the option cannot apply, if there is one."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.torch_version import TorchVersion
from torchmetrics import Metric, MetricCollection

# With 2.8, a compiled step that recomputes activations counts each batch twice in BatchNorm.
OLDEST_TORCH = "2.11"


def version_blocker() -> str | None:
    """For compiling and for CUDA graphs, which rely on more of torch than the rest."""
    is_old = TorchVersion(torch.__version__) < f"{OLDEST_TORCH}.dev0"
    return f"it needs torch {OLDEST_TORCH} or newer, and this is {torch.__version__}" if is_old else None


def compile_blocker(module: LightningModule, device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it needs a CPU or a CUDA GPU"
    if not module.automatic_optimization and not compilable_submodules(module):
        return "the module uses manual optimization, and none of its submodules is more than a single layer"
    if device.type == "cuda" and not (find_spec("triton") and torch.cuda.get_device_capability(device) >= (7, 0)):
        return "it needs Triton, and a Volta GPU or newer"
    if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"])):
        return "there is no C++ compiler"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's header files are not installed"
    return None


def compilable_submodules(module: nn.Module) -> list[nn.Module]:
    """The outermost submodules that are called, less single layers, in which there is nothing to fuse."""
    found = []
    for child in module.children():
        if isinstance(child, Metric | MetricCollection):
            continue
        if isinstance(child, LightningModule) or type(child).forward is nn.Module.forward:
            found += compilable_submodules(child)
        elif any(True for _ in child.parameters()):
            is_layer = type(child).__module__.startswith(("torch.", "bitsandbytes.", "pl_train.compat."))
            found += [] if is_layer and not any(True for _ in child.children()) else [child]
    return list(dict.fromkeys(found))


def fusing_blocker(optimizer: Optimizer) -> str | None:
    # Fused SGD fails on a parameter whose first gradient comes later than the others'.
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"{type(optimizer).__name__} is not torch's Adam or AdamW"
    if any(group["differentiable"] for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    if not all(each.is_floating_point() for group in optimizer.param_groups for each in group["params"]):
        return "some parameters are not real numbers"
    return None
