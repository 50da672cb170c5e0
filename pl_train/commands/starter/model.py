"""A plain LightningModule and its data. Replace them with your own: nothing here needs pl-train."""

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

ARMS = 3


class Net(pl.LightningModule):
    """Classifies which arm of a spiral a point lies on.

    Args:
        width: Units in each hidden layer.
        dropout: The dropout probability.
    """

    # Each argument is a key under model.init_args, checked against its annotation.
    def __init__(self, width: int = 64, dropout: float = 0.0) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, ARMS)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.dropout(self.encoder(points)))

    def _step(self, batch: list[Tensor], stage: str) -> Tensor:
        points, arms = batch
        logits = self(points)
        loss = nn.functional.cross_entropy(logits, arms)
        # Logged values go to metrics.jsonl. The lowest val_loss picks best.ckpt.
        self.log(f"{stage}_loss", loss, prog_bar=True)
        self.log(f"{stage}_accuracy", (logits.argmax(1) == arms).float().mean())
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: list[Tensor]) -> None:
        self._step(batch, "val")

    def test_step(self, batch: list[Tensor]) -> None:
        self._step(batch, "test")

    def predict_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"point": batch[0], "arm": self(batch[0]).argmax(1)}  # one line of predictions.jsonl per sample

    # There is no configure_optimizers, because config.yaml names the optimizer. Either way works.


class Data(pl.LightningDataModule):
    """Generates points on a noisy spiral.

    Args:
        batch_size: Samples per batch, per device.
        size: The number of training samples.
    """

    def __init__(self, batch_size: int = 64, size: int = 4096) -> None:
        super().__init__()
        self.batch_size, self.size = batch_size, size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(spiral(self.size, seed=0), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(spiral(512, seed=1), self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(spiral(512, seed=2), self.batch_size)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()


def spiral(size: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arms = torch.arange(size) % ARMS
    radius = 0.2 + 2 * torch.rand(size, generator=generator)
    angle = 2 * torch.pi * arms / ARMS + 2.5 * radius + 0.3 * torch.randn(size, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arms)
