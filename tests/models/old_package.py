import pytorch_lightning as pl
import torch
from lightning.pytorch import Callback
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.utilities.rank_zero import rank_zero_only


class Net(pl.LightningModule):
    def __init__(self, rate: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(3, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(48.0).reshape(16, 3).sin(), 4, shuffle=True)

    def training_step(self, rows):
        return (self.layer(rows) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)

    @rank_zero_only
    def on_train_end(self):
        torch.save(self.state_dict(), "final.pt")


class New(Callback):
    def on_train_end(self, trainer, pl_module):
        print("mixed", isinstance(trainer, pl.Trainer))


if __name__ == "__main__":
    LightningCLI(Net)
