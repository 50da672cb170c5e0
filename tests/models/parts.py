"""Classes with the kinds of arguments that a parser treats differently. Each keeps what it is given."""

import enum
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch
from jsonargparse import lazy_instance
from jsonargparse.typing import Path_fr
from lightning.pytorch.cli import OptimizerCallable


class Kind(enum.Enum):
    plain = 1
    gated = 2


@dataclass
class Window:
    size: int = 3
    steps: list[int] = field(default_factory=lambda: [1])


class Block:
    def __init__(self, depth: int = 1, act: str = "relu"):
        self.given = {"depth": depth, "act": act}


class Deep(Block):
    def __init__(self, heads: int = 2, **options):
        super().__init__(**options)
        self.given["heads"] = heads


DEFAULT_BLOCK = lazy_instance(Block, depth=7)


class Model(pl.LightningModule):
    def __init__(
        self,
        columns: int = 1,
        batch: int = 1,
        rate: float = 0.1,
        name: str = "a",
        label: str | None = None,
        sizes: list[int] = [1, 2],  # noqa: B006
        pair: tuple[int, float] = (1, 2.0),
        options: dict[str, int] = {"k": 1},  # noqa: B006
        schedule: dict | None = None,
        kind: Kind = Kind.plain,
        window: Window | None = None,
        block: Block = DEFAULT_BLOCK,
        blocks: list[Block] | None = None,
        make: OptimizerCallable = torch.optim.SGD,
        vocabulary: Path_fr | None = None,
        anything: Any = None,
    ):
        super().__init__()
        self.given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 2)

    def configure_optimizers(self):
        return self.given["make"](self.parameters())

    def training_step(self, batch):
        return self.layer(batch).sum()

    validation_step = training_step


class Bigger(Model):
    def __init__(self, extra: int = 0, **options):
        super().__init__(**options)
        self.given["extra"] = extra


class Table(pl.LightningDataModule):
    def __init__(self, batch: int = 4, path: str = "rows"):
        super().__init__()
        self.given, self.columns = {"batch": batch, "path": path}, len(path)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1, 2))

    val_dataloader = train_dataloader


class Marker(pl.Callback):
    def __init__(self, mark: int = 0, tags: list[str] | None = None):
        self.given = {"mark": mark, "tags": tags}
