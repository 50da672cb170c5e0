"""Checks that DDP has kept the ranks' weights identical."""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pl_train.compat.ddp import keeps_weights_equal, shared_parameters
from pl_train.compat.loop_state import next_step
from pl_train.errors import Stopped, TrainingError, abbreviate
from pl_train.feature import Feature
from pl_train.features.distributed.unfreezing import Unfreezing
from pl_train.hooks import SafePoint
from pl_train.runtime.checkpoint_io import entries
from pl_train.runtime.tensors import fingerprint


class EqualWeights(Feature):
    """Compares the trained parameters at each save and when training ends, and fails once the save is complete."""

    saves = {"unequal": "The parameters that differed between the ranks."}
    _error: TrainingError | None = None

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # Only a save at a safe point is certain to be made by all ranks.
        position = entries(checkpoint).get("position")
        names = self._compare(trainer, position) if position else []
        return {"unequal": names} if names else {}

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if self._error and point.position:
            raise self._error

    def on_training_ending(self, trainer: Trainer) -> None:
        self._compare(trainer, None)
        if self._error:
            raise self._error

    def on_failure(self, error: BaseException) -> None:
        if self._error and isinstance(error, Stopped):
            print(self._error)

    def why_inexact(self, trainer: Trainer) -> str | None:
        ddp = trainer.strategy.model
        if names := self.context.saved.get("unequal"):
            return f"the ranks had different values of {abbreviate(names)}, and now all have rank 0's"
        if not isinstance(ddp, DistributedDataParallel):
            return None
        if not (self.settings.compare_weights and keeps_weights_equal(ddp)):
            return "the ranks' weights are not compared, and now all ranks have rank 0's"
        optimized = {each for optimizer in trainer.optimizers for each in optimizer.state if isinstance(each, Tensor)}
        if optimized - {*shared_parameters(ddp).values()}:
            return "all ranks now have rank 0's optimizer state, also for tensors whose gradients DDP does not average"
        return None

    def _compare(self, trainer: Trainer, position: str | None) -> list[str]:
        ddp, reduced = trainer.strategy.model, self.find(Unfreezing).reduced
        if not (
            self.settings.compare_weights and isinstance(ddp, DistributedDataParallel) and keeps_weights_equal(ddp)
        ):
            return []
        trained = {name: each for name, each in shared_parameters(ddp).items() if each.requires_grad or each in reduced}
        if names := self.ranks.differing({name: fingerprint(each) for name, each in trained.items()}):
            cause = self._likely_cause(trainer, [trained[name] for name in names if name in trained])
            self._error = TrainingError(
                f"The ranks' weights differ at step {next_step(trainer, position):,}: {abbreviate(names)}. "
                f"Checkpoints hold rank 0's.\nThe likely cause: {cause}\nIf the difference is intended, set "
                "distributed.compare_weights to false."
            )
        return names

    def _likely_cause(self, trainer: Trainer, differing: list[nn.Parameter]) -> str:
        rates = [float(group.get("lr") or 0) for each in trainer.optimizers for group in each.param_groups]
        if not self.ranks.agree(rates):
            return "the learning rates differ too. If a scheduler follows a logged value, log that with sync_dist=True."
        if not self.find(Unfreezing).reduced.issuperset(differing):
            return (
                "these parameters were added or unfrozen during training, and DDP does not average their gradients. "
                "It does once they are in an optimizer of the Trainer's, unless it has a static_graph."
            )
        by_hand = "your code changes weights or gradients by something that each rank has its own of, such as its batch"
        if not trainer.lightning_module.automatic_optimization:
            return (
                f"a `loss.backward()` in place of `self.manual_backward(loss)`, which DDP does not see. Or {by_hand}."
            )
        return f"{by_hand}."
