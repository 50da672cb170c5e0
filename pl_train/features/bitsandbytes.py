"""`bitsandbytes`: true for 8-bit Adam; also frozen layers in int8 or NF4."""

import re
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.optim import Optimizer

from pl_train.compat import adapters, pretrained
from pl_train.compat.callbacks import to_be_pruned
from pl_train.compat.patching import replaced
from pl_train.compat.quantized import READ_ONLY, Dequantized, Quantized, quantized_layers
from pl_train.errors import ConfigError, abbreviate
from pl_train.feature import SHAPES_MODEL, Config, Context, Feature, Section
from pl_train.hooks import user_callbacks
from pl_train.runtime import checkpoint_io

NOT_IN_8BIT = ("amsgrad", "maximize", "differentiable")
ONLY_ADAM = "Only Adam and AdamW have 8-bit versions here."
OF_INTEGERS = re.compile(r"only Tensors of floating point|output type Char|must match the size of tensor|zip\(\) arg")
STABLE_DAMAGES = (
    "bitsandbytes.embedding: stable adds a new LayerNorm after each table, which damages pretrained weights.\n"
    "It is for training from scratch. Use `embedding: true` here."
)


@dataclass
class Settings(Section):
    """Save memory with bitsandbytes. An unset option is on wherever it applies; a set one that cannot is an error.

    Args:
        optimizer: Replace Adam and AdamW with their 8-bit versions.
        embedding: Keep the optimizer state of embedding tables in 32 bits. `stable` also adds a LayerNorm to each,
            which is for training from scratch only.
        linear: Hold frozen linear layers in `int8`, which true also means, or in 4-bit `nf4`.
    """

    optimizer: bool | None = None
    embedding: bool | Literal["stable"] | None = None
    linear: bool | Literal["int8", "nf4"] = False

    is_optional = True

    @property
    def changes_model(self) -> bool:
        return bool(self.linear) or self.embedding == "stable"

    def unusable_on_mps(self, command: str) -> list[str]:
        needs_kernels = self.linear or (command == "fit" and self.optimizer is not False)
        return ["bitsandbytes"] if needs_kernels else []

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if self.embedding == "stable" and config.settings.weights and not _starts_from_stable_embeddings(config):
            raise ConfigError(STABLE_DAMAGES)
        spec = config.values["optimizer"]
        name = (spec if isinstance(spec, dict) else {}).get("class_path", "torch.optim.Adam")
        has_8bit_version = name in ("torch.optim.Adam", "torch.optim.AdamW") or name.startswith("bitsandbytes.")
        needs_it = not self.changes_model if self.optimizer is None else self.optimizer
        if command == "fit" and needs_it and not has_8bit_version:
            raise ConfigError(f"bitsandbytes: the optimizer is {name}. {ONLY_ADAM}")
        if command == "fit" and self.linear and config.settings.zero:
            raise ConfigError("bitsandbytes.linear does not combine with zero.")


def _starts_from_stable_embeddings(config: Config) -> bool:
    """Whether `weights` come from an earlier stage that had stable embeddings itself."""
    path = config.settings.weights.files()[0]
    checkpoint = checkpoint_io.load(path, config.settings.trusted, lazily=True) if path.suffix == ".ckpt" else {}
    earlier = checkpoint_io.entries(checkpoint).get("config", {})
    return (earlier.get("bitsandbytes") or {}).get("embedding") == "stable"


def swaps() -> ModuleType:
    """Import the module that imports bitsandbytes."""
    # On some CPUs bitsandbytes asks the Hugging Face hub for a 4-bit kernel, which we never use, if `kernels` imports.
    hidden = "kernels" not in sys.modules
    if hidden:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("pl_train.compat.bitsandbytes")
    except ImportError as error:
        raise ConfigError(f"bitsandbytes cannot be imported ({error}). Install it: pip install bitsandbytes") from None
    finally:
        if hidden:
            del sys.modules["kernels"]


