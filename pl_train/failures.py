"""Tells a wrong config from a failed run, and adds advice to the error."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.errors import ConfigError, TrainingError, is_out_of_memory
from pl_train.feature import Context
from pl_train.runtime.launcher import LOST_PEER

OUT_OF_MEMORY = (
    "Out of memory. These keys would help: a smaller batch size with trainer.accumulate_grad_batches, or "
    "distributed.global_batch_size with distributed.auto_micro_batch; trainer.precision: bf16-mixed; "
    "activation_checkpointing; bitsandbytes; params.freeze; and on several devices, zero."
)
LIBRARIES = ("lightning", "lightning_utilities", "pl_train", "torch", "contextlib", "jsonargparse")


@contextmanager
def explained(context: Context) -> Iterator[None]:
    try:
        yield
    except (ConfigError, TrainingError) as error:
        context.console.log(f"{error}\n")
        raise
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(OUT_OF_MEMORY)
        context.console.log(traceback.format_exc())
        if refusal := _refusal(error, context.trainer):
            raise ConfigError(refusal) from None
        raise


def _refusal(error: Exception, trainer: Trainer | None) -> str | None:
    """Return Lightning's or torch's message, if it is about the setup and none of the user's code was running."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    if not all(name in LIBRARIES for name in modules) or LOST_PEER.search(str(error)):
        return None
    if "Error(s) in loading state_dict" in str(error):
        lines = [line.strip()[:200] for line in str(error).splitlines()[1:7]]
        return "\n".join([f"{trainer and trainer.ckpt_path} does not fit the model in the config:", *lines])
    has_begun = trainer is not None and trainer.fit_loop.total_batch_idx >= 0 and not trainer.ckpt_path
    is_lightnings = isinstance(error, MisconfigurationException | ValueError) and modules[-1] == "lightning"
    return str(error).strip() if is_lightnings and not has_begun else None
