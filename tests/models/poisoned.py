"""A regression whose dataset holds one bad sample, as a user would write it."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, default_collate, random_split
from toy import reach

TRUTH = torch.linspace(-1, 1, 8)


class Readings(Dataset):
    def __init__(self, size, bad=None, factor=1.0):
        self.features = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))
        self.bad, self.factor = bad, factor

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        features = self.features[index]
        target = features @ TRUTH + 0.1 * torch.randn(())
        return features * (self.factor if index == self.bad else 1), target, index


class Data(pl.LightningDataModule):
    def __init__(self, bad: int | None = None, factor: str = "300", workers: int = 0, split: bool = False):
        super().__init__()
        self.train, self.workers = Readings(640, bad, float(factor)), workers
        if split:
            self.train = random_split(self.train, [600, 40], torch.Generator().manual_seed(0))[0]

    def train_dataloader(self):
        return DataLoader(self.train, 8, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Readings(64), 16)


class Root(nn.Module):
    """Finite at 0, where its gradient is not."""

    def forward(self, hidden, is_zero):
        return hidden + (hidden * 0).sqrt() if is_zero else hidden


class Net(pl.LightningModule):
    def __init__(self, root_at: int = -1, norm: bool = False):
        super().__init__()
        self.root_at = root_at
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16) if norm else nn.Identity(), nn.ReLU())
        self.root, self.head = Root(), nn.Linear(16, 1)

    def loss(self, batch):
        hidden = self.root(
            self.body(batch[0]), self.training and self.root_at >= 0 and self.global_step == self.root_at
        )
        return nn.functional.mse_loss(self.head(hidden)[:, 0], batch[1])

    def training_step(self, batch, batch_idx):
        reach("step")
        self.log("train_loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.03, momentum=0.5)


class Recomputing(Net):
    def loss(self, batch):
        hidden = checkpoint(self.body, batch[0], use_reentrant=False)
        return nn.functional.mse_loss(self.head(hidden)[:, 0], batch[1])


class Raising(Net):
    def loss(self, batch):
        mean = self.head(self.body(batch[0]))[:, 0]
        return -torch.distributions.Normal(mean, 1, validate_args=True).log_prob(batch[1]).mean()


class Accumulating(Net):
    """By hand, over four batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / 4)
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Exporting(Net):
    def __init__(self, output_dir: str):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_end(self, *_):
        Path(self.hparams.output_dir).mkdir(exist_ok=True)
        Path(self.hparams.output_dir, "latest.txt").write_text(str(self.global_step))


class Sorted(Data):
    def train_dataloader(self):
        return DataLoader(self.train, 8, collate_fn=lambda samples: default_collate(samples[::-1]))


class Scripted(Net):
    def __init__(self):
        super().__init__(norm=True)
        self.body = torch.jit.script(self.body)
