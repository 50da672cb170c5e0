"""A module that predicts in each of the forms that people return."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset


def rows(ids):
    return ids[:, None] * 10 + torch.arange(3)


def row(n):
    return [10 * n, 10 * n + 1, 10 * n + 2]


# Each form's output for a batch, and its line for the sample n.
FORMS = {
    "tensors of samples": (lambda ids: {"top": list(rows(ids))}, lambda n: {"top": row(n)}),
    "unbound": (lambda ids: rows(ids).unbind(), row),
    "lists of samples": (lambda ids: rows(ids).tolist(), row),
    "tuple of outputs": (lambda ids: (ids, rows(ids)), lambda n: [n, row(n)]),
    "list of outputs": (lambda ids: [ids, -ids, rows(ids)], lambda n: [n, -n, row(n)]),
    "lists of outputs": (lambda ids: (ids.tolist(), [f"#{n}" for n in ids.tolist()]), lambda n: [n, f"#{n}"]),
    "dicts of samples": (lambda ids: [{"top": each} for each in rows(ids)], lambda n: {"top": row(n)}),
    "dicts of outputs": (lambda ids: [{"id": ids}, {"id": -ids}], lambda n: [{"id": n}, {"id": -n}]),
    "squeezed": (lambda ids: rows(ids).squeeze(0), row),
    "time first": (lambda ids: rows(ids).T, None),
    "constant list": (lambda ids: {"id": ids, "classes": ["a", "b", "c"]}, None),
    "scalars": (lambda ids: (ids.sum(), ids.max()), None),
    "random": (lambda ids: torch.rand(len(ids)) + torch.initial_seed() % 2, None),
}


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class Net(pl.LightningModule):
    def __init__(self, form: str, batch_size: int = 2, size: int = 6, streams: bool = False, breaks_at: int = -1):
        super().__init__()
        self.save_hyperparameters()
        self.calls = []

    def predict_dataloader(self):
        size = self.hparams.size
        return DataLoader(Stream(size) if self.hparams.streams else range(size), self.hparams.batch_size)

    def predict_step(self, ids):
        self.calls.append(len(ids))
        return object() if self.hparams.breaks_at in ids else FORMS[self.hparams.form][0](ids)
