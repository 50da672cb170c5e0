"""What is asked of a device of any type, through its own module: `torch.cuda`, `torch.mps` and so on."""

import resource
import sys
from typing import Any

import torch


def _ask(device: torch.device, function: str, *arguments: Any) -> Any:
    """Return None if the device's module has no such function."""
    found = getattr(torch.get_device_module(device), function, None) if device.type != "cpu" else None
    return found(*arguments) if found else None


def name_of(device: torch.device) -> str:
    return _ask(device, "get_device_name", device) or device.type


def in_use() -> list[torch.device]:
    """The accelerator's current device, if the process has started it. Reading its generator would start it."""
    device = torch.accelerator.current_accelerator()
    is_started = device and _ask(device, "is_initialized")
    return [torch.device(device.type, torch.accelerator.current_device_index())] if device and is_started else []


def synchronize(device: torch.device) -> None:
    _ask(device, "synchronize")


def release_memory(device: torch.device) -> None:
    """Give back what is cached, and forget the peak."""
    _ask(device, "empty_cache")
    _ask(device, "reset_peak_memory_stats", device)


def total_memory(device: torch.device) -> int:
    """In bytes, or 0 for a device that uses the host's."""
    return getattr(_ask(device, "get_device_properties", device), "total_memory", 0)


def peak_memory(device: torch.device) -> int:
    """In bytes. For a device that uses the host's memory, it is the process's."""
    of_process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _ask(device, "max_memory_allocated", device) or of_process
