"""Modules for the tests of bitsandbytes."""

import torch
import toy
from torch import nn
from torch.nn import Embedding
from torch.optim import Adam


class Doubling(Embedding):
    def forward(self, index):
        return 2 * super().forward(index)


class Tied(toy.Net):
    def __init__(self, subclass: bool = False):
        super().__init__(width=64)
        self.extra = (Doubling if subclass else Embedding)(100, 64, padding_idx=3)

    def configure_model(self):
        self.late = Embedding(100, 64)
        self.out = nn.Linear(64, 100, bias=False)
        self.out.weight = self.late.weight

    def forward(self, features, index):
        return super().forward(features, index) + self.out(self.extra(index) + self.late(index))[:, :4] / 100

    def on_train_end(self):
        print("kinds", [type(each).__module__.split(".")[0] for each in (self.embedding, self.extra, self.late)])
        print("tied", self.out.weight is self.late.weight)

    def configure_optimizers(self):
        rest = [each for name, each in self.named_parameters() if not name.startswith("blocks")]
        optimizer = Adam(
            [{"params": self.blocks.parameters(), "lr": 0.002, "betas": (0.8, 0.9)}, {"params": rest}],
            lr=0.01,
            weight_decay=0.1,
        )
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Loaded(toy.Net):
    def __init__(self):
        super().__init__()
        self.load_state_dict(toy.Net().state_dict())


class NoTable(toy.Net):
    def __init__(self):
        super().__init__()
        del self.embedding


class Plain(toy.Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Hub(toy.Net):
    def __init__(self):
        super().__init__()
        import transformers

        self.gpt = transformers.AutoModelForCausalLM.from_pretrained("tiny")

    def training_step(self, batch):
        loss = self.gpt(batch[2][None], labels=batch[2][None]).loss
        self.log("train_loss", loss)
        self.log("dropout_is_on", float(self.gpt.training))
        return loss
