"""Plain modules for the tests of CUDA graphs: one that can be replayed, and many ways to prevent that."""

import dataclasses
import itertools
import logging
import random
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
import toy
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

GAIN = 1.0
SEEN = []


class Body(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Tanh(), nn.Dropout(0.1))
        self.last = nn.Linear(512, 8)

    def forward(self, features):
        return self.last(self.layers(features)) * self.gain * GAIN


class Net(pl.LightningModule):
    """Its learning rates are powers of two, which are the same in 32 bits as in 64."""

    def __init__(self, width: int = 8):
        super().__init__()
        self.hparams.width = width
        self.body, self.head = Body(), nn.Linear(width, toy.CLASSES)

    def forward(self, features):
        return self.head(self.body(features))

    def loss(self, batch, batch_idx=None):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.log("train_loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", Net.loss(self, batch))

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "lr": 2**-5}]
        optimizer = torch.optim.AdamW(groups, 2**-7)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Flat(pl.LightningModule):
    """No submodule is worth compiling by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.aside = nn.Linear(8, 16), nn.Linear(16, toy.CLASSES), nn.Linear(8, 2)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.second(self.first(batch[0]).tanh()), batch[1])
        changing = loss.detach().clone()
        self.log("train_loss", loss, on_epoch=True)
        self.log_dict({"changed_later": changing, "number": 3.0})
        changing += 1
        aside = self.aside(batch[0])  # which gets no gradient, and so no decay
        return {"loss": loss, "changing": changing, "more": [aside, (aside - aside).sqrt()]}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3, weight_decay=0.1)


class Killable(pl.Callback):
    def on_train_batch_start(self, *_):
        toy.reach("step")


class Listening(pl.Callback, TorchFunctionMode):
    """Says when a tensor's value is read, which on a GPU makes the host wait."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batch_idx = batch_idx
        if batch_idx == 4:
            self.__enter__()

    def on_train_epoch_end(self, *_):
        self.__exit__(None, None, None)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"):
            print(f"read in batch {self.batch_idx}")
        return function(*args, **kwargs or {})


class Poisoning(pl.Callback):
    def __init__(self, batches: list[int]):
        self.batches = batches

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx in self.batches and trainer.global_rank == trainer.world_size - 1:
            batch[0].fill_(float("nan"))


class Chatty(Net):
    """Logs in many ways, keeps metrics, and returns more than its loss."""

    def __init__(self):
        super().__init__()
        accuracy = torchmetrics.classification.MulticlassAccuracy(toy.CLASSES)
        self.accuracy, self.val_accuracy, self.losses = accuracy, accuracy.clone(), torchmetrics.CatMetric()
        self.scores = torchmetrics.MetricCollection({"f1": torchmetrics.classification.MulticlassF1Score(toy.CLASSES)})
        self.val_outputs = []

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = functional.cross_entropy(logits, batch[1]) * self.trainer.world_size
        self.log("step_accuracy", self.accuracy(logits, batch[1]))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log_dict(self.scores(logits, batch[1]))
        self.losses.update(loss.detach())
        changing = loss.detach().clone()
        self.log_dict({"changed_later": changing, "number": 3.0, "index": batch_idx}, sync_dist=True)
        changing += 1
        return {"loss": loss, "logits": logits.detach(), "kind": "train"}

    def on_train_epoch_end(self):
        self.log("all_losses", self.losses.compute().sum())

    def on_validation_epoch_start(self):
        self.val_outputs = []

    def validation_step(self, batch):
        self.val_outputs.append(self.val_accuracy(self(batch[0]), batch[1]))
        self.log("val_accuracy", self.val_accuracy)

    def on_validation_epoch_end(self):
        self.val_outputs.clear()


class Collecting(pl.Callback):
    """Keeps the steps' outputs until the epoch ends, and reads the gradients after each."""

    def on_train_epoch_start(self, trainer, pl_module):
        self.outputs = []

    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        self.outputs.append(outputs)
        pl_module.log("gradient", pl_module.head.weight.grad.sum())

    def on_train_epoch_end(self, trainer, pl_module):
        assert {each["kind"] for each in self.outputs} == {"train"}
        pl_module.log("collected", sum(each["loss"] + each["logits"].sum() for each in self.outputs))


