"""`checkpoint.trainable_only`: checkpoints without the frozen weights."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.compat.patching import replaced
from pl_train.compat.quantized import Dequantized, lazy_state_dicts, plain
from pl_train.errors import ConfigError
from pl_train.feature import SHAPES_MODEL, Context, Feature
from pl_train.runtime import checkpoint_io
from pl_train.runtime.tensors import source_checksum


class TrainableOnly(Feature):
    """Drops frozen weights from checkpoints. On loading, checks that the model was rebuilt with the same ones."""

    commands = SHAPES_MODEL
    before = {
        "EightBit": "it tells a quantized weight by the tensor that it was made from",
        "TrainedWeights": "it compares the stored keys",
    }
    saves = {"left_out": "A checksum of each frozen weight that `state_dict` lacks."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.leaves_out = self.settings.trainable_only and context.command == "fit"
        self.expected = set(context.saved.get("left_out", ()))
        self._base: dict[str, int] = {}
        self._names: set[str] = set()
        self._was_strict: bool | None = None

    def is_enabled(self) -> bool:
        return bool(self.leaves_out or self.expected)

    def on_model_ready(self, trainer: Trainer) -> None:
        module, strategy = trainer.lightning_module, trainer.strategy
        state = module.state_dict(keep_vars=True)
        self._names = set(state)
        self._base = {
            name: source_checksum(state[name] if isinstance(state.get(name), Dequantized) else parameter)
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if name in self.expected or (self.leaves_out and not parameter.requires_grad)
        }
        if self.leaves_out:  # so that a save does not dequantize the weights that it is about to drop
            lazy = lazy_state_dicts()(strategy.lightning_module_state_dict)
            self.context.cleanup.enter_context(replaced(strategy, "lightning_module_state_dict", lazy))

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        left_out = checkpoint_io.left_out(checkpoint)
        if not left_out:
            return
        if changed := [name for name, saved in left_out.items() if self._base.get(name) != saved]:
            raise ConfigError(
                f"The checkpoint leaves out its frozen weights, and {len(changed)} of them are no longer the same "
                f"({', '.join(changed[:3])}).\n"
                "Restore the pretrained weights, `weights` or the seed that it was made with."
            )
        module = trainer.lightning_module
        if module.strict_loading and (odd := self._names ^ {*left_out, *checkpoint["state_dict"]}):
            raise ConfigError(f"The checkpoint and the model differ in {', '.join(sorted(odd)[:5])}.")
        self._was_strict, module.strict_loading = module.strict_loading, False
        if "current_model_state" in checkpoint:  # of WeightAveraging, which loads `state_dict` into its copy strictly
            rebuilt = module.state_dict(keep_vars=True)
            checkpoint["state_dict"].update({name: rebuilt[name].detach() for name in left_out})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._was_strict is not None:
            pl_module.strict_loading, self._was_strict = self._was_strict, None

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if not self.leaves_out:
            return {}
        state = checkpoint["state_dict"]
        # Compared, since a weight that was frozen at the start may have been trained since.
        left_out = {
            name: base for name, base in self._base.items() if name in state and source_checksum(state[name]) == base
        }
        checkpoint["state_dict"] = {name: plain(value) for name, value in state.items() if name not in left_out}
        return {"left_out": left_out}
