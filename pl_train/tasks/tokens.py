"""A text or JSONL file as token sequences."""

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


class _Sequences(Dataset[Tensor]):
    """Reads token sequences from the memory-mapped cache."""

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
    """Cut documents into sequences that overlap by one token. Return their starts and their numbers of targets."""
    lengths = np.diff(ends, prepend=0)
    counts = -(-np.maximum(lengths - 1, 0) // context)
    index_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(ends - lengths, counts) + index_in_document * context
    return starts, np.minimum(context, np.repeat(ends, counts) - starts - 1)


class TokenText(LightningDataModule):
    """Loads a UTF-8 text or JSONL file, tokenized once and cached. Its end is held out for `validate` and `test`.

    Args:
        tokenizer: Its name on the Hugging Face hub, or its folder.
        path: The file, or builtin:python-docs. A .jsonl file has one document on each line.
        context: The maximum sequence length, in tokens. A longer document is split, and nothing is dropped.
        batch_size: Sequences per batch, per device. Defaults to 8 unless `budget` is set.
        budget: Tokens per batch, padding included, per device. Replaces `batch_size`.
        field: The key of a JSONL line that holds its text.
        paragraphs: Take each paragraph of a text file as a document, instead of the whole file.
        val_fraction: The fraction of the sequences that is held out. 1 evaluates on the whole file.
        prompts: The prompts for `predict`. Defaults to the beginnings of eight held-out sequences.
        cache_dir: Where tokens are cached. Defaults to pl-train/tokens in the user's cache folder.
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
            raise ConfigError(f"data.budget ({budget}) cannot hold one sequence of data.context ({context}) tokens.")
        if (paragraphs and is_jsonl(path)) or (field != "text" and not is_jsonl(path)):
            raise ConfigError(f"data.field is for .jsonl files and data.paragraphs for others; data.path is '{path}'.")
        from transformers import AutoTokenizer

        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, tokenizer, "data.tokenizer")
        self.context, self.batch_size, self.budget, self.prompts = context, batch_size or 8, budget, prompts
        # Not in prepare_data, so that a bad line is reported before a run starts and no rank waits in a collective.
        folder = cached_tokens(path, self.tokenizer, field, paragraphs, cache_dir)
        starts, sizes = _cut(np.fromfile(folder / "ends", dtype=END), context)
        split = len(starts) - max(1, round(len(starts) * val_fraction))
        if split < (1 if val_fraction < 1 else 0):
            raise ConfigError(
                f"data.path: '{path}' is too short. It makes {len(starts)} sequence(s) of up to {context} tokens, "
                "and training and validation need one each."
            )
        self._train = _Sequences(folder / "tokens", starts[:split], sizes[:split])
        self._held_out = _Sequences(folder / "tokens", starts[split:], sizes[split:])

    def _loader(self, sequences: _Sequences, train: bool) -> DataLoader:
        if self.budget is not None:
            return budget_loader(sequences, sequences.sizes, self.budget, train=train, collate_fn=pad)
        return DataLoader(sequences, batch_size=self.batch_size, shuffle=train, collate_fn=pad)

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
        sequences = [self._held_out[i] for i in range(0, count, -(-count // 8))]
        return prompt_loader(self.prompts or [self.tokenizer.decode(ids[:-1][:12]) for ids in sequences])
