"""The test's own callbacks. They keep their state in files, where a resume cannot find and restore it."""

import os
import signal
import threading
from pathlib import Path

import lightning.pytorch as pl
import torch


class Killer(pl.Callback):
    """Counts the visits to each place. With KILL="place:n:signal", the nth sends that signal to the process group."""

    def reach(self, trainer, place):
        if trainer.is_global_zero:
            with Path(f"visits.{place}").open("a") as file:
                file.write(".")
                visit = f"{place}:{file.tell()}"
            target, _, name = os.environ.get("KILL", "").rpartition(":")
            if target == visit:
                for thread in threading.enumerate():
                    if thread.name == "pl-train save":  # so that a seed always resumes from the same checkpoint
                        thread.join()
                os.killpg(0, signal.Signals[name])

    def on_train_batch_start(self, trainer, *_):
        self.reach(trainer, "batch")

    def on_before_backward(self, trainer, *_):
        self.reach(trainer, "step")

    def on_validation_batch_end(self, trainer, *_):
        if not trainer.sanity_checking:
            self.reach(trainer, "validation")

    def on_train_epoch_end(self, trainer, *_):
        self.reach(trainer, "epoch_end")


class Witness(pl.Callback):
    """Writes what each rank holds after a fit."""

    def teardown(self, trainer, module, stage):
        if stage == "fit":
            # DeepSpeed's optimizer is not one of torch's, and holds one rank's shard.
            states = [each.state_dict()["state"] for each in trainer.optimizers if "deepspeed" not in str(type(each))]
            torch.save({"state_dict": module.state_dict(), "optimizers": states}, f"rank{trainer.global_rank}.pt")
