"""The two ways to capture a step: whole, or only its forward and backward passes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.autograd.function import once_differentiable

from pl_train.compat.step import Step, as_in_training_step
from pl_train.compat.torch import aliased_parameters, foreach_mul, leaves_of
from pl_train.features.guard import Guard
from pl_train.features.speed.graphs.calls import DeferredCalls, filled
from pl_train.features.speed.graphs.cuda import Capturer
from pl_train.features.speed.graphs.inputs import Rates, StaticBatch
from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.signature import signature_of
from pl_train.features.speed.inspection.snapshot import Snapshot


class Capture:
    """A captured step. Capturing changes nothing in the run: the step itself is the first replay."""

    def __init__(self, module: LightningModule, step: Step, snapshot: Snapshot) -> None:
        self._module, self._calls = module, DeferredCalls()
        self._static = StaticBatch(step.arguments[0], module.device)
        arguments = (self._static.batch, self._calls.batch_idx)[: len(step.arguments)]
        training_step, calls = module.training_step, self._calls

        def step_on_static_batch(*_: Any) -> Any:
            with calls.recording(snapshot), torch.compiler.set_stance("fail_on_recompile"):
                returned = training_step(*arguments)
            outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
            if outputs["loss"] is None:
                raise NeedsPython("the step returns no loss")
            signature_of(filled(outputs), [])
            return outputs

        self._training_step = step_on_static_batch

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        """Do what `step.run` would. `tensors` are those of its batch."""
        raise NotImplementedError


class WholeStep(Capture):
    """One graph of Lightning's own step: forward, backward, clipping, the guard and the optimizer."""

    def capture(self, step: Step, capturer: Capturer, rates: Rates, guard: Guard) -> Self:
        self._rates, self._guard = rates, guard
        rates.load(step.optimizer)
        step.optimizer.zero_grad()  # now, so that the graph can have their memory
        with step.uncounted(), rates.used_by(step.optimizer, capturable=True), guard.capturing() as self._outcomes:
            self._graph, self._outputs = capturer.capture(lambda: step.run_with(self._training_step))
        self._gradients = [(each, each.grad) for group in step.optimizer.param_groups for each in group["params"]]
        return self

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        self._static.load(tensors)
        self._rates.load(step.optimizer)
        self._graph()
        for parameter, gradient in self._gradients:
            if parameter.grad is not gradient:  # another batch has come between
                parameter.grad = gradient
        with as_in_training_step(self._module, with_precision=self._calls.has_metrics):
            self._calls.replay(step.batch_idx)
        for outcome in self._outcomes:
            self._guard.count_on_device(self._module.trainer, outcome.clone())
        step.count()
        return filled(self._outputs)


class Passes(Capture):
    """One graph of `training_step`, and one of its backward pass.

    The gradients then go through autograd, so accumulation, DDP, the fp16 scaler, hooks and any optimizer work.
    """

    def capture(self, capturer: Capturer) -> Self:
        # DDP holds an autograd node for each parameter, on a stream that must stay out of the capture.
        with aliased_parameters(self._module) as originals, torch.enable_grad():
            self._forward, outputs = capturer.capture(self._forward_pass)
            loss = outputs["loss"]
            aliases, self._seed = leaves_of(loss), torch.empty_like(loss)
            if not all(each in originals for each in aliases):
                raise NeedsPython("the step trains a tensor that it does not get from a module's attribute")
            backward = partial(torch.autograd.grad, loss, aliases, self._seed, allow_unused=True)
            self._backward, self._gradients = capturer.capture(backward)
        self._parameters, self._loss = [originals[each] for each in aliases], loss.detach()
        self._outputs = {name: each for name, each in outputs.items() if name != "loss"}
        return self

    def _forward_pass(self) -> dict[str, Any]:
        with self._module.trainer.precision_plugin.train_step_context():
            outputs = self._training_step()
        return filled(outputs, keeps_placeholders=True) | {"loss": outputs["loss"]}

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        def training_step(*_: Any) -> dict[str, Any]:
            self._static.load(tensors)
            self._forward()
            self._calls.replay(step.batch_idx)
            return filled(self._outputs) | {"loss": _Loss.apply(self._loss, self._gradients_for, *self._parameters)}

        return step.run_with(training_step)

    def _gradients_for(self, of_loss: Tensor) -> list[Tensor | None]:
        self._seed.copy_(of_loss)
        self._backward()
        # Autograd keeps what it is given as `grad`, and the next replay would write over that.
        copies = iter(foreach_mul([each for each in self._gradients if each is not None], 1))
        return [None if each is None else next(copies) for each in self._gradients]


class _Loss(torch.autograd.Function):
    """Connects a replayed loss to the parameters. Its backward pass replays the second graph."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients_for: Callable[[Tensor], Any], *parameters: Tensor) -> Tensor:
        ctx.gradients_for = gradients_for
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_for(of_loss)