class EmbeddingSwap(Feature):
    """Changes each embedding table's class in place, which keeps its parameter, ties and hooks."""

    commands = SHAPES_MODEL
    before = {"StartingWeights": "stable embeddings add keys"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.tables: list[nn.Embedding] = []
        self._loaded: set[int] = set()  # the tables into which a state dict was loaded
        if self.settings and (context.command == "fit" or self.settings.changes_model):
            swaps()  # before the seed is set, in case the import draws random numbers
        if self.settings and self.settings.embedding == "stable":
            context.cleanup.enter_context(nn.modules.module.register_module_module_registration_hook(self._watch))

    def _watch(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        """Notice a table that is given pretrained weights while the model is built."""
        if isinstance(child, nn.Embedding):
            loaded = self._loaded
            hook = child.register_load_state_dict_post_hook(lambda table, _: loaded.add(id(table)))
            self.context.cleanup.enter_context(hook)

    def on_model_ready(self, trainer: Trainer) -> None:
        module, choice = trainer.lightning_module, self.settings.embedding
        if choice is False or not (self.context.command == "fit" or choice == "stable"):
            return
        self.tables = [each for each in module.modules() if isinstance(each, nn.Embedding)]
        if choice and not self.tables:
            raise ConfigError(f"bitsandbytes.embedding: {type(module).__name__} has no nn.Embedding to swap.")
        if choice == "stable":
            self._refuse_stable(module)
        for table in self.tables:
            swaps().swap_embedding(table, stable=choice == "stable")

    def _refuse_stable(self, module: LightningModule) -> None:
        is_hub_model = any(getattr(each, "name_or_path", None) for each in module.modules())
        is_loaded = any(id(table) in self._loaded or not table.weight.requires_grad for table in self.tables)
        if is_hub_model or is_loaded:
            raise ConfigError(STABLE_DAMAGES)
        for table in self.tables:
            if type(table) is not nn.Embedding and not type(table).__module__.startswith("bitsandbytes."):
                raise ConfigError(
                    f"bitsandbytes.embedding: stable would replace the code of {type(table).__name__}. "
                    "Use `embedding: true`, which keeps it."
                )


class EightBit(Feature):
    """Turns Adam and AdamW into their 8-bit versions, and frozen linear layers into int8 or NF4."""

    commands = SHAPES_MODEL
    before = {
        "AveragedCopies": "it copies the model with its final layers and weights",
        "Speed": "it must not fuse an optimizer that is then replaced",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._done: list[str] = []
        self._saved_bytes = 0
        self._while_building = context.cleanup.enter_context(ExitStack())
        if self.settings and self.settings.linear == "nf4":
            config = context.config
            name = (config.values["model"] or {}).get("class_path", "").rpartition(".")[2]
            request = pretrained.Request(name, config.settings.params.freeze, self._quantize)
            self._while_building.enter_context(replaced(pretrained, "request", request))

    def describe(self) -> dict[str, str]:
        return {"8-bit": f"{', '.join(self._done)}; saves {self._saved_bytes / 1e6:,.2f} MB"} if self._done else {}

    def on_model_ready(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        if count := len(self.find(EmbeddingSwap).tables):
            kind = "stable embedding" if self.settings.embedding == "stable" else "embedding"
            self._done.append(f"{count} {kind}{'s' * (count > 1)} with 32-bit state")
        self._while_building.close()
        if self.settings.linear:
            self._quantize_frozen(module)

    def _quantize_frozen(self, module: LightningModule) -> None:
        owners = Counter(id(parameter) for child in module.modules() for parameter in child.parameters(recurse=False))
        left_alone, of_adapters = 0, adapters.own_layers(module)
        # What has been frozen since an object was trained is evaluated as it was trained.
        is_object = "model" in self.context.config.objects or self.context.edited is not None
        trained_as = quantized_layers(module) if is_object and self.context.command != "fit" else []
        for layer in trained_as or (each for each in module.modules() if each not in of_adapters):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is not None and not weight.requires_grad:
                if owners[id(weight)] == 1:
                    self._quantize(layer)
                left_alone += isinstance(layer, nn.Linear) and not isinstance(layer, Quantized)
        if not (layers := quantized_layers(module)):
            why = f"All {left_alone} are tied or of a subclass." if left_alone else "Freeze some with params.freeze."
            raise ConfigError(f"bitsandbytes.linear: there is no frozen nn.Linear to quantize. {why}")
        self._saved_bytes += sum(each.weight.nbytes - sum(part.nbytes for part in each.stored) for each in layers)
        others = f" ({left_alone} tied or of a subclass left alone)" * bool(left_alone)
        self._done.append(f"{len(layers)} frozen linear layer{'s' * (len(layers) > 1)} in {layers[0].label}{others}")

    def on_failure(self, error: BaseException) -> None:
        if self.settings.linear and isinstance(error, RuntimeError | ValueError) and OF_INTEGERS.search(str(error)):
            error.add_note(
                "bitsandbytes.linear holds frozen weights as packed integers, which cannot be unfrozen or updated."
            )

    def _quantize(self, layer: nn.Module) -> None:
        kind = swaps().quantized_class(layer, self.settings.linear == "nf4")
        if isinstance(layer, Quantized):
            if kind is None or kind.label != layer.label:
                raise ConfigError(f"bitsandbytes.linear: this model object is in {layer.label}. Build it anew.")
        elif kind:
            kind.convert(layer, checkpoint_io.checksum)

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        tables = [table.weight for table in self.find(EmbeddingSwap).tables]
        changes, blockers = [], []
        for optimizer in optimizers:
            name = type(optimizer).__name__
            if type(optimizer).__module__.startswith("bitsandbytes."):
                swaps().keep_in_32_bits(optimizer, tables)
                changes.append(f"{name} as given")
            elif self.settings.optimizer is False:
                continue
            elif blocker := _blocker(optimizer):
                blockers.append(blocker)
            else:
                self._saved_bytes += swaps().swap_optimizer(optimizer, tables)
                changes.append(f"{name} -> {type(optimizer).__name__}")
        if not changes and (self.settings.optimizer or (blockers and not self.settings.changes_model)):
            raise ConfigError(f"bitsandbytes: {blockers[0]}. {ONLY_ADAM}")
        self._done = [*changes, *self._done, *(f"left alone: {blocker}" for blocker in blockers)]
        if not self._done:
            raise ConfigError("bitsandbytes: none of its options applies to this model. Set it to false.")


class UnwrittenBits(Feature):
    """Stops a run whose code writes to a quantized weight through `parameters()`, as a momentum teacher's does."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._marks: dict[str, tuple[int, float]] = {}  # each layer's source checksum, and the sum of its bits
        self._batches = 0

    def is_enabled(self) -> bool:
        return bool(self.settings and self.settings.linear)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for pruning in user_callbacks(trainer, ModelPruning):
            if any(isinstance(each, Dequantized) for each in to_be_pruned(pruning)):
                raise ConfigError("ModelPruning cannot prune the layers that bitsandbytes.linear quantizes.")
        self._check(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._batches += 1
        if self._batches.bit_count() == 1:  # early on, and ever more seldom
            self._check(pl_module)

    def on_training_ended(self, trainer: Trainer) -> None:
        self._check(trainer.lightning_module)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        self._check(trainer.lightning_module)
        return {}

    def _check(self, module: LightningModule) -> None:
        """`load_state_dict` may change the bits, but changes the checksum of their source with them."""
        layers = {name: each for name, each in module.named_modules() if isinstance(each, Quantized)}
        now = {name: (each.source_checksum, float(each.stored[0].sum())) for name, each in layers.items()}
        before, self._marks = now | self._marks, now
        if written := [name for name in now if now[name] != before[name] and now[name][0] == before[name][0]]:
            raise ConfigError(f"Training has written to the packed weights of {abbreviate(written)}.\n{READ_ONLY}")


def _blocker(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"the optimizer is {name}"
    used = [option for option in NOT_IN_8BIT if any(group.get(option) for group in optimizer.param_groups)]
    return f"{name} uses {used[0]}, which its 8-bit version lacks" if used else None
