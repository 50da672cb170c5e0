"""Modules that are only configured, never trained."""

from typing import Any

import lightning.pytorch as pl


class A(pl.LightningModule):
    def __init__(
        self,
        width: int = 1,
        rate: float = 0.5,
        name: str = "a",
        options: dict[str, Any] | None = None,
        sizes: list[int] = [1],  # noqa: B006
    ):
        super().__init__()


class B(pl.LightningModule):
    def __init__(self, width: int = 2, depth: int = 3):
        super().__init__()
