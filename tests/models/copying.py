"""Modules and callbacks that keep a copy of the weights, or write to frozen ones."""

import copy

import lightning.pytorch as pl
import torch
import toy
from torch import Tensor


def lerp(average: Tensor, current: Tensor, count: Tensor) -> Tensor:
    return average.lerp(current, 0.1)


class OwnAverage(pl.Callback):
    """Validates with an average of its own, which it starts in `hook`."""

    def __init__(self, hook: str = "on_fit_start"):
        self.hook = hook

    def setup(self, trainer, module, stage):
        if self.hook == "setup":
            self.average = copy.deepcopy(module.state_dict())

    def on_fit_start(self, trainer, module):
        if self.hook == "on_fit_start":
            self.average = copy.deepcopy(module.state_dict())

    def on_train_batch_end(self, trainer, module, *_):
        for name, weight in module.state_dict().items():
            self.average[name].lerp_(weight, 0.3)

    def on_validation_start(self, trainer, module):
        self.held = copy.deepcopy(module.state_dict())
        module.load_state_dict(self.average)

    def on_validation_end(self, trainer, module):
        module.load_state_dict(self.held)


class SelfAveraging(toy.Net):
    """The same, in the module's hooks."""

    def on_fit_start(self):
        self.average = copy.deepcopy(self.state_dict())

    def on_train_batch_end(self, *_):
        OwnAverage.on_train_batch_end(self, None, self)

    def on_validation_start(self):
        OwnAverage.on_validation_start(self, None, self)

    def on_validation_end(self):
        OwnAverage.on_validation_end(self, None, self)


class Halving(pl.Callback):
    def on_train_end(self, trainer, module):
        module.head.weight.data /= 2


class FreezingLater(toy.Net):
    def on_train_epoch_start(self):
        self.head.requires_grad_(self.current_epoch == 0)


class Momentum(toy.Net):
    """Has a teacher that follows the head."""

    def __init__(self, assigns: bool = False):
        super().__init__()
        self.assigns, self.teacher = assigns, copy.deepcopy(self.head).requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for teacher, student in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
            if self.assigns:
                teacher.data = 0.9 * teacher.data + 0.1 * student.data
            else:
                teacher.data.copy_(0.9 * teacher.data + 0.1 * student.data)


class WithBackbone(toy.Net):
    @property
    def backbone(self):
        return self.blocks

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, weight_decay=0.01)


class Shrinking(toy.Net):
    def __init__(self, hook: str = "on_validation_end"):
        super().__init__()
        self.hook = hook

    def on_validation_epoch_end(self):
        self.head.weight.data /= 1 + (self.hook == "on_validation_epoch_end")

    def on_validation_end(self):
        self.head.weight.data /= 1 + (self.hook == "on_validation_end")


class Renaming(toy.Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["old_head"] = checkpoint["state_dict"].pop("head.weight")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["head.weight"] = checkpoint["state_dict"].pop("old_head")


class Normed(toy.Net):
    def __init__(self):
        super().__init__()
        torch.nn.utils.weight_norm(self.head)


class GivenHead(toy.Net):
    def __init__(self, head: torch.nn.Module):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.head = head


class HoldsAveragedModel(toy.Net):
    def __init__(self):
        super().__init__()
        self.average = torch.optim.swa_utils.AveragedModel(self.head).requires_grad_(False)

    def on_train_batch_end(self, *_):
        self.average.update_parameters(self.head)


class Codebook(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5000, 16))

    def forward(self, hidden):
        nearest = torch.cdist(hidden.detach(), self.codes).argmin(1)
        codes = self.codes[nearest]
        if self.training:
            self.codes.data[nearest] = 0.5 * (codes + hidden.detach())
        return hidden * codes


class Quantizing(toy.Net):
    def __init__(self, bad_steps: list[int] | None = None):
        super().__init__(bad_steps=bad_steps)
        self.blocks.append(Codebook())


class Preloaded(toy.Net):
    def __init__(self, path: str):
        super().__init__()
        self.load_state_dict(torch.load(path)["state_dict"])
