"""A text or JSONL file as pieces of tokens."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pl_train.data import budget_loader
from pl_train.errors import ConfigError, require_extra
from pl_train.tasks._checks import at_least, check_val_fraction
from pl_train.tasks._pretrained import load_pretrained
from pl_train.tasks._text import pad, prompt_loader, text_path
from pl_train.tasks._token_cache import END, TOKEN, cached_tokens, is_jsonl


class _Pieces(Dataset[Tensor]):
    def __init__(self, file: Path, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.file, self.starts, self.sizes = file, starts, sizes

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.file, dtype=TOKEN, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map would copy the whole corpus into each spawned process.
        return {name: value for name, value in vars(self).items() if name != "tokens"}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Tensor:
        start = self.starts[index]
        return torch.from_numpy(self.tokens[start : start + self.sizes[index] + 1].astype(np.int64))


def _cut(ends: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each piece starts, and how many targets it has. A document's pieces overlap by one token."""
    lengths = np.diff(ends, prepend=0)
    counts = -(-np.maximum(lengths - 1, 0) // context)
    place_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(ends - lengths, counts) + place_in_document * context
    return starts, np.minimum(context, np.repeat(ends, counts) - starts - 1)


class TokenText(LightningDataModule):
    """A UTF-8 text or JSONL file, tokenized once and cached. Its end is held out for `validate` and `test`.

    Args:
        tokenizer: Its name on the Hugging Face hub, or its folder.
        path: The file, or builtin:python-docs. A .jsonl file has one document on each line.
        context: The most tokens in a piece. A longer document is cut into several, and nothing is dropped.
        batch_size: Pieces in a batch, on each device. 8 unless there is a `budget`.
        budget: Tokens in a batch, padding included, on each device; in place of `batch_size`.
        field: The key of a JSONL line that holds its text.
        paragraphs: Take each paragraph of a text file as a document, instead of the whole file.
        val_fraction: The share of the pieces that is held out. 1 evaluates on the whole file.
        prompts: What `predict` continues. By default, the beginnings of eight held-out pieces.
        cache_dir: Where tokens are kept. By default, pl-train/tokens in the user's cache folder.
    """

    def __init__(
        self,
        tokenizer: str,
        path: str | Path | None = None,
        context: int = 128,
        batch_size: int | None = None,
        budget: int | None = None,
        field: str = "text",
        paragraphs: bool = False,
        val_fraction: float = 0.1,
        prompts: list[str] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        super().__init__()
        require_extra("transformers", "hf", "TokenText")
        path = text_path(path)
        at_least(1, "data", context=context, batch_size=batch_size, budget=budget)
        check_val_fraction(val_fraction)
        if budget is not None and batch_size is not None:
            raise ConfigError("Give data.batch_size or data.budget, and set the other to null.")
        if budget is not None and budget < context:
            raise ConfigError(f"data.budget ({budget}) cannot hold one piece of data.context ({context}) tokens.")
        if (paragraphs and is_jsonl(path)) or (field != "text" and not is_jsonl(path)):
            raise ConfigError(f"data.field is for .jsonl files and data.paragraphs for others; data.path is '{path}'.")
        from transformers import AutoTokenizer

        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, tokenizer, "data.tokenizer")
        self.context, self.batch_size, self.budget, self.prompts = context, batch_size or 8, budget, prompts
        # Here rather than in prepare_data: a bad line is told before a run starts, and no rank waits in a collective.
        folder = cached_tokens(path, self.tokenizer, field, paragraphs, cache_dir)
        starts, sizes = _cut(np.fromfile(folder / "ends", dtype=END), context)
        split = len(starts) - max(1, round(len(starts) * val_fraction))
        if split < (1 if val_fraction < 1 else 0):
            raise ConfigError(
                f"data.path: '{path}' is too short. It makes {len(starts)} piece(s) of up to {context} tokens, "
                "and training and validation need one each."
            )
        self._train = _Pieces(folder / "tokens", starts[:split], sizes[:split])
        self._held_out = _Pieces(folder / "tokens", starts[split:], sizes[split:])

    def _loader(self, pieces: _Pieces, train: bool) -> DataLoader:
        if self.budget is not None:
            return budget_loader(pieces, pieces.sizes, self.budget, train=train, collate_fn=pad)
        return DataLoader(pieces, batch_size=self.batch_size, shuffle=train, collate_fn=pad)

    def train_dataloader(self) -> DataLoader:
        if not len(self._train):
            raise ConfigError("data.val_fraction is 1, which leaves nothing to train on.")
        return self._loader(self._train, train=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self._held_out, train=False)

    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader:
        count = len(self._held_out)
        pieces = [self._held_out[at] for at in range(0, count, -(-count // 8))]
        return prompt_loader(self.prompts or [self.tokenizer.decode(piece[:-1][:12]) for piece in pieces])
