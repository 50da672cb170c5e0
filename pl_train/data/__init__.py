"""Mixing datasets, interleaving loaders, and batching by a size budget, on any number of ranks."""

from pl_train.data.budget import budget_loader
from pl_train.data.interleave import interleaved_loader
from pl_train.data.mix import mixed_loader
from pl_train.data.modules import Datasets, Interleaved

__all__ = ["Datasets", "Interleaved", "budget_loader", "interleaved_loader", "mixed_loader"]