@dataclasses.dataclass
class Options:
    weights: list


def counter():
    count = 0

    def count_up():
        nonlocal count
        count += 1
        return count

    return count_up


def counted(module):
    module.calls += 1
    return module.calls


def noted(value):
    SEEN.append(value)
    return len(SEEN)


def swallowed(read):
    try:
        return read()
    except Exception:
        return 1


def ramped(module, hidden):
    hidden.register_hook(lambda gradient: gradient * module.global_step)
    return hidden


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, factor):
        ctx.factor = factor
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor(), None


def summed(value):
    torch.distributed.all_reduce(value)
    return value


def halved(batch):
    batch[0] = batch[0] / 2
    return 1


# What each multiplies the loss by.
HABITS = {
    "global_step": lambda self, batch, batch_idx: 1 + self.global_step % 3,
    "current_epoch": lambda self, batch, batch_idx: 1 + self.current_epoch,
    "the rate": lambda self, batch, batch_idx: self.optimizers().param_groups[0]["lr"] * 100,
    "batch_idx": lambda self, batch, batch_idx: 1 + batch_idx % 2,
    "batch_idx, late": lambda self, batch, batch_idx: 3 if batch_idx == 9 else 1,
    "batch_idx, guarded": lambda self, batch, batch_idx: swallowed(lambda: [1, 2, 3][min(2, batch_idx % 4)]),
    "batch_idx in torch": lambda self, batch, batch_idx: torch.ones((), device=self.device).add(batch_idx),
    "random": lambda self, batch, batch_idx: random.random(),
    "numpy": lambda self, batch, batch_idx: np.random.rand(),
    "own generator": lambda self, batch, batch_idx: self.generator.random(),
    "tensor's hook": lambda self, batch, batch_idx: ramped(self, self.head.bias * 1).sum(),
    "draw in backward": lambda self, batch, batch_idx: Backward.apply(self.head.bias, np.random.rand).sum(),
    "read in backward": lambda self, batch, batch_idx: Backward.apply(self.head.bias, lambda: self.global_step).sum(),
    "CPU generator": lambda self, batch, batch_idx: 1 + float(torch.rand(())),
    "copy from the CPU": lambda self, batch, batch_idx: torch.tensor([2.0], device=self.device)[0],
    "new generator": lambda self, batch, batch_idx: 1 + 0 * np.random.default_rng().random(),
    "attribute": lambda self, batch, batch_idx: counted(self),
    "closure": lambda self, batch, batch_idx: self.count_up(),
    "global list": lambda self, batch, batch_idx: noted(1),
    "array": lambda self, batch, batch_idx: float(np.add(self.array, 1, out=self.array)[0]),
    "iterator": lambda self, batch, batch_idx: next(self.cycle),
    "branch": lambda self, batch, batch_idx: 2 if batch[0][0, 0] > 0.5 else 1,
    "item": lambda self, batch, batch_idx: batch[1].sum().item(),
    "mask": lambda self, batch, batch_idx: batch[0][batch[0] > 0].mean(),
    "metric": lambda self, batch, batch_idx: 1 + self.mean(batch[0]),
    "metric's total": lambda self, batch, batch_idx: (self.mean.update(batch[0]) and 1) or 1 + self.mean.compute(),
    "gradient": lambda self, batch, batch_idx: 1 if self.head.bias.grad is None else 1 + self.head.bias.grad[0],
    "clock": lambda self, batch, batch_idx: 1 + 0 * time.time(),
    "file": lambda self, batch, batch_idx: Path("notes").write_text("a"),
    "print": lambda self, batch, batch_idx: print(end="") or 1,
    "logging": lambda self, batch, batch_idx: logging.getLogger("user").warning("") or 1,
    "recomputing": lambda self, batch, batch_idx: checkpoint(self, batch[0], use_reentrant=False).square().mean(),
    "batch": lambda self, batch, batch_idx: halved(batch),
    "ranks": lambda self, batch, batch_idx: summed(batch[0].abs().mean()),
    "listed parameter": lambda self, batch, batch_idx: self.listed[0].square().sum(),
}


