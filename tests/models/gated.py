"""Modules that wait for the test at chosen steps, and that use the run's files as they train."""

import contextlib
import os
import time
from pathlib import Path

import torch
import toy


class Gated(toy.Net):
    """Before each step N of GATES it makes the file at-N, and waits for go-N."""

    def on_train_batch_start(self, batch, batch_idx):
        if str(self.global_step) in os.environ.get("GATES", "").split():
            Path(f"at-{self.global_step}").touch()
            while not Path(f"go-{self.global_step}").exists():
                time.sleep(0.01)


class Worsening(Gated):
    def on_validation_epoch_end(self):
        self.log("error", float(self.current_epoch))


class KeepsNotes(Gated):
    def on_train_epoch_end(self):
        (folder := Path(self.trainer.checkpoint_callback.dirpath)).mkdir(exist_ok=True)
        with (folder / "epochs.lock").open("a") as file:
            print(self.current_epoch, file=file)

    def on_test_start(self):
        print("Epochs:", *Path(self.trainer.ckpt_path).with_name("epochs.lock").read_text().split())


class Wandering(Gated):
    def on_train_epoch_start(self):
        with contextlib.chdir(".."):
            time.sleep(0.5)


class ReadsBest(Gated):
    def on_train_epoch_start(self):
        if self.trainer.node_rank == 0 and (path := self.trainer.checkpoint_callback.best_model_path):
            self.note(path)

    def on_train_end(self):
        self.note(self.trainer.checkpoint_callback.best_model_path)

    def note(self, path):
        with Path(f"best-{self.global_rank}.txt").open("a") as file:
            print(torch.load(path)["global_step"], file=file)
