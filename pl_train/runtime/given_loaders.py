"""DataLoaders that are handed to `Run`, as they would be to `Trainer.fit`."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from pl_train.compat.loaders import batch_size_of
from pl_train.errors import ConfigError

STAGES = {"validate": "val", "test": "test", "predict": "predict"}


class GivenLoaders(LightningDataModule):
    """Carries them as the config's `data`. A run's config.yaml names this class, so it must stay here.

    Args:
        train: What the training loaders were like, so that a resume with others is noticed.
        evaluated: The same of loaders that were given to one evaluation.
    """

    def __init__(self, train: str | None = None, evaluated: str | None = None) -> None:
        super().__init__()
        self.save_hyperparameters({"train": train, "evaluated": evaluated}, logger=False)
        self.loaders: dict[str, Any] | None = None  # by stage

    @classmethod
    def of(cls, loaders: dict[str, Any], evaluated: Any = None) -> "GivenLoaders":
        given = cls(_describe(loaders.get("train")), _describe(evaluated))
        given.loaders = loaders
        return given

    def as_arguments(self, command: str) -> dict[str, Any]:
        """Those of the Trainer's method. A stage without loaders gets the module's own."""
        if self.loaders is None:
            raise ConfigError("This run was given DataLoaders in Python. Give them to `Run` again, or set `data`.")
        if command == "fit":
            return {"datamodule": None} | {
                f"{stage}_dataloaders": self.loaders.get(stage) for stage in ("train", "val")
            }
        return {"datamodule": None, "dataloaders": self.loaders.get(STAGES[command])}


def with_loaders(objects: dict[str, Any], **loaders: Any) -> dict[str, Any]:
    """`objects` with these loaders added to its `data`, or itself if they are all None."""
    data = objects.get("data")
    if isinstance(data, DataLoader):
        raise ConfigError("data= takes a LightningDataModule. Give loaders as train_dataloaders= and val_dataloaders=.")
    if not (given := {stage: each for stage, each in loaders.items() if each is not None}):
        return objects
    if data is not None and not isinstance(data, GivenLoaders):
        raise ConfigError("Give data= or loaders, not both.")
    return objects | {"data": GivenLoaders.of(_loaders_in(objects) | given)}


def with_evaluated(objects: dict[str, Any], command: str, dataloaders: Any) -> dict[str, Any]:
    """`objects` with the loaders of one evaluation as its `data`."""
    loaders, stage = _loaders_in(objects), STAGES[command]
    # For the test data of a run that has only loaders, these are no change.
    given = GivenLoaders.of(loaders | {stage: dataloaders}, dataloaders if stage in loaders else None)
    return objects | {"data": given}


def _loaders_in(objects: dict[str, Any]) -> dict[str, Any]:
    data = objects.get("data")
    return data.loaders or {} if isinstance(data, GivenLoaders) else {}


def _describe(loaders: Any) -> str | None:
    if loaders is None:
        return None
    samples, size = sized_len(getattr(loaders, "dataset", None)), batch_size_of(loaders)
    return (
        f"{type(loaders).__name__}" + f" of {samples} samples" * bool(samples) + f" in batches of {size}" * bool(size)
    )
