from torch import Tensor


def lerp(average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return average.lerp(current, 0.1)
