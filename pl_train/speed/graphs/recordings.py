"""The two ways to replay a step: whole, or only its passes through the model."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.autograd.function import once_differentiable

from pl_train.internals.stepping import Step, as_in_training_step, leaves_of, twin_parameters
from pl_train.optim.guard import Guard
from pl_train.speed.graphs.batches import FixedBatch
from pl_train.speed.graphs.calls import Calls, filled
from pl_train.speed.graphs.cuda import Recorder
from pl_train.speed.graphs.rates import Rates
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.forms import form_of
from pl_train.speed.watching.snapshot import Snapshot


class Recording:
    """Making one changes nothing in the run. The step that it was made from is its first replay."""

    def __init__(self, module: LightningModule, step: Step, snapshot: Snapshot) -> None:
        self._module, self._calls = module, Calls()
        self._fixed = FixedBatch(step.arguments[0], module.device)
        arguments = (self._fixed.batch, self._calls.batch_idx)[: len(step.arguments)]
        training_step, calls = module.training_step, self._calls

        def step_on_fixed_batch(*_: Any) -> Any:
            with calls.taken_from_step(snapshot), torch.compiler.set_stance("fail_on_recompile"):
                returned = training_step(*arguments)
            outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
            if outputs["loss"] is None:
                raise Unsafe("the step returns no loss")
            form_of(filled(outputs), [])
            return outputs

        self._training_step = step_on_fixed_batch

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        """In place of `step.run`. `tensors` are those of its batch."""
        raise NotImplementedError


class WholeStep(Recording):
    """One graph of Lightning's own step: forward, backward, clipping, the guard and the optimizer."""

    def capture(self, step: Step, recorder: Recorder, rates: Rates, guard: Guard) -> Self:
        self._rates = rates
        rates.load(step.optimizer)
        step.optimizer.zero_grad()  # now, so that the graph can have their memory
        with (
            step.uncounted(),
            rates.used_by(step.optimizer, capturable=True),
            guard.rehearsing(),
            self._calls.taken_from([guard], "note_verdict"),
        ):
            self._graph, self._outputs = recorder.capture(lambda: step.run_with(self._training_step))
        self._gradients = [(each, each.grad) for group in step.optimizer.param_groups for each in group["params"]]
        return self

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        self._fixed.load(tensors)
        self._rates.load(step.optimizer)
        self._graph()
        for parameter, gradient in self._gradients:
            if parameter.grad is not gradient:  # another batch has come between
                parameter.grad = gradient
        with as_in_training_step(self._module, with_precision=self._calls.has_metrics):
            self._calls.make(step.batch_idx)
        step.count()
        return filled(self._outputs)


class Passes(Recording):
    """A graph of `training_step` and one of its backward pass. The gradients then go their usual way through autograd,
    so accumulation, DDP, the fp16 scaler, hooks and any optimizer work as ever."""

    def capture(self, recorder: Recorder) -> Self:
        # DDP holds a node of autograd for each parameter, on a stream that must stay out of the capture.
        with twin_parameters(self._module) as originals, torch.enable_grad():
            self._forward, outputs = recorder.capture(self._forward_pass)
            loss = outputs["loss"]
            twins, self._seed = leaves_of(loss), torch.empty_like(loss)
            if not all(each in originals for each in twins):
                raise Unsafe("the step trains a tensor that it does not get from a module's attribute")
            self._backward, self._gradients = recorder.capture(
                lambda: torch.autograd.grad(loss, twins, self._seed, allow_unused=True)
            )
        self._parameters, self._loss = [originals[each] for each in twins], loss.detach()
        self._outputs = {name: each for name, each in outputs.items() if name != "loss"}
        return self

    def _forward_pass(self) -> dict[str, Any]:
        with self._module.trainer.precision_plugin.train_step_context():
            outputs = self._training_step()
        return filled(outputs, keeps_unknowns=True) | {"loss": outputs["loss"]}

    def replay(self, step: Step, tensors: list[Tensor]) -> dict[str, Any]:
        def training_step(*_: Any) -> dict[str, Any]:
            self._fixed.load(tensors)
            self._forward()
            self._calls.make(step.batch_idx)
            return filled(self._outputs) | {"loss": _Loss.apply(self._loss, self._gradients_for, *self._parameters)}

        return step.run_with(training_step)

    def _gradients_for(self, of_loss: Tensor) -> list[Tensor | None]:
        self._seed.copy_(of_loss)
        self._backward()
        # Autograd keeps what it is given as `grad`, and the next replay would write over that.
        copies = iter(torch._foreach_mul([each for each in self._gradients if each is not None], 1))
        return [None if each is None else next(copies) for each in self._gradients]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients_for: Callable[[Tensor], Any], *parameters: Tensor) -> Tensor:
        ctx.gradients_for = gradients_for
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients_for(of_loss)
