"""Tells a wrong config from a failed run, and adds what would help."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.distributed.launch import LOST_PEER
from pl_train.errors import ConfigError, TrainingError

OUT_OF_MEMORY = (
    "Out of memory. These keys would help: a smaller batch size with trainer.accumulate_grad_batches, or "
    "distributed.global_batch_size with distributed.auto_micro_batch; trainer.precision: bf16-mixed; "
    "activation_checkpointing; bitsandbytes; params.freeze; and on several devices, zero."
)
LIBRARIES = ("lightning", "lightning_utilities", "pl_train", "torch", "contextlib", "jsonargparse")


@contextmanager
def explained(log: Callable[[str], None], trainer: Callable[[], Trainer | None]) -> Iterator[None]:
    try:
        yield
    except (ConfigError, TrainingError) as error:
        log(f"{error}\n")
        raise
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            error.add_note(OUT_OF_MEMORY)
        log(traceback.format_exc())
        if refusal := _refusal(error, trainer()):
            raise ConfigError(refusal) from None
        raise


def _refusal(error: Exception, trainer: Trainer | None) -> str | None:
    """What Lightning or torch said, if it was about the setup and none of the user's code was running."""
    modules = [
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if not all(name in LIBRARIES for name in modules) or LOST_PEER.search(str(error)):
        return None
    if "Error(s) in loading state_dict" in str(error):
        lines = [line.strip()[:200] for line in str(error).splitlines()[1:7]]
        return "\n".join([f"{trainer and trainer.ckpt_path} does not fit the model in the config:", *lines])
    has_begun = trainer is not None and trainer.fit_loop.total_batch_idx >= 0 and not trainer.ckpt_path
    is_lightnings = isinstance(error, MisconfigurationException | ValueError) and modules[-1] == "lightning"
    return str(error).strip() if is_lightnings and not has_begun else None
