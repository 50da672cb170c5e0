"""The module and its callbacks. Arguments that end in `state` or `tally` are specs of state.py."""

import functools

import lightning.pytorch as pl
import torch
from state import keep, use
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics.classification import MulticlassAccuracy

WIDTH = 64  # 8-bit Adam leaves smaller matrices in 32 bits
# With the default eps, Adam turns the rounding of a gradient near zero into a whole step.
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.05),
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-3, weight_decay=0.05),
}
SCHEDULERS = {
    "step": lambda optimizer: {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.7)},
    "cosine": lambda optimizer: {"scheduler": lr_scheduler.CosineAnnealingLR(optimizer, 20), "interval": "step"},
    "lambda": lambda optimizer: {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n), "interval": "step"},
    "plateau": lambda optimizer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1),
        "monitor": "train_loss_epoch",
    },
}


@functools.lru_cache
def fixed_noise(size):
    return torch.rand(size)


class Block(nn.Module):
    def __init__(self, batch_norm, dropout, state=""):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.01) if batch_norm else nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(dropout)
        keep(self, "gain", state)

    def forward(self, hidden):
        gain = 1 + 0.3 * use(self, "gain", hidden.detach().mean()) if self.training else 1
        return hidden + gain * self.dropout(self.norm(self.linear(hidden)).tanh())


class Heads(nn.Module):
    def __init__(self, has_aux):
        super().__init__()
        self.main, self.aux = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 1) if has_aux else None

    def forward(self, hidden):
        return self.main(hidden), self.aux(hidden).square().mean() if self.aux else None


class Net(pl.LightningModule):
    """`habits` names the optional things that it does."""

    def __init__(
        self,
        optimizer: str = "adamw",
        scheduler: str = "",
        dropout: float = 0.0,
        habits: tuple[str, ...] = (),
        step_state: str = "",
        epoch_state: str = "",
        block_state: str = "",
        tally: str = "",
    ):
        super().__init__()
        self.save_hyperparameters()
        self.habits, self.lr, self.shift, self.weight, self.losses = habits, 0.01, 0.0, 1.0, []
        self.automatic_optimization = "manual" not in habits
        self.embedding, self.stem = nn.Embedding(4, WIDTH), nn.Linear(8, WIDTH)
        self.backbone = nn.Sequential(Block("batch_norm" in habits, dropout, block_state))
        self.heads = Heads("unused_head" in habits or "late_head" in habits)
        self.accuracy, self.val_accuracy = (MulticlassAccuracy(4, average="micro") for _ in range(2))
        self.register_buffer("steps", torch.zeros(()), persistent="unsaved_buffer" not in habits)
        if "tied" in habits:
            self.embedding.weight = self.heads.main.weight
        if "thaw" in habits:
            self.stem.requires_grad_(False)
        keep(self, "noise", step_state)
        keep(self, "curriculum", epoch_state)
        keep(self, "seen", tally)

    def forward(self, features, ids):
        return self.heads(self.backbone(self.stem(features) + 0.1 * self.embedding(ids // 4 % 4)))

    def loss(self, features, labels, ids):
        features = features + self.shift + 0.3 * use(self, "noise", features.mean())
        if "cached" in self.habits:
            features = features + fixed_noise(8)
        if "penalty" in self.habits:
            features.requires_grad_()
        logits, aux = self(features, ids)
        loss = self.weight * nn.functional.cross_entropy(logits, labels)
        if "penalty" in self.habits:
            (slope,) = torch.autograd.grad(logits.sum(), features, create_graph=True)
            loss = loss + 0.1 * slope.square().mean()
        if "late_head" in self.habits and self.current_epoch > 0:
            loss = loss + aux
        if "buffer" in self.habits or "unsaved_buffer" in self.habits:
            self.steps += 1
            loss = loss * (1 + self.steps % 3) / 2
        if "accuracy" in self.habits:
            self.accuracy(logits.argmax(1), labels)
            self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)
        if "collects" in self.habits:
            self.losses.append(loss.detach())
        self.log("train_loss", loss, on_epoch=True, sync_dist=True, batch_size=len(ids))
        self.log_statistics("train", features, ids)
        return loss * float("nan") if "nan" in self.habits and self.global_step == 2 else loss

    def log_statistics(self, stage, features, ids):
        if "log_order" in self.habits:  # as per-class metrics are logged, in the order in which a rank meets them
            for column in (0, 1) if ids[0] % 2 else (1, 0):
                value = features[:, column].mean() + 10 * column
                self.log(f"{stage}_column_{column}", value, sync_dist=True, batch_size=len(ids))

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:  # the second accumulates two batches
            optimizer.step()
            optimizer.zero_grad()
        return None

    def second_phase(self, batch, batch_idx):
        return 0.5 * self.loss(*batch)

    def on_train_epoch_start(self):
        if self.curriculum_spec:
            self.weight = 1 + 0.3 * use(self, "curriculum", 1 / (1 + self.current_epoch))
        if "thaw" in self.habits and self.current_epoch == 1:
            self.stem.requires_grad_(True)
        if "second_phase" in self.habits and self.current_epoch >= 1:
            self.training_step = self.second_phase

    def on_train_epoch_end(self):
        if self.losses:
            self.log("mean_loss", torch.stack(self.losses).mean(), sync_dist=True)
            self.losses.clear()
        if self.hparams.scheduler and not self.automatic_optimization:
            self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx):
        features, labels, ids = batch
        logits, _ = self(features, ids)
        self.val_accuracy.update(logits.argmax(1), labels)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels), sync_dist=True, batch_size=len(ids))
        self.log("val_accuracy", self.val_accuracy)
        self.log("val_samples", float(len(ids)), reduce_fx="sum", sync_dist=True)
        self.log_statistics("val", features, ids)
        use(self, "seen", ids)

    def on_validation_epoch_end(self):
        self.log("val_seen", float(use(self, "seen", None)), reduce_fx="sum", sync_dist=True)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        # A fine-tuning callback adds the frozen parameters itself.
        named = [each for each in self.named_parameters() if each[1].requires_grad or "thaw" in self.habits]
        groups = [[parameter for _, parameter in named]]
        if not self.automatic_optimization:
            groups = [[each for name, each in named if ("heads" in name) == is_head] for is_head in (True, False)]
        optimizers = [OPTIMIZERS[self.hparams.optimizer](group, lr=self.lr) for group in groups]
        return optimizers, [SCHEDULERS[self.hparams.scheduler](optimizers[0])] if self.hparams.scheduler else []


class Shifting(pl.Callback):
    """Sets a number of the module at each batch, after each epoch or after each validation."""

    def __init__(self, state: str, when: str):
        self.when = when
        keep(self, "schedule", state)

    def shift(self, when, trainer):
        if when == self.when and not trainer.sanity_checking:
            trainer.lightning_module.shift = 0.3 * use(self, "schedule", 1 / (1 + trainer.global_step))

    def on_train_batch_start(self, trainer, *_):
        self.shift("batch", trainer)

    def on_train_epoch_end(self, trainer, _):
        self.shift("epoch", trainer)

    def on_validation_end(self, trainer, _):
        self.shift("validation", trainer)


class Counting(pl.Callback):
    def __init__(self, tally: str):
        keep(self, "seen", tally)

    def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
        use(self, "seen", batch[2])

    def on_validation_epoch_end(self, trainer, module):
        module.log("val_counted", float(use(self, "seen", None)), reduce_fx="sum", sync_dist=True)

    on_test_batch_end, on_test_epoch_end = on_validation_batch_end, on_validation_epoch_end
