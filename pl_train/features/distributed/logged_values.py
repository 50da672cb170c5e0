"""Matches the values that the ranks log with `sync_dist` by their names, where Lightning goes by their order."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from pl_train.compat import sync_dist
from pl_train.compat.results import set_epoch_value
from pl_train.compat.sync_dist import Share
from pl_train.feature import Context, Feature

OPERATIONS = {"mean": dist.ReduceOp.SUM, "sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


class StepValues(Feature):
    """Reduces a value at once, as Lightning does, if all ranks are logging that name. Otherwise it waits for a meeting.

    The ranks meet before a backward pass, before an update and at the end of a batch. A meeting costs a collective, so
    after the first batch they hold only those before which such a value was once logged.
    """

    commands = ("fit", "validate", "test")
    before = dict.fromkeys(("Guard", "Checkpointer"), "its collective must not meet a rank that is still logging")
    saves = {"meetings": "The places in a step where the ranks match the values that they have logged."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._meetings: set[str] = set(context.saved.get("meetings", ()))
        self._unmatched: set[str] = set()
        self._is_first_batch = True
        self._has_logged = self._has_disagreed = False  # on any rank, since the last meeting

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def after_trainer(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.context.cleanup.enter_context(sync_dist.routing_step_values(trainer, self._reduce, self._end_batch))

    def _all_log(self, name: str | None) -> bool:
        """Whether all ranks are logging `name`, or with None have come to the meeting."""
        agrees = self.ranks.agree(name)
        self._has_logged |= name is not None or not agrees
        self._has_disagreed |= not agrees
        return agrees

    def _reduce(self, name: str, operation: str, value: Tensor) -> Tensor:
        if not self._all_log(name):
            self._unmatched.add(name)
            return value
        self._unmatched.discard(name)
        dist.all_reduce(value, OPERATIONS[operation])
        return value.div_(self.ranks.size) if operation == "mean" else value

    def on_loss(self, loss: Tensor) -> None:
        self._meet("backward")

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        self._meet("update")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        index: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._meet(f"validation step {dataloader_idx}")

    def _end_batch(self, loader: int | None) -> None:
        if self._trainer.training:
            self._meet("batch")
            self._is_first_batch = False
        else:
            self._meet(f"{self._trainer.state.stage.value} {loader}")  # type: ignore[union-attr]

    def _meet(self, place: str) -> None:
        if not (self._has_logged or place in self._meetings or (self._is_first_batch and self._trainer.training)):
            return
        while not self._all_log(None):
            pass  # another rank has more to log
        if self._has_logged:
            self._meetings.add(place)
        if self._has_disagreed:
            reports = self.ranks.all_gather(sync_dist.step_shares(self._trainer, self._unmatched))
            for key, shares in _by_key(reports).items():
                values = torch.stack([share["latest"].detach() for share in shares])
                sync_dist.set_step_value(self._trainer, key, shares[0], getattr(values, _operation(shares))())
        self._unmatched.clear()
        self._has_logged = self._has_disagreed = False

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"meetings": sorted(self._meetings)} if self._meetings else {}


class EpochValues(Feature):
    """Computes an epoch's synced values and Metrics in the order of their names, each over the ranks that have it."""

    commands = ("fit", "validate", "test")

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def after_trainer(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.context.cleanup.enter_context(sync_dist.routing_epoch_values(trainer, self._settle))

    def _settle(self, is_reading: bool) -> None:
        """Compute what a reading rank needs, or everything once all ranks are past their hooks.

        A rank may read alone, as a progress bar does. It gets only what it has logged so far, and the others wait on.
        """
        while True:
            keys = sync_dist.uncomputed(self._trainer)
            anyone_reads, anyone_has_keys = self.ranks.all_reduce_max(is_reading, bool(keys))
            is_my_turn = is_reading or not anyone_reads
            if anyone_has_keys:
                reports = self.ranks.all_gather((keys if is_my_turn else [], sync_dist.epoch_shares(self._trainer)))
                shares = _by_key([report for _, report in reports])
                for key in sorted({key for wanted, _ in reports for key in wanted}):
                    self._compute(key, shares[key])
            if is_my_turn:
                return

    def _compute(self, key: str, shares: list[Share]) -> None:
        sizes = [int(share["sums"].get("cumulated_batch_size", 1)) for share in shares]
        # Lightning's own result is kept, bit for bit, where it is right. It rounds the mean of unequal sizes down.
        if not shares[0]["is_tensor"] or sizes == [sizes[0]] * self.ranks.size:
            sync_dist.compute_together(self._trainer, key, shares[0])
            return
        values, operation = torch.stack([share["sums"]["value"] for share in shares]), _operation(shares)
        total = values.sum() / sum(sizes) if operation == "mean" else getattr(values, operation)()
        set_epoch_value(self._trainer, key, shares[0], total)


def _by_key(reports: list[dict[str, Share]]) -> dict[str, list[Share]]:
    keys = dict.fromkeys(key for report in reports for key in report)
    return {key: [report[key] for report in reports if key in report] for key in keys}


def _operation(shares: list[Share]) -> str:
    return shares[0]["meta"]["reduce_fx"]
