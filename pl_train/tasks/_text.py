"""Shared by the language tasks: opening text files, padding, the loss and prompts."""

import io
import os
import warnings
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
from pl_train.hooks import mean_over
from pl_train.runtime.files import local_path
from pl_train.runtime.isolation import FEW_WORKERS

PYTHON_DOCS = "builtin:python-docs"
PADDING = -100  # The target that cross_entropy ignores.


def text_path(path: str | Path | None, key: str = "data.path") -> str:
    """Check that `path` is a file or the built-in text, and return it with `~` expanded."""
    if path is None:
        raise ConfigError(f"data.path is not set. Add --data.path FILE, or --data.path {PYTHON_DOCS} to try it out.")
    if str(path) != PYTHON_DOCS and not local_path(path, key).is_file():
        raise ConfigError(f"{key}: there is no file '{path}'.")
    return str(Path(path).expanduser())


@contextmanager
def open_text(path: str, key: str = "data.path") -> Iterator[TextIO]:
    """Open UTF-8 text, dropping any BOM and normalizing line endings."""
    if path == PYTHON_DOCS:
        from pydoc_data.topics import topics

        yield io.StringIO("\n".join(topics.values()))
        return
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ConfigError(f"{key}: '{path}' is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except PermissionError:
        raise ConfigError(f"{key}: no permission to read '{path}'.") from None


def pad(sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Collate inputs and next-token targets. A causal model cannot attend to right padding, so it needs no mask."""
    inputs = pad_sequence([ids[:-1] for ids in sequences], batch_first=True)
    return inputs, pad_sequence([ids[1:] for ids in sequences], batch_first=True, padding_value=PADDING)


def pad_examples(examples: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Likewise for tokens that each come with whether they are a target."""
    targets = [ids.where(is_target, PADDING)[1:] for ids, is_target in examples]
    return pad([ids for ids, _ in examples])[0], pad_sequence(targets, batch_first=True, padding_value=PADDING)


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=PADDING)


def log_token_loss(module: LightningModule, name: str, logits: Tensor, targets: Tensor, **options: Any) -> None:
    """Log the loss weighted by token count, so that the epoch mean does not depend on batching."""
    tokens = int((targets != PADDING).sum())
    module.log(name, token_loss(logits, targets), batch_size=tokens, prog_bar=True, sync_dist=True, **options)


class NextTokenModel(LightningModule):
    """Implements the train, evaluation and predict steps for a model whose `forward` maps tokens to logits."""

    @mean_over(lambda batch: (batch[1] != PADDING).sum())
    def training_step(self, batch: Any) -> Tensor:
        loss = token_loss(*self._logits_and_targets(*batch))
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        log_token_loss(self, "val_loss", *self._logits_and_targets(*batch[:2]))

    def test_step(self, batch: Any) -> None:
        log_token_loss(self, "test_loss", *self._logits_and_targets(*batch[:2]))

    def _logits_and_targets(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self(inputs), targets

    def predict_step(self, batch: Any) -> dict[str, list[str]]:
        texts = [self.generate(prompt, int(seed)) for prompt, seed in zip(batch["prompt"], batch["seed"], strict=True)]
        return {"prompt": batch["prompt"], "text": texts}

    def generate(self, prompt: str, seed: int = 0) -> str:
        raise NotImplementedError


def loader(dataset: Any, **options: Any) -> DataLoader:
    """Build a loader without workers, and without Lightning's advice to add some: a sample is only a slice."""
    warnings.filterwarnings("ignore", FEW_WORKERS)
    return DataLoader(dataset, **options)


def prompt_loader(prompts: Sequence[Any], **columns: Sequence[Any]) -> DataLoader:
    """Build a loader that gives each prompt its own seed, so the generated text is the same on any rank."""
    if not all(prompts):
        raise ConfigError("data.prompts has an empty prompt. The model needs something to continue.")
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    items: Any = [
        {"prompt": prompt, "seed": torch.tensor(seed + n)} | {name: each[n] for name, each in columns.items()}
        for n, prompt in enumerate(prompts)
    ]
    return loader(items, collate_fn=_columns)


def _columns(items: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate only the seeds, as a prompt may be a list of messages."""
    columns = {name: [item[name] for item in items] for name in items[0]}
    return columns | {"seed": torch.stack(columns["seed"])}
