"""A text, JSONL or JSON file as token sequences."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pl_train.data import budget_loader
from pl_train.errors import ConfigError, require_extra
from pl_train.tasks._chat import prompt_ids
from pl_train.tasks._checks import at_least, check_val_fraction
from pl_train.tasks._pretrained import load_pretrained
from pl_train.tasks._records import BadRecord, messages_in
from pl_train.tasks._text import loader, pad, pad_examples, prompt_loader, text_path
from pl_train.tasks._token_cache import END, TOKEN, cached_tokens, is_jsonl

VAL_FRACTION = 0.1


class _Sequences(Dataset[Any]):
    """Reads token sequences from the memory-mapped cache."""

    def __init__(self, file: Path, starts: np.ndarray, sizes: np.ndarray) -> None:
        self.file, self.starts, self.sizes = file, starts, sizes

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.file, dtype=TOKEN, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        # Pickling a memory map would copy the whole corpus into each spawned process.
        return {name: value for name, value in vars(self).items() if name not in ("tokens", "targets")}

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Any:
        start = self.starts[index]
        return torch.from_numpy(self.tokens[start : start + self.sizes[index] + 1].astype(np.int64))


class _Examples(_Sequences):
    """Reads examples with answers: each one's tokens, and which of them are targets."""

    @cached_property
    def targets(self) -> np.ndarray:
        return np.memmap(self.file.with_name("targets"), dtype=bool, mode="r")

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        ids, start = super().__getitem__(index), self.starts[index]
        return ids, torch.from_numpy(self.targets[start : start + len(ids)].copy())


