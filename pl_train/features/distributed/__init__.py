"""`distributed`: Set the global batch size, and the ranks' seeds and timeout."""

import os
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything

from pl_train.compat.loaders import batch_size_of
from pl_train.errors import ConfigError
from pl_train.feature import Config, Feature, Section
from pl_train.runtime.layout import Layout
from pl_train.runtime.run_length import accumulation_scheduler


@dataclass
class Settings(Section):
    """Training on several ranks.

    Args:
        global_batch_size: Samples in an optimizer step, over all ranks. Gradient accumulation follows from it.
        auto_micro_batch: Replace the training loader's batch size by the largest that fits in memory and divides
            global_batch_size.
        seed_per_rank: Train with seed + rank, so that dropout and augmentation differ. The first weights stay shared.
        timeout_minutes: How long a rank waits for the others before it fails.
        compare_weights: Under DDP, fail after a save at which the ranks' trained weights differ.
    """

    global_batch_size: int | None = None
    auto_micro_batch: bool = False
    seed_per_rank: bool = False
    timeout_minutes: float = 30.0
    compare_weights: bool = True

    free_on_resume = ("timeout_minutes", "compare_weights")

    def __post_init__(self) -> None:
        if self.auto_micro_batch and not self.global_batch_size:
            raise ConfigError("distributed.auto_micro_batch needs distributed.global_batch_size.")
        if not 0 < self.timeout_minutes < 1e8:
            raise ConfigError("distributed.timeout_minutes must be above 0 and below 1e8.")
        if self.global_batch_size is not None and not 0 < self.global_batch_size < 1e12:
            raise ConfigError("distributed.global_batch_size must be above 0 and below 1e12.")

    def configure_ranks(self, layout: Layout) -> Layout:
        return replace(layout, timeout=timedelta(minutes=self.timeout_minutes))

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if command == "fit" and self.global_batch_size and config.values["trainer"]["accumulate_grad_batches"] != 1:
            raise ConfigError("distributed.global_batch_size sets trainer.accumulate_grad_batches. Give only one.")
        if command == "fit" and self.seed_per_rank and config.values["seed_everything"] is False:
            raise ConfigError("distributed.seed_per_rank needs a seed, and seed_everything is false.")


class GlobalBatch(Feature):
    """Sets the gradient accumulation that gives `global_batch_size`."""

    before = {"Resume": "it compares the accumulation with the checkpoint's"}

    def is_enabled(self) -> bool:
        return bool(self.settings.global_batch_size)

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        if not is_training:
            return loaders
        key, size = "distributed.global_batch_size", self.settings.global_batch_size
        if not (batch := batch_size_of(trainer.train_dataloader)):
            raise ConfigError(f"{key} needs a training loader with a batch_size. Set trainer.accumulate_grad_batches.")
        if accumulation_scheduler(trainer):
            raise ConfigError(f"{key} and GradientAccumulationScheduler both set the accumulation. Give only one.")
        unit = batch * trainer.world_size
        if size % unit:
            below = size // unit * unit
            nearest = " and ".join(str(each) for each in (below, below + unit) if each)
            raise ConfigError(
                f"{key} is {size}, which batches of {batch} on {trainer.world_size} rank(s) do not divide. "
                f"The nearest sizes that work: {nearest}."
            )
        if size > unit and not trainer.lightning_module.automatic_optimization:
            raise ConfigError(f"{key} needs accumulation, which in manual optimization is the module's job.")
        trainer.accumulate_grad_batches = size // unit
        return loaders


class SeedPerRank(Feature):
    """Reseeds each rank when training starts, so that the first weights and any split of the data stay shared."""

    def is_enabled(self) -> bool:
        return self.settings.seed_per_rank

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed = self.context.start.setup_seed
        if seed is not None and trainer.global_rank:
            seed_everything((seed + trainer.global_rank) % 2**32, workers=True, verbose=False)
            os.environ["PL_GLOBAL_SEED"] = str(seed)  # samplers divide one shuffle among the ranks
