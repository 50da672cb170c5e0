"""Lets a module that is written for wandb or TensorBoard run with the default logger, and says what is ignored."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities import rank_zero_only

_signature = cache(inspect.signature)


class Ignored:
    """Accepts any call, item or attribute."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __getattr__(self, name: str) -> "Ignored":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: Any) -> "Ignored":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        return None

    __iter__ = None  # or `__getitem__` would make it endless


class Tolerant:
    """A base for a logger's `experiment`."""

    _said: set[str]

    def __getattr__(self, name: str) -> Ignored:
        if name.startswith("_"):
            raise AttributeError(name)
        _say(self._said, f"experiment.{name}")
        return Ignored()

    def __getitem__(self, key: Any) -> Ignored:
        _say(self._said, "experiment[...]")
        return Ignored()

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key]

    __iter__ = None


class TolerantWriter(ExperimentWriter, Tolerant):
    """The `experiment` of the default CSVLogger. Unlike a class that is made on the spot, it can be pickled."""


def _say(said: set[str], name: str, *_: Any, **__: Any) -> None:
    if name not in said:
        said.add(name)
        print(f"self.logger.{name} is ignored, as the default logger has no such thing. Set trainer.logger or wandb.")


def _if_it_fits(said: set[str], owner: Any, label: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the method, unless these are the arguments of another logger's method of that name."""
    method = getattr(type(owner), label.removeprefix("experiment."))
    try:
        _signature(method).bind(owner, *args, **kwargs)
    except TypeError:
        return _say(said, f"{label} with these arguments")
    return method(owner, *args, **kwargs)


def make_tolerant(logger: Any, log_image: Callable[..., None]) -> None:
    said: set[str] = set()
    logger.log_hyperparams = partial(_if_it_fits, said, logger, "log_hyperparams")
    for name in dir(WandbLogger):
        if name.startswith(("log_", "watch")) and not hasattr(logger, name):
            setattr(logger, name, log_image if name == "log_image" else partial(_say, said, name))
    if rank_zero_only.rank == 0:  # type: ignore[attr-defined]  # the other ranks' accepts any call already
        experiment, cls = logger.experiment, type(logger.experiment)
        experiment._said = said
        for name in ("save", "log_metrics", "log_hparams") if isinstance(logger, CSVLogger) else ():
            setattr(experiment, name, partial(_if_it_fits, said, experiment, f"experiment.{name}"))
        experiment.__class__ = (
            TolerantWriter if isinstance(logger, CSVLogger) else type(cls.__name__, (cls, Tolerant), {})
        )
