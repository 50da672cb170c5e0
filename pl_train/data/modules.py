"""Data modules that wrap the loaders, for use in a YAML config."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, Dataset

from pl_train.data._plan import check_ratios, indexed_length
from pl_train.data.budget import budget_loader
from pl_train.data.interleave import interleaved_loader
from pl_train.data.mix import mixed_loader
from pl_train.errors import ConfigError


def _check_data_parallel(data: LightningDataModule) -> None:
    sharding = data.trainer.distributed_sampler_kwargs if data.trainer else None
    if data.trainer and sharding and sharding["num_replicas"] != data.trainer.world_size:
        raise ConfigError(f"{type(data).__name__} gives each rank its own data, which tensor parallelism forbids.")


class Datasets(LightningDataModule):
    """Loads map-style datasets in batches of a fixed size or within a size budget.

    Args:
        train: The training data; or several datasets, by name, whose samples are mixed in each batch.
        val: The validation data.
        test: The test data.
        predict: The data to predict on.
        batch_size: Items per batch, per device. Set either this or `budget`.
        ratios: Each named dataset's relative number of samples. Defaults to its length.
        steps_per_epoch: The epoch length of a mix. Defaults to enough steps for the total number of samples.
        budget: The maximum cost of a batch, in the unit of `size`, per device.
        size: The import path of a function that returns an item's size. Defaults to the dataset's `sizes`
            attribute, which avoids reading every item, or else to `len(item)`.
        padded: A batch costs its largest item times its number of items. If false, the sum of their sizes.
        drop_oversized: In training, drop items over the budget instead of raising an error.
        collate: The import path of a collate function. Defaults to torch's `default_collate`.
        workers: The number of DataLoader worker processes.
    """

    def __init__(
        self,
        train: Dataset | dict[str, Dataset] | None = None,
        val: Dataset | None = None,
        test: Dataset | None = None,
        predict: Dataset | None = None,
        batch_size: int | None = None,
        ratios: dict[str, float] | None = None,
        steps_per_epoch: int | None = None,
        budget: int | None = None,
        size: Callable[[Any], int] | None = None,
        padded: bool = True,
        drop_oversized: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
    ) -> None:
        super().__init__()
        if (batch_size is None) == (budget is None):
            raise ConfigError("Datasets needs either batch_size or budget, and not both.")
        if budget is None and (size or drop_oversized or not padded):
            raise ConfigError("size, padded and drop_oversized apply only with a budget.")
        if isinstance(train, Mapping):
            if budget is not None:
                raise ConfigError("A mix cannot take a budget. Give each dataset its own, as sources of Interleaved.")
            check_ratios(ratios, list(train), steps_per_epoch)
        elif ratios is not None or steps_per_epoch is not None:
            raise ConfigError("ratios and steps_per_epoch apply only when train holds several datasets, by name.")
        self._datasets: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        self.batch_size, self.ratios, self.steps_per_epoch = batch_size, ratios, steps_per_epoch
        self.budget, self.size, self.padded, self.drop_oversized = budget, size, padded, drop_oversized
        self._options: dict[str, Any] = {"collate_fn": collate, "num_workers": workers}

    def _sizes(self, stage: str) -> Any:
        dataset = self._datasets[stage]
        if self.size is None and hasattr(dataset, "sizes"):
            return dataset.sizes
        length = indexed_length(dataset, f"data.{stage}")
        if self.size is None and isinstance(dataset[0], tuple | Mapping):
            raise ConfigError(
                f"An item of data.{stage} is a {type(dataset[0]).__name__}, whose length is not its size. "
                "Set size to a function of the item, or give the dataset an attribute `sizes`."
            )
        return [(self.size or len)(dataset[index]) for index in range(length)]

    def _loader(self, stage: str) -> DataLoader:
        dataset, train = self._datasets[stage], stage == "train"
        if dataset is None:
            raise ConfigError(f"data.{stage} is not set.")
        if self.budget is not None:
            sizes = self._sizes(stage)
            return budget_loader(dataset, sizes, self.budget, self.padded, train, self.drop_oversized, **self._options)
        assert self.batch_size is not None
        if train and isinstance(dataset, Mapping):
            return mixed_loader(dataset, self.batch_size, self.ratios, self.steps_per_epoch, **self._options)
        indexed_length(dataset, f"data.{stage}")
        return DataLoader(dataset, batch_size=self.batch_size, shuffle=train, **self._options)

    def train_dataloader(self) -> DataLoader:
        _check_data_parallel(self)
        return self._loader("train")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if fitting and self._datasets["val"] is None else self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._loader("predict")


class Interleaved(LightningDataModule):
    """Interleaves several data modules. A training batch is `(name, batch)`, with the same name on all ranks.

    Evaluation runs each source's loader in turn, with plain batches and Lightning's `dataloader_idx`.

    Args:
        sources: The data modules, by name.
        ratios: Each source's relative number of steps. Defaults to its number of batches.
        steps_per_epoch: Defaults to the sources' total number of batches.
    """

    def __init__(
        self,
        sources: dict[str, LightningDataModule],
        ratios: dict[str, float] | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        check_ratios(ratios, list(sources), steps_per_epoch)
        for name, source in sources.items():
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
                if is_overridden(hook, source, LightningDataModule):
                    raise ConfigError(f"The source '{name}' has {hook}, which is never called. Move it to the model.")
        self.sources, self.ratios, self.steps_per_epoch = sources, ratios, steps_per_epoch

    def _attached(self) -> dict[str, LightningDataModule]:
        for source in self.sources.values():
            source.trainer = self.trainer
        return self.sources

    def prepare_data(self) -> None:
        for source in self._attached().values():
            source.prepare_data()

    def setup(self, stage: str) -> None:
        for source in self._attached().values():
            source.setup(stage)

    def teardown(self, stage: str) -> None:
        for source in self.sources.values():
            source.teardown(stage)

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, source in self.sources.items() if (state := source.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in state_dict.keys() & self.sources.keys():
            self.sources[name].load_state_dict(state_dict[name])

    def _loaders(self, hook: str) -> dict[str, Any]:
        sources = self.sources.items()
        loaders = {name: getattr(dm, hook)() for name, dm in sources if is_overridden(hook, dm, LightningDataModule)}
        return {name: loader for name, loader in loaders.items() if loader != []}

    def train_dataloader(self) -> DataLoader:
        _check_data_parallel(self)
        return interleaved_loader(self._loaders("train_dataloader"), self.ratios, self.steps_per_epoch)

    def val_dataloader(self) -> dict[str, Any]:
        return self._loaders("val_dataloader")

    def test_dataloader(self) -> dict[str, Any]:
        return self._loaders("test_dataloader")

    def predict_dataloader(self) -> dict[str, Any]:
        return self._loaders("predict_dataloader")
