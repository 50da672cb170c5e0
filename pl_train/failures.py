"""Tells a wrong config from a failed run, and adds advice to the error."""

import math
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.errors import ConfigError, TrainingError, is_out_of_memory
from pl_train.feature import Context
from pl_train.runtime.checkpoint_io import NO_SPACE, cannot_write
from pl_train.runtime.launcher import LOST_PEER

OUT_OF_MEMORY = (
    "Out of memory. These keys would help: a smaller batch size with trainer.accumulate_grad_batches, or "
    "distributed.global_batch_size with distributed.auto_micro_batch; trainer.precision: bf16-mixed; "
    "activation_checkpointing; bitsandbytes; params.freeze; and on several devices, zero."
)
HPARAMS_ARE_SPECS = (
    "As under LightningCLI, self.hparams holds an argument as the config gives it, not the object that was built. "
    "Keep that in an attribute of its own."
)
LIBRARIES = ("lightning", "lightning_utilities", "pl_train", "torch", "contextlib", "jsonargparse")


@contextmanager
def explained(context: Context) -> Iterator[None]:
    try:
        with context.config.secrets.hidden_in_errors():
            yield
    except (ConfigError, TrainingError) as error:
        context.console.log(f"{error}\n")
        raise
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(OUT_OF_MEMORY)
        if str(error) == "'dict' object is not callable" and "hparams" in traceback.format_exc():
            error.add_note(HPARAMS_ARE_SPECS)
        context.console.log(traceback.format_exc())
        if refusal := _refusal(error, context.trainer):
            raise ConfigError(refusal) from None
        raise


def report_from_thread(context: Context, error: Exception) -> None:
    """Record and print a failure that the main thread cannot raise, as it waits in a collective."""
    run_dir, message = context.start.run_dir, context.config.secrets.hide(f"pl-train: {error}\n")
    with suppress(OSError, TrainingError):
        if context.command == "fit" and context.ranks.rank == 0 and run_dir.read_summary().get("status") == "running":
            run_dir.update_summary(status="failed")
        context.console.log(message)
        os.write(2, message.encode())


def position_of(trainer: Trainer) -> str:
    """How far training is, as the start of a sentence about where a rank is."""
    batch, total = trainer.fit_loop.batch_idx + 1, trainer.num_training_batches
    if trainer.state.fn != "fit" or not batch:
        return ""
    of_total = f" of {total}" if total < math.inf else ", its last" if trainer.is_last_batch else ""
    return f"epoch {trainer.fit_loop.epoch_progress.current.ready - 1}, batch {batch}{of_total}, "


@contextmanager
def explained_lack_of_space() -> Iterator[None]:
    """Give a short message if one of the run's many small files cannot be written."""
    try:
        yield
    except OSError as error:
        writers = {*LIBRARIES, "fsspec", "yaml", *sys.stdlib_module_names}
        if error.errno not in NO_SPACE or not writers.issuperset(_packages_in(error)):
            raise
        raise cannot_write(error.filename or "the run's files", error) from None


def _packages_in(error: Exception) -> list[str]:
    """Those of the traceback's frames. A project's CLI may lie between us and the call that failed, and is left out."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = max((n for n, name in enumerate(modules) if name == "pl_train.execute"), default=0)
    return [name.partition(".")[0] for name in modules[inside:]]


def _refusal(error: Exception, trainer: Trainer | None) -> str | None:
    """Return Lightning's or torch's message, if it is about the setup and none of the user's code was running."""
    modules = _packages_in(error)
    if not all(name in LIBRARIES for name in modules) or LOST_PEER.search(str(error)):
        return None
    if "Error(s) in loading state_dict" in str(error):
        lines = [line.strip()[:200] for line in str(error).splitlines()[1:7]]
        notes = getattr(error, "__notes__", ())
        return "\n".join([f"{trainer and trainer.ckpt_path} does not fit the model in the config:", *lines, *notes])
    has_begun = trainer is not None and trainer.fit_loop.total_batch_idx >= 0 and not trainer.ckpt_path
    is_lightnings = isinstance(error, MisconfigurationException | ValueError) and modules[-1] == "lightning"
    return str(error).strip() if is_lightnings and not has_begun else None
