"""Shared by the language tasks: opening text files, padding, the loss and prompts."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from pl_train.errors import ConfigError

PYTHON_DOCS = "builtin:python-docs"
PADDING = -100  # The target that cross_entropy ignores.


def text_path(path: str | Path | None) -> str:
    """Check that `path` is a file or the built-in text, and return it with `~` expanded."""
    if path is None:
        raise ConfigError(f"data.path is not set. Add --data.path FILE, or --data.path {PYTHON_DOCS} to try it out.")
    if str(path) != PYTHON_DOCS and not Path(path).expanduser().is_file():
        raise ConfigError(f"data.path: there is no file '{path}'.")
    return str(Path(path).expanduser())


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Open UTF-8 text, dropping any BOM and normalizing line endings."""
    if path == PYTHON_DOCS:
        from pydoc_data.topics import topics

        yield io.StringIO("\n".join(topics.values()))
        return
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ConfigError(f"data.path: '{path}' is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except PermissionError:
        raise ConfigError(f"data.path: no permission to read '{path}'.") from None


def pad(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Collate inputs and next-token targets. A causal model cannot attend to right padding, so it needs no mask."""
    inputs = pad_sequence([ids[:-1] for ids in sequences], batch_first=True)
    return inputs, pad_sequence([ids[1:] for ids in sequences], batch_first=True, padding_value=PADDING)


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=PADDING)


def log_token_loss(module: LightningModule, name: str, logits: Tensor, targets: Tensor, **options: Any) -> None:
    """Log the loss weighted by token count, so that the epoch mean does not depend on batching."""
    tokens = int((targets != PADDING).sum())
    module.log(name, token_loss(logits, targets), batch_size=tokens, prog_bar=True, sync_dist=True, **options)


class NextTokenModel(LightningModule):
    """Implements the train, evaluation and predict steps for a model whose `forward` maps tokens to logits."""

    def training_step(self, batch: Any) -> Tensor:
        inputs, targets = batch
        loss = token_loss(self(inputs), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        log_token_loss(self, "val_loss", self(batch[0]), batch[1])

    def test_step(self, batch: Any) -> None:
        log_token_loss(self, "test_loss", self(batch[0]), batch[1])

    def predict_step(self, batch: Any) -> dict[str, list[str]]:
        texts = [self.generate(prompt, int(seed)) for prompt, seed in zip(batch["prompt"], batch["seed"], strict=True)]
        return {"prompt": batch["prompt"], "text": texts}

    def generate(self, prompt: str, seed: int = 0) -> str:
        raise NotImplementedError


def prompt_loader(prompts: Sequence[str]) -> DataLoader:
    """Build a loader that gives each prompt its own seed, so the generated text is the same on any rank."""
    if not all(prompts):
        raise ConfigError("data.prompts has an empty prompt. The model needs something to continue.")
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    items: Any = [{"prompt": prompt, "seed": torch.tensor(seed + i)} for i, prompt in enumerate(prompts)]
    return DataLoader(items)
