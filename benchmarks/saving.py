"""What validating and saving cost, beside stock Lightning with its defaults: python benchmarks/saving.py [CASE ...]

The two take turns, each run in a process of its own. The clock is the wall's, as a save waits for the disk.
"""

import argparse
import itertools
import operator
import statistics
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from common import fork, ours, stock, wait
from subjects import note, notes
from torch import nn
from torch.utils.data import DataLoader, Dataset

BALLAST = 200_000_000  # floats
SECONDS_A_LARGE_STEP = 1.0  # so that an epoch outlasts the write, as that of a model of this size does


class Batches(Dataset):
    def __init__(self, count: int) -> None:
        self.count, self.batch = count, (torch.randn(32, 32), torch.randint(10, (32,)))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.batch


class Timed(pl.LightningModule):
    """Its validation loss falls in every epoch, so each is a new best."""

    def __init__(self, val_batches: int = 1, ballast: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        self.register_buffer("ballast", torch.ones(ballast))
        self.val_batches = val_batches

    def train_dataloader(self) -> DataLoader:
        return DataLoader(Batches(4), None, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(Batches(self.val_batches * self.trainer.world_size), None)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if len(self.ballast):
            time.sleep(SECONDS_A_LARGE_STEP)
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=self.trainer.world_size > 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        if batch_idx == 0:
            TIMES["epoch"].append(time.perf_counter())

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        if self.trainer.is_last_batch:
            TIMES["trained"].append(time.perf_counter())

    def on_validation_epoch_start(self) -> None:
        TIMES["validation"].append(time.perf_counter())

    def on_validation_epoch_end(self) -> None:
        TIMES["validated"].append(time.perf_counter())

    def on_train_end(self) -> None:
        if self.global_rank:
            return
        epochs = [later - earlier for earlier, later in itertools.pairwise(TIMES["epoch"])]
        first, *pauses = map(operator.sub, TIMES["epoch"][1:], TIMES["trained"])
        validation = statistics.median(map(operator.sub, TIMES["validated"], TIMES["validation"]))
        note(step=validation / self.val_batches, epoch=statistics.mean(epochs[len(epochs) // 10 :]))
        note(pause=statistics.median(pauses), first_pause=first)
        note(weights=sum(each.double().sum().item() for each in self.layers.parameters()))


TIMES: dict[str, list[float]] = {name: [] for name in ("epoch", "trained", "validation", "validated")}
VALIDATION = ["--model.val_batches=1000", "--trainer.max_epochs=3"]
# Each case's title, its measure and its flags.
CASES = {
    "step": ("A tiny validation step", "step", VALIDATION),
    "ranks": ("The same on two ranks", "step", [*VALIDATION, "--trainer.devices=2", "--trainer.strategy=ddp_fork"]),
    "epoch": ("A tiny epoch: four steps, a validation and a save", "epoch", ["--trainer.max_epochs=200"]),
    "pause": ("A validation and an 800 MB save", "pause", [f"--model.ballast={BALLAST}", "--trainer.max_epochs=4"]),
}


def measure(tool, flags: list[str]) -> dict[str, float]:
    common = ["--model=saving.Timed", "--seed_everything=1", "--trainer.accelerator=cpu"]
    with tempfile.TemporaryDirectory() as folder:
        status = wait(fork(tool("fit", *common, "--trainer.num_sanity_val_steps=0", *flags), Path(folder)))
        assert status == 0, Path(folder, "output.txt").read_text()
        return notes(Path(folder))


def seconds_to_copy() -> float:
    source, buffer, times = torch.ones(BALLAST), torch.zeros(BALLAST), []
    for _ in range(5):
        began = time.perf_counter()
        buffer.copy_(source)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compare(title: str, name: str, pairs: list[list[dict[str, float]]]) -> float:
    mine, theirs = ([run[name] for run in runs] for runs in zip(*pairs, strict=True))
    ratios = list(map(operator.truediv, mine, theirs))
    times = "".join(f"{statistics.median(each) * 1e3:12.2f}" for each in (mine, theirs))
    weights = "same" if all(one["weights"] == other["weights"] for one, other in pairs) else "differ"
    print(f"{title:52}{times}{statistics.median(ratios):7.2f} ({min(ratios):.2f}-{max(ratios):.2f})  {weights}")
    return statistics.median(mine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    heading = f"Medians of {options.pairs} pairs"
    print(f"{heading:52}{'pl-train ms':>12}{'stock ms':>12}{'ratio':>7} {'(range)':11}  weights")
    for title, name, flags in (CASES[each] for each in options.cases or CASES):
        pairs = [[measure(tool, flags) for tool in (ours, stock)] for _ in range(options.pairs)]
        seconds = compare(title, name, pairs)
        if name == "pause":
            compare("The first of them", "first_pause", pairs)
            copy = seconds_to_copy()
            print(
                f"Copying 800 MB into a kept buffer takes {copy * 1e3:.0f} ms. The pause is {seconds / copy:.2f} of it."
            )


if __name__ == "__main__":
    main()
