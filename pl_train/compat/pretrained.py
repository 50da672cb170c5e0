"""Changes how transformers loads a model, quietly or quantizing its layers one by one, and renders a chat."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any, NamedTuple
from unittest import mock

from torch import nn

from pl_train.compat.patching import replaced
from pl_train.compat.quantized import lazy_state_dicts


class Request(NamedTuple):
    """What the running command will quantize, for a model that can do so while it is built."""

    model: str  # the name of its class
    freeze: list[str]  # `params.freeze`
    quantize: Callable[[nn.Module], None]  # which leaves a layer of another kind alone


request: Request | None = None


@contextmanager
def quietly(hides_warnings: bool = False) -> Iterator[None]:
    """Without progress bars."""
    from transformers.utils import logging

    had_bars, level = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity(logging.ERROR if hides_warnings else level)
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def on_date(date: datetime) -> AbstractContextManager[Any]:
    """What a chat template's `strftime_now` takes for the present."""
    from transformers.utils import chat_template_utils

    return replaced(chat_template_utils, "datetime", type("datetime", (datetime,), {"now": lambda: date}))


@contextmanager
def quantizing(quantize: Callable[[nn.Module], None], is_frozen: Callable[[str], bool]) -> Iterator[None]:
    """Call `quantize` on each layer that the block loads, if its name `is_frozen` and its weight will not be tied."""
    from transformers import PreTrainedModel

    models: list[Any] = []  # the outermost is the last to get a child

    def on_module(parent: nn.Module, *_: Any) -> None:
        if isinstance(parent, PreTrainedModel):
            models.append(parent)

    def on_parameter(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if name != "weight" or not getattr(parameter, "_is_hf_initialized", False) or not models:
            return
        model = models[-1]
        names = [name for name, each in model.named_modules(remove_duplicate=False) if each is layer]
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        if len(names) == 1 and f"{names[0]}.weight" not in tied and is_frozen(names[0]):
            layer._parameters[name] = parameter
            quantize(layer)

    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or threads read all the weights ahead
        nn.modules.module.register_module_module_registration_hook(on_module),
        nn.modules.module.register_module_parameter_registration_hook(on_parameter),
        lazy_state_dicts(),
    ):
        yield