def _cut(ends: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut documents into sequences that overlap by one token. Return their starts and their numbers of targets."""
    lengths = np.diff(ends, prepend=0)
    counts = -(-np.maximum(lengths - 1, 0) // context)
    index_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(ends - lengths, counts) + index_in_document * context
    return starts, np.minimum(context, np.repeat(ends, counts) - starts - 1)


class TokenText(LightningDataModule):
    """Loads a UTF-8 text, JSONL or JSON file, tokenized once and cached. Its end is held out for `validate` and `test`.

    Args:
        tokenizer: Its name on the Hugging Face hub, or its folder.
        path: The file, or builtin:python-docs. A JSON record has `text`, `messages`, or `prompt` and `completion`.
        context: The maximum sequence length, in tokens. A longer text is split. A longer example with an answer is
            left out, and the run says so.
        batch_size: Sequences per batch, per device. Defaults to 8 unless `budget` is set.
        budget: Tokens per batch, padding included, per device. Replaces `batch_size`.
        field: The key of a record that holds its text or its messages.
        paragraphs: Take each paragraph of a text file as a document, instead of the whole file.
        val_fraction: The fraction of the sequences that is held out. 1 evaluates on the whole file.
        prompts: The prompts for `predict`. With chat data, each is a user's message or a list of messages. Defaults
            to eight from the held-out data.
        cache_dir: Where tokens are cached. Defaults to pl-train/tokens in the user's cache folder.
        val_path: A file to validate and test on. All of `path` is then trained on.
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
        val_fraction: float = VAL_FRACTION,
        prompts: list[str | list[dict[str, Any]]] | None = None,
        cache_dir: str | Path | None = None,
        val_path: str | Path | None = None,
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
        if val_path is not None and val_fraction != VAL_FRACTION:
            raise ConfigError(
                "data.val_fraction has no effect with data.val_path. Set that to null, or leave this out."
            )
        from transformers import AutoTokenizer

        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, tokenizer, "data.tokenizer")
        self.context, self.batch_size, self.budget, self.prompts = context, batch_size or 8, budget, prompts
        # Not in prepare_data, so that a bad line is reported before a run starts and no rank waits in a collective.
        folder = cached_tokens("data.path", path, self.tokenizer, field, paragraphs, cache_dir)
        self._notes: list[str] = []
        self._train, self._held_out = self._split("data.path", path, folder, 0 if val_path else val_fraction)
        if val_path is not None:
            val_path = text_path(val_path, "data.val_path")
            folder = cached_tokens("data.val_path", val_path, self.tokenizer, field, paragraphs, cache_dir)
            _, self._held_out = self._split("data.val_path", val_path, folder, 1)

    def _split(self, key: str, path: str, folder: Path, fraction: float) -> tuple[_Sequences, _Sequences]:
        """Hold out the file's end. The examples of one record stay together."""
        ends, context = np.fromfile(folder / "ends", dtype=END), self.context
        if about := json.loads((folder / "about.json").read_text()):
            sizes, places = np.diff(ends, prepend=0) - 1, np.fromfile(folder / "places", dtype=END)
            starts, fits, kind = ends - sizes - 1, sizes <= context, _Examples
            note = (
                f"{key}: {np.count_nonzero(~fits):,} of {len(fits):,} examples are longer than data.context, and are "
                f"left out. The first is {about['unit']} {places[fits.argmin()]}. "
                f"A data.context of {sizes.max()} takes all."
            )
        else:
            starts, sizes = _cut(ends, context)
            places, fits, kind, note = np.arange(len(starts)), np.ones(len(starts), bool), _Sequences, ""  # type: ignore[assignment]
        self._notes += [] if fits.all() else [note]
        records = np.unique(places)
        held = np.isin(places, records[::-1][: max(1, round(len(records) * fraction)) if fraction else 0])
        train, held_out = (kind(folder / "tokens", starts[each], sizes[each]) for each in (fits & ~held, fits & held))
        if (fraction < 1 and not len(train)) or (fraction > 0 and not len(held_out)):
            if not fits.all():
                raise ConfigError(
                    f"{note} That leaves none to {'validate' if len(train) or fraction == 1 else 'train'} on."
                )
            raise ConfigError(
                f"{key}: '{path}' is too short. It makes {len(starts)} sequence(s) of up to {context} tokens, "
                "and training and validation need one each."
            )
        return train, held_out

    @property
    def has_prompts(self) -> bool:
        """Whether these are examples with answers, and not plain text."""
        return isinstance(self._train, _Examples)

    def setup(self, stage: str) -> None:
        for note in self._notes:
            rank_zero_only(print)(note)

    def _loader(self, sequences: _Sequences, train: bool) -> DataLoader:
        collate: Any = pad_examples if isinstance(sequences, _Examples) else pad
        if self.budget is not None:
            return budget_loader(sequences, sequences.sizes, self.budget, train=train, collate_fn=collate)
        return loader(sequences, batch_size=self.batch_size, shuffle=train, collate_fn=collate)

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
        if not isinstance(self._held_out, _Examples):
            if not all(isinstance(each, str) for each in self.prompts or ()):
                raise ConfigError("data.prompts has messages, which go with chat data, and this is plain text.")
            return prompt_loader(self.prompts or [self.tokenizer.decode(ids[:-1][:12]) for ids in sequences])
        if self.prompts:
            prompts: list[Any] = self.prompts
            tokens = [self._prompt_ids(number, prompt) for number, prompt in enumerate(prompts, 1)]
        else:  # each example up to its last answer
            tokens = [ids[: int((~is_target).nonzero()[-1]) + 1].tolist() for ids, is_target in sequences]
            prompts = [self.tokenizer.decode(each) for each in tokens]
        # What the model has learned to end an answer with, which a base model's own settings may not stop at.
        ends = sorted({int(ids[-1]) for ids, _ in sequences} & self.tokenizer.added_tokens_decoder.keys())
        return prompt_loader(prompts, tokens=tokens, ends=[ends] * len(tokens))

    def _prompt_ids(self, number: int, prompt: Any) -> list[int]:
        is_chat = json.loads(self._held_out.file.with_name("about.json").read_text())["is_chat"]
        try:
            if isinstance(prompt, str):
                return prompt_ids(self.tokenizer, [{"role": "user", "content": prompt}] if is_chat else prompt)
            if (messages := messages_in(prompt))[-1]["role"] == "assistant":
                raise BadRecord("ends with the assistant's message, which leaves nothing to answer.")
            return prompt_ids(self.tokenizer, messages)
        except BadRecord as problem:
            raise ConfigError(f"data.prompts: prompt {number} {problem}") from None
