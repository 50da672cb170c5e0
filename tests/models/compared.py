"""Plain modules that go wrong when compiled, and some on which a comparison could leave a trace."""

import functools
import os
import random

import lightning.pytorch as pl
import torch
import toy
from torch import nn
from torch.nn import functional

CALLS = []
LAST = None


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, features):
        return self.layers(features)


class Alternating(Body):
    """Compiled by inductor, its backward pass uses the counter's next value."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, features):
        self.count += 1
        return features + self.layers(features) * (self.count % 2)


class Warming(Body):
    """Compiled code drops the update of a float64 scalar."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, features):
        hidden = self.layers(features) * (self.count / 20).float()
        self.count.add_(1)
        return hidden


@functools.lru_cache
def projection(size):
    return torch.randn(size, size)


class Cached(Body):
    """Dynamo ignores the cache, and draws a new matrix in each step."""

    def forward(self, features):
        return self.layers(features @ projection(8))


class CachedWithDropout(Cached):
    def forward(self, features):
        return functional.dropout(super().forward(features), 0.1, self.training)


class Dropping(Body):
    def __init__(self):
        super().__init__()
        self.layers[1] = nn.LayerNorm(16)

    def forward(self, features):
        return functional.dropout(self.layers(features), 0.1, self.training)


class UnusedHead(Body):
    def __init__(self):
        super().__init__()
        self.aside = nn.Linear(8, 2)

    def forward(self, features):
        return self.layers(features), self.aside(features)


class UnusedRoot(Body):
    """The second output's gradient is NaN, but no loss uses it."""

    def forward(self, features):
        hidden = self.layers(features)
        return hidden, (hidden[:, None] - hidden[None]).square().sum(-1).sqrt().mean()


class Miscompiled(Body):
    """Has the fault that FAULT names, of the size SIZE, when it is compiled."""

    def __init__(self):
        super().__init__()
        self.fault, self.size = os.environ.get("FAULT"), float(os.environ.get("SIZE", 0.01))
        if os.environ.get("FAULT_RANK", os.environ.get("RANK")) != os.environ.get("RANK"):
            self.fault = None
        self.gain, self.spare = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(()), self.fault == "zeros")
        self.register_buffer("total", torch.zeros(1))

    def forward(self, features):
        fault = self.fault if torch.compiler.is_compiling() else None
        if fault == "short batch":
            fault = "gradient" if len(features) < 4 else None
        self.total.fill_(1 + self.size * (fault == "buffer"))
        gain = self.gain.detach() if fault == "absent" else self.gain
        if fault == "gradient":
            gain = gain + self.size * (gain - gain.detach())
        hidden = self.layers(features) * gain * (1 + 10 * self.size * (fault == "output"))
        return hidden + 0 * self.spare if fault == "zeros" else hidden


class Collecting(Body):
    """Changes all that a trial has to undo, in ways that need no new code."""

    def __init__(self):
        super().__init__()
        self.calls, self.recent, self.by_name = torch.zeros(()), [torch.zeros(())], {"sum": torch.zeros(())}
        self.register_buffer("mean", torch.zeros(8))
        self.layers[0] = nn.utils.parametrizations.weight_norm(self.layers[0])
        self.inner = Counter()

    def forward(self, features):
        self.calls = self.calls + 1
        self.mean = 0.9 * self.mean + 0.1 * features.mean(0)
        self.recent[0] = self.recent[0] + 1
        self.by_name["sum"] = self.by_name["sum"] + 1
        scale = random.uniform(0, 1) + 1 / (self.calls + self.recent[0] + self.by_name["sum"] + self.inner())
        return functional.dropout(self.layers(features.mul_(0.5) - self.mean), 0.1, self.training) * scale


class Counter:
    def __init__(self):
        self.count = torch.zeros(())

    def __call__(self):
        self.count = self.count + 1
        return self.count


class Global(Body):
    def forward(self, features):
        global LAST
        LAST = features.mean() if LAST is None else LAST + 1
        return self.layers(features) / LAST


class Net(pl.LightningModule):
    """With `reads_step`, only its submodules can be compiled."""

    def __init__(self, body: str = "Body", reads_step: bool = False):
        super().__init__()
        self.body, self.head, self.reads_step = globals()[body](), nn.Linear(8, toy.CLASSES), reads_step

    def loss(self, batch):
        hidden = self.body(batch[0])
        return functional.cross_entropy(self.head(hidden[0] if isinstance(hidden, tuple) else hidden), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        if self.reads_step:
            self.log("at", float(self.global_step))
        return loss

    def on_train_batch_start(self, *_):
        toy.reach("step")

    def on_train_epoch_end(self):
        self.log("calls", float(len(CALLS)), sync_dist=True)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1)


class Swapping(Net):
    def second_phase(self, batch):
        return 3 * self.loss(batch)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.training_step = self.second_phase


class Penalised(Net):
    """Has a gradient penalty from the epoch `first`."""

    def __init__(self, first: int):
        super().__init__()
        self.first, self.has_penalty = first, False

    def on_train_epoch_start(self):
        self.has_penalty = self.current_epoch >= self.first

    def training_step(self, batch):
        features = batch[0].requires_grad_(self.has_penalty)
        loss = self.loss((features, batch[1]))
        if self.has_penalty:
            (slope,) = torch.autograd.grad(loss, features, create_graph=True)
            loss = loss + slope.square().sum()
        return loss


class Watched(pl.Callback):
    """Counts the calls of a hook on a gradient."""

    def on_train_start(self, trainer, pl_module):
        pl_module.body.layers[3].bias.register_hook(lambda gradient: CALLS.append(1))
