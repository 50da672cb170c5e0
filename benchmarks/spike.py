"""The run behind docs/spikes.md, with its output and its picture: python benchmarks/spike.py [PICTURE.png]"""

import contextlib
import shlex
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from common import fork, ours, wait
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pl_train.runtime import curves
from pl_train.runtime.run_dir import RunDir

CONFIG = """
model: spike.Net
data: spike.Data
optimizer: {class_path: AdamW, init_args: {lr: 0.003}}
trainer: {max_epochs: 1, log_every_n_steps: 5, accelerator: cpu}
checkpoint: {keep_every: 500}
"""


class Data(pl.LightningDataModule):
    """A regression, in which one sample's features were stored in another unit."""

    def __init__(self, bad_sample: int | None = 31_415) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        features = torch.randn(33_000, 16, generator=generator)
        targets = (features @ torch.randn(16, 4, generator=generator) / 4).tanh().sum(1)
        targets += 0.1 * torch.randn(33_000, generator=generator)
        if bad_sample is not None:
            features[bad_sample] *= 1000
        self.train, self.val = (
            TensorDataset(features[:32_000], targets[:32_000]),
            TensorDataset(features[32_000:], targets[32_000:]),
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, 16, shuffle=True, num_workers=2)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, 100)


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0])[:, 0], batch[1])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.loss(batch))


def command(line: str) -> str:
    print(f"$ pl-train {line}")
    status, output = wait(fork(ours(*shlex.split(line)), Path.cwd())), Path("output.txt")
    print(text := output.read_text())
    output.unlink()
    assert status == 0
    return text


def main(picture: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("config.yaml").write_text(CONFIG)
        command("fit --config config.yaml --run.dir runs/a")
        advice = command("explain --config runs/a").partition("to skip it  pl-train ")[2].strip()
        command(advice.replace("NEW", "runs/b"))
        command("fit --config config.yaml --run.dir runs/c --guard.skip_spikes true")
        command("fit --config config.yaml --run.dir runs/clean --data.bad_sample null")
        runs = {name: curves.curves_of(RunDir(Path("runs", name)).read_metrics()) for name in "ab"}
    figure = Figure(figsize=(8.4, 3), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("train_loss", "grad_norm"), strict=True):
        for name, label, color in (("a", "runs/a", "#ea580c"), ("b", "runs/b, without that step", "#2563eb")):
            curves.draw(axes, runs[name][metric], label=label, color=color, linewidth=0.9)
        curves.style_axes(axes, metric)
        axes.set_title(metric, loc="left")
    figure.axes[0].legend(frameon=False, loc="lower left")
    figure.savefig(picture)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "spike.png").absolute())
