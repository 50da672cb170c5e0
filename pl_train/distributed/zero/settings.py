"""The `zero:` key."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class ZeroSettings:
    """Split the training state across the ranks with DeepSpeed's ZeRO.

    Args:
        stage: What is split: 1 the optimizer's state, 2 also the gradients, 3 also the parameters.
        offload_optimizer: Keep the optimizer's state in main memory and update it on the CPU.
        offload_params: Keep the parameters in main memory until a layer needs them. Needs stage 3.
        config: More DeepSpeed settings, as a mapping or the path of a JSON file. "auto" values are filled in.
    """

    stage: Literal[1, 2, 3] = 2
    offload_optimizer: bool = False
    offload_params: bool = False
    config: str | dict[str, Any] | None = None
