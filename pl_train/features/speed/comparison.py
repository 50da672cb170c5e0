"""Decides whether a compiled trial equals the eager one, up to rounding."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pl_train.features.speed.trial import Result, Values


class Precision(NamedTuple):
    """How far two tensors may be apart, as a fraction of the eager one's norm, and the size of a rounding error."""

    tolerance: float
    epsilon: float


FP64, FP32, BF16 = Precision(1e-8, 2**-48), Precision(1e-3, 2**-20), Precision(5e-2, 2**-7)
FP16 = TF32 = Precision(1e-2, 2**-10)
GRADIENT = "the gradient of "
GRADIENT_FLOOR = 0.01  # of the norm of all gradients. One that is mathematically zero is rounding error of the others
NOISY_TRIALS, NOISE_FACTOR = 3, 4

NoisyTrial = Callable[[float, int], Result]  # runs the eager code with this much noise on the weights, from this seed


def precision_of(dtypes: set[torch.dtype], device: torch.device) -> Precision:
    """That of the coarsest of `dtypes`. On a GPU, convolutions use TF32 even if matmuls do not."""
    fp32 = TF32 if device.type == "cuda" else FP32
    known = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: fp32, torch.complex64: fp32}
    return max([FP64, *(known[each] for each in dtypes & known.keys())])


def has_finite_gradients(result: Result) -> bool:
    return all(each.to_dense().isfinite().all() for each in result.gradients.values())


def find_difference(eager: Result, compiled: Result, precision: Precision | None, noisy: NoisyTrial) -> str | None:
    """Say how the compiled code differs, if it does. Without a `precision`, values are not compared."""
    difference = structural_difference(eager, compiled)
    return difference or (_numeric_difference(eager, compiled, precision, noisy) if precision else None)


def structural_difference(eager: Result, compiled: Result) -> str | None:
    """Find a difference that does not depend on rounding or on the random numbers."""
    for name in compiled.gradients | eager.gradients:
        if name not in eager.gradients:
            return f"{name} gets a gradient, where the eager code gives it none"
        if name not in compiled.gradients:
            return f"{name} gets no gradient, where the eager code gives it one"
        if not compiled.gradients[name].to_dense().isfinite().all():
            return f"{GRADIENT}{name} is not finite, where the eager code's is"
    if overwritten := compiled.saved - eager.saved:
        return f"the compiled backward pass reads {min(overwritten)} after the forward pass has changed it"
    if compiled.has_drawn and not eager.has_drawn:
        return "the compiled code draws random numbers, where the eager code draws none"
    return None


def _numeric_difference(eager: Result, compiled: Result, precision: Precision, noisy: NoisyTrial) -> str | None:
    """Find a tensor that differs by more than the tolerance, and by more than rounding can explain.

    A rounding error on each weight shows how far such errors are magnified, as they are by a deep network, a ReLU near
    zero or a difference of large numbers.
    """

    def values(result: Result) -> Values:
        outputs = {name: each for name, each in result.outputs.items() if _is_comparable(name, each, precision)}
        gradients = {GRADIENT + name: each for name, each in result.gradients.items()}
        return outputs | {name: each for name, each in result.tensors.items() if name in changed} | gradients

    changed = eager.changed | compiled.changed
    expected, got = values(eager), values(compiled)
    all_gradients = math.hypot(*map(_norm, eager.gradients.values()))
    errors = {name: _distance(each, got.get(name)) for name, each in expected.items()}
    excess = {name: errors[name] - _allowed(name, each, precision, all_gradients) for name, each in expected.items()}
    suspects = [name for name in expected if excess[name] > 0]
    for seed in range(NOISY_TRIALS):
        if not suspects:
            break
        moved = values(noisy(precision.epsilon, seed))
        noise = {name: NOISE_FACTOR * _distance(expected[name], moved.get(name)) for name in suspects}
        suspects = [name for name in suspects if not excess[name] <= noise[name] < math.inf]
    if not suspects:
        return None
    size, error = _norm(expected[suspects[0]]), errors[suspects[0]]
    amount = f" by {error / size:.1%}" if size and 1e-3 <= error / size < math.inf else ""
    return f"{suspects[0]} differs from the eager code's{amount}"


def _allowed(name: str, expected: Tensor, precision: Precision, all_gradients: float) -> float:
    if name.startswith(GRADIENT):
        return precision.tolerance * (_norm(expected) + GRADIENT_FLOOR * all_gradients)
    if _is_real_valued(expected):
        return precision.tolerance * _norm(expected) + precision.epsilon * math.sqrt(expected.numel())
    return 0.0


def _is_comparable(name: str, output: Tensor, precision: Precision) -> bool:
    # In few bits, rounding often changes an argmax, and with it a logged accuracy.
    is_smooth = _is_real_valued(output) and (output.numel() > 1 or name in ("the loss", "the output"))
    return is_smooth or precision <= FP32


def _is_real_valued(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float64))


def _norm(tensor: Tensor) -> float:
    tensor = _wide(tensor)
    return float(tensor.where(tensor.isfinite(), 0).norm())


def _distance(expected: Tensor, got: Tensor | None) -> float:
    """Infinite unless both have their NaN and inf in the same places."""
    if got is None or (expected.shape, expected.layout) != (got.shape, got.layout):
        return math.inf
    expected, got = _wide(expected), _wide(got)
    return _norm(expected - got) if torch.equal(expected.isfinite(), got.isfinite()) else math.inf
