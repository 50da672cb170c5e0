"""Finds the module in which a step first has a value that is not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torchmetrics import Metric

OWN_CODE = "training_step"
Finding = tuple[str, str]  # the module's name, and a sentence


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(value, Tensor, lambda each: found.append(each) or each, allow_frozen=True)  # type: ignore[func-returns-value]
    return found


@torch.no_grad()  # or activation checkpointing would find more saved tensors than it recomputes
def _is_finite(tensors: Any, but_for_masks: bool = False) -> bool:
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors if each is not None]
    floats = (each for each in dense if each.is_floating_point() and not each.is_nested)
    return all((each < torch.inf if but_for_masks else each.isfinite()).all() for each in floats)


class FirstNan:
    """Looks at each module's output, and at the result of each operation of the backward pass."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {each: name for name, each in module.named_modules() if name and not isinstance(each, Metric)}
        self._running: list[nn.Module] = []
        self._nodes: set[Any] = set()
        self._hooks = ExitStack()
        self._is_loss_finite, self._may_be_mask = True, False
        self._forward: Finding | None = None
        self._backward: Finding | None = None

    @property
    def finding(self) -> Finding | None:
        if self._is_loss_finite:
            return self._backward
        return self._forward or (OWN_CODE, f"the loss, which {OWN_CODE} computes from finite outputs")

    @property
    def forward_finding(self) -> Finding | None:
        return self._forward

    @contextmanager
    def watching(self) -> Iterator[None]:
        # These hooks are global, so they leave the modules as they are.
        with self._hooks:
            self._hooks.enter_context(register_module_forward_pre_hook(self._enter))
            self._hooks.enter_context(register_module_forward_hook(self._leave, with_kwargs=True))
            yield
        self._nodes = set()

    def _enter(self, module: nn.Module, arguments: Any) -> None:
        if module in self._names:
            self._claim(tensors_in(arguments))
            self._running.append(module)

    def _leave(self, module: nn.Module, arguments: Any, named: Any, output: Any) -> None:
        if module not in self._running:
            return
        while self._running[-1] is not module:  # it has caught the exception of one inside
            self._running.pop()
        self._claim(outputs := tensors_in(output))
        if (not self._forward or self._may_be_mask) and not _is_finite(outputs, but_for_masks=self._may_be_mask):
            given = "from finite inputs" if _is_finite(tensors_in([arguments, named])) else "as was its input"
            name, text = self._names[module], f"the output of {self._describe(module)}, {given}"
            if self._forward:
                name, text = self._forward[0], f"{self._forward[1]}, but only as -inf, like a mask.\nThen in {text}"
            self._forward, self._may_be_mask = (name, text), _is_finite(outputs, but_for_masks=True)
        self._running.pop()

    def on_loss(self, loss: Tensor) -> None:
        self._is_loss_finite &= _is_finite([loss])
        self._running = []
        self._claim([loss])

    def _claim(self, tensors: list[Tensor]) -> None:
        """Take the operations behind `tensors` that no module has yet for the running one's."""
        owner, waiting = self._running[-1] if self._running else None, [each.grad_fn for each in tensors]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                self._hooks.enter_context(node.register_hook(partial(self._check, owner, node.name())))
                waiting += [each for each, _ in node.next_functions]

    def _check(self, owner: nn.Module | None, operation: str, results: Any, _: Any) -> None:
        if not self._backward and not _is_finite(results):
            name, place = (
                (OWN_CODE, f"{OWN_CODE}'s own code") if owner is None else (self._names[owner], self._describe(owner))
            )
            self._backward = name, f"the backward pass of {place}, at {operation}"

    def _describe(self, module: nn.Module) -> str:
        return f"{self._names[module]} ({type(module).__name__})"
