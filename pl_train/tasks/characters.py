"""A text file as windows of characters."""

import math
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pl_train.errors import ConfigError
from pl_train.tasks._checks import at_least, check_val_fraction
from pl_train.tasks._labels import label_ids
from pl_train.tasks._text import loader, open_text, pad, prompt_loader, text_path


class _Windows(Dataset[Tensor]):
    """Cuts text into windows that overlap by one, so each character is a target once. `shift` adds a random offset."""

    def __init__(self, ids: Tensor, context: int, shift: bool) -> None:
        self.ids, self.context, self.shift = ids, context, shift

    def __len__(self) -> int:
        targets = len(self.ids) - 1
        return targets // self.context if self.shift else math.ceil(targets / self.context)

    def __getitem__(self, index: int) -> Tensor:
        start = index * self.context
        if self.shift:
            start += int(torch.randint(min(self.context, len(self.ids) - self.context - start), ()))
        return self.ids[start : start + self.context + 1].long()


class CharText(LightningDataModule):
    """Loads a UTF-8 text file as characters. Its end is held out for `validate` and `test`.

    Args:
        path: The file, or builtin:python-docs for Python's own reference text.
        context: Characters per window.
        batch_size: Windows per batch, per device.
        val_fraction: The fraction that is held out. 1 evaluates on the whole file.
        prompts: The prompts for `predict`. Defaults to eight snippets of the held-out text.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        context: int = 64,
        batch_size: int = 12,
        val_fraction: float = 0.1,
        prompts: list[str] | None = None,
    ) -> None:
        super().__init__()
        at_least(1, "data", context=context, batch_size=batch_size)
        check_val_fraction(val_fraction)
        self.context, self.batch_size, self.prompts = context, batch_size, prompts
        with open_text(text_path(path)) as file:
            text = file.read()
        split = int(len(text) * (1 - val_fraction))
        self._train, self._held_out = text[:split], text[split:]
        if len(self._held_out) < 2 or (val_fraction < 1 and split <= context):
            raise ConfigError(
                f"data.path: '{path}' is too short. Its {len(text)} characters leave {split} to train on and "
                f"{len(self._held_out)} to validate on, but a context of {context} needs {context + 1} and 2."
            )
        self.labels = {"characters": sorted(set(text))}

    def _windows(self, text: str, shift: bool) -> _Windows:
        ids = label_ids(self, "characters", self.labels["characters"], used=text)
        table = np.zeros(ord(max(ids)) + 1, dtype=np.int32)
        table[[ord(character) for character in ids]] = list(ids.values())
        codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
        return _Windows(torch.from_numpy(table[codes]), self.context, shift)

    def train_dataloader(self) -> DataLoader:
        if not self._train:
            raise ConfigError("data.val_fraction is 1, which leaves nothing to train on.")
        windows = self._windows(self._train, shift=True)
        # drop_last keeps one batch shape for torch.compile. Shuffling drops different windows each epoch.
        fills_a_batch = len(windows) >= self.batch_size * (self.trainer.world_size if self.trainer else 1)
        return loader(windows, batch_size=self.batch_size, shuffle=True, drop_last=fills_a_batch, collate_fn=pad)

    def val_dataloader(self) -> DataLoader:
        return loader(self._windows(self._held_out, shift=False), batch_size=self.batch_size, collate_fn=pad)

    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader:
        starts = range(0, len(self._held_out), math.ceil(len(self._held_out) / 8))
        return prompt_loader(self.prompts or [self._held_out[start : start + 24] for start in starts])
