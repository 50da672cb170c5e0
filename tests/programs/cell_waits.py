"""A notebook cell that makes a reference run, and a `run` that waits at step 12 while the file `wait` exists."""

import time
from pathlib import Path

import pl_train
from __main__ import Net, config


class Waits(Net):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 12 and Path("wait").exists():
            print("waiting for the interrupt", flush=True)
            while Path("wait").exists():
                time.sleep(0.01)


pl_train.Run(config, {"model": Waits, "run.dir": "runs/whole"}).fit()
run = pl_train.Run(config, {"model": Waits, "run.dir": "runs/parts"})
