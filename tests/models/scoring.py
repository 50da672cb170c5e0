"""Modules whose best weights are easy to get wrong."""

import lightning.pytorch as pl
import torch
import torchmetrics
import toy


class Scripted(toy.Net):
    """Logs `values[epoch]` under each of `names`."""

    def __init__(self, names: list[str], values: tuple[float, ...] = (0.2, 0.9, 0.5), as_metric: bool = False):
        super().__init__()
        self.names, self.values = names, values
        self.quality = Quality() if as_metric else None

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        value = self.values[min(self.current_epoch, len(self.values) - 1)]
        if self.quality is not None:
            self.quality.update(value)
        self.log_dict(dict.fromkeys(self.names, value if self.quality is None else self.quality), batch_size=1)


class Quality(torchmetrics.MeanMetric):
    higher_is_better = True


class TwoLoaders(toy.Data):
    def val_dataloader(self):
        return [super().val_dataloader(), super().val_dataloader()]


class Exchanges(toy.Net):
    """Validates with an average, which it keeps in a buffer and exchanges with the weight."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", self.head.weight.detach().clone())

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.head.weight.detach(), 0.1)

    def exchange(self):
        held = self.average.clone()
        self.average.copy_(self.head.weight.data)
        self.head.weight.data.copy_(held)

    on_validation_start = on_validation_end = exchange


class Halves(pl.Callback):
    """Validates with other weights, and keeps nothing in the checkpoint."""

    def on_validation_epoch_start(self, trainer, pl_module):
        pl_module.head.weight.data *= 0.5

    def on_validation_epoch_end(self, trainer, pl_module):
        pl_module.head.weight.data *= 2


class ShrinksAfter(pl.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.head.weight.data *= 0.7


class Restless(toy.Net):
    """Its validation changes all that it can reach, and its training depends on that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(()))

    def training_step(self, batch):
        return super().training_step(batch) * (1 + self.passes)

    def on_validation_epoch_end(self):
        self.passes += torch.rand(())
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.trainer.save_checkpoint(f"own/{self.global_step}.ckpt")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            torch.save(self.state_dict(), f"own/{self.global_step}.ckpt")

    def on_train_end(self):
        print("at the end", float(self.passes), float(torch.rand(())), float(self.trainer.callback_metrics["val_loss"]))


class Seldom(toy.Net):
    def validation_step(self, batch):
        if self.current_epoch != 1:
            super().validation_step(batch)


class StartsLate(toy.ByHand):
    def training_step(self, batch, batch_idx):
        self.manual_backward(toy.Net.training_step(self, batch))
        for optimizer in self.optimizers()[: 1 + (self.current_epoch == 2)]:
            optimizer.step()
            optimizer.zero_grad()


class Explodes(toy.Net):
    """The update of step `at` leaves weights that are finite, but give no finite loss."""

    def __init__(self, at: int):
        super().__init__()
        self.at = at

    def on_train_batch_end(self, *_):
        if self.global_step == self.at:
            for parameter in self.parameters():
                parameter.data *= 1e30


class Unfreezes(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.blocks)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.blocks, optimizer)


class Tunable(toy.Net):
    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)


class Records(toy.Net):
    """Writes down its training samples and its noise."""

    def training_step(self, batch):
        noise, features = float(torch.rand(())), float(batch[0].sum())
        self.log_dict({"first": float(batch[2][0]), "noise": noise, "features": features, "ids": float(batch[2].sum())})
        return super().training_step(batch)