class Habit(Net):
    def __init__(self, habit: str):
        super().__init__()
        self.habit, self.calls, self.count_up, self.array = habit, 0, counter(), np.zeros(1)
        self.generator, self.cycle = np.random.default_rng(0), itertools.cycle([1, 2, 3])
        self.mean, self.listed = torchmetrics.MeanMetric(), [self.head.bias]

    def loss(self, batch, batch_idx):
        return HABITS[self.habit](self, batch, batch_idx) * super().loss(batch)


def set_global(module):
    global GAIN
    GAIN = 2.0


def replace_head(module):
    module.head.weight.data = module.head.weight.data / 2


def reset_state(module):
    module.trainer.optimizers[0].state.clear()


# What each does to the module, once, between two steps.
CHANGES = {
    "attribute": lambda self: setattr(self, "scale", 3.0),
    "submodule's attribute": lambda self: setattr(self.body.layers[3], "p", 0.5),
    "class attribute": lambda self: setattr(Body, "gain", 2.0),
    "hyperparameter": lambda self: self.hparams.update(width=3),
    "nested item": lambda self: self.options.weights.__setitem__(0, 4.0),
    "array": lambda self: self.array.fill(2),
    "dataset's attribute": lambda self: setattr(self.points, "size", 2),
    "global": set_global,
    "training_step": lambda self: setattr(self, "training_step", lambda batch, batch_idx: 2 * self.loss(batch, 0)),
    "eval mode": lambda self: self.body.eval(),
    "freezing": lambda self: self.body.last.requires_grad_(False),
    "new tensor": lambda self: setattr(self, "offset", self.offset + 1),
    "new memory": replace_head,
    "new submodule": lambda self: self.body.layers.__setitem__(2, nn.ReLU()),
    "optimizer's state": reset_state,
    "weight decay": lambda self: self.trainer.optimizers[0].param_groups[0].update(weight_decay=5.0),
    "clipping": lambda self: setattr(self.trainer, "gradient_clip_val", 0.01),
    "accumulation": lambda self: setattr(self.trainer, "accumulate_grad_batches", 2),
    "optimizer's hook": lambda self: self.trainer.optimizers[0].register_step_post_hook(lambda *_: halve(self)),
    "forward hook": lambda self: self.head.register_forward_hook(lambda layer, inputs, output: output * noted(1)),
    "gradient hook": lambda self: self.head.bias.register_hook(lambda gradient: gradient * noted(1)),
    "global hook": lambda self: nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 0.9),
    "tensor in place": lambda self: self.offset.add_(1),
}


def halve(module):
    module.head.bias.data.mul_(1 - 1 / (1 + module.global_step))


class Changing(Net):
    def __init__(self, change: str):
        super().__init__()
        self.change, self.scale, self.options, self.array = change, 1.0, Options([1.0]), np.ones(1)
        self.register_buffer("offset", torch.ones(()))
        self.points = toy.Points(1)

    def loss(self, batch, batch_idx):
        factor = self.scale * self.options.weights[0] * self.hparams.width * self.points.size
        factor *= float(self.array[0]) if self.change == "array" else 1
        return super().loss(batch) * factor * self.offset

    def on_train_batch_start(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (1, 2):
            CHANGES[self.change](self)


class Annealed(Changing):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1 / (1 + self.global_step)


class Named(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [*batch, f"batch {self.global_step}"]


class Averaging(Net):
    """The metric keeps its latest value, and with that the step's nodes of autograd."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss)
        self.log("mean", self.mean)
        return loss


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(8, 8)

    def forward(self, features):
        return super().forward(self.memory(features)[0])


class Backing(Net):
    def backward(self, loss):
        (loss * self.global_step).backward()


@dataclasses.dataclass
class Example:
    features: torch.Tensor
    more: dict


class Structured(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return Example(batch[0], {"labels": batch[1], "again": batch[0]}) if self.training else batch

    def loss(self, batch, batch_idx):
        return super().loss([batch.features + batch.more["again"], batch.more["labels"]])


class Norming(Net):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.head.weight.grad.norm().item() + self.global_step)


class Zeroing(Net):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class Twice(pl.Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step % 5 == 0:
            last = list(pl_module.parameters())[1]
            pl_module.log("peek", torch.autograd.grad(loss, last, retain_graph=True)[0].norm())


class Cycling(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.CyclicLR(optimizer, 2**-7, 2**-7, step_size_up=5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Partly(Net):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), 2**-7)
