"""The summary that a command prints when it starts."""

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from pl_train.compat.quantized import quantized_layers
from pl_train.feature import STAGES, Feature
from pl_train.features.logging.batch import describe_batch
from pl_train.runtime.console import print_block
from pl_train.runtime.run_length import planned_steps


class StartupSummary(Feature):
    """Prints the devices, the model and the batch, and each feature's `describe()`."""

    commands = STAGES
    _counts = ""

    def on_model_ready(self, trainer: Trainer) -> None:
        parameters = [each for each in trainer.lightning_module.parameters() if not nn.parameter.is_lazy(each)]
        trainable = sum(each.numel() for each in parameters if each.requires_grad)
        packed = sum(each.shape.numel() - each.stored[0].numel() for each in quantized_layers(trainer.lightning_module))
        self._counts = f"{sum(each.numel() for each in parameters) + packed:,} parameters, {trainable:,} trainable"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, self._batch = total_steps(trainer), describe_batch(trainer)
        epochs = "no limit" if trainer.max_epochs == -1 else f"up to {trainer.max_epochs} epochs"
        self._print(trainer, {"batch": self._batch, "length": f"{steps:,} steps" if steps else epochs})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        before, self._batch = self._batch, describe_batch(trainer)
        if self._batch.partition("\n")[0] != before.partition("\n")[0]:
            print_block({"batch": f"from epoch {trainer.current_epoch}: {self._batch}"})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._print(trainer, {})

    on_test_start = on_predict_start = on_validation_start

    def _print(self, trainer: Trainer, more: dict[str, str]) -> None:
        device, precision = trainer.strategy.root_device.type, str(trainer.precision)
        nodes = f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
        strategy = f", {type(trainer.strategy).__name__.removesuffix('Strategy')}" if trainer.world_size > 1 else ""
        if str(self.context.built["trainer"]["precision"]) in ("16", "16-mixed") and precision == "bf16-mixed":
            precision += " (in place of 16-mixed, which Lightning does not run on a CPU)"
        print_block({"devices": f"{trainer.world_size} x {device}{nodes}{strategy}", "precision": precision})
        print_block({"model": f"{type(trainer.lightning_module).__name__}, {self._counts}"} | more)
        for feature in self.context.features:
            print_block(feature.describe())


def total_steps(trainer: Trainer) -> int | None:
    if not trainer.lightning_module.automatic_optimization:
        # Lightning counts a step for each of the optimizers, and only the module knows how many it takes.
        return trainer.max_steps if trainer.max_steps > 0 else None
    return planned_steps(trainer) or None
