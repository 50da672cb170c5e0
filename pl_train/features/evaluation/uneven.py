"""Runs the steps in which some ranks have no batch left."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torchmetrics import Metric

from pl_train.compat import replicas, results
from pl_train.compat.interception import before_collectives
from pl_train.features.evaluation.lasting import lasting_effects
from pl_train.runtime import rng
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.side_effects import Backup
from pl_train.runtime.walk import roots_of, walk


class Report(NamedTuple):
    """What a rank tells the others after such a step."""

    draws: dict[tuple[str, int], Any]  # each generator's new state, by its path and a checksum of its old state
    metrics: list[str]  # the paths of those that were updated
    lasting: list[str]  # what a filler batch did that could not be undone


class UnevenSteps:
    """An idle rank skips the step, unless the others need it. Then it runs a filler batch, and undoes that."""

    def __init__(self, trainer: Trainer, ranks: RankGroup) -> None:
        self.trainer, self.ranks = trainer, ranks
        roots = roots_of(trainer)
        self._generators = rng.Generators(*roots.values())
        self._metrics = {node.path: node.value for node in walk(roots) if isinstance(node.value, Metric)}
        self._is_sharded = replicas.is_sharded(trainer)

    def run(self, step: Callable[[], None], is_idle: bool) -> tuple[bool, list[str]]:
        """Return whether this rank has called `step`, and the lasting effects of any rank's filler batch."""
        replicas.broadcast_buffers(self.trainer)  # or that would call for a filler, and be undone with it
        state, metrics = self._rng_state(), self._metric_marks()
        has_run, report = True, Report({}, [], [])
        if not is_idle:
            self._run_batch(step)
            after = self._rng_state()
            report.draws.update({_key(path, state): after[path] for path in rng.changed(state, after)})
            report.metrics.extend(rng.changed(metrics, self._metric_marks()))
        elif has_run := self._is_sharded or self._is_filler_needed(False):
            report.lasting.extend(self._run_filler(step))
        reports = self.ranks.all_gather(report)
        if is_idle:
            # Generators that agreed across ranks go on agreeing, as they do when Lightning pads.
            draws = {key: new for each in reversed(reports) for key, new in each.draws.items()}
            self._set_rng_state(state | {key[0]: new for key, new in draws.items() if key == _key(key[0], state)})
        for path in {path for each in reports for path in each.metrics} & self._metrics.keys():
            results.mark_updated(self._metrics[path])
        return has_run, [effect for each in reports for effect in each.lasting]

    def _run_batch(self, step: Callable[[], None]) -> None:
        """Tell the idle ranks that they are needed just before the first collective, or after the step if they were."""
        if self._is_sharded:
            step()
            return
        lock, has_told = threading.RLock(), False  # autograd has threads of its own

        def tell(is_needed: bool) -> None:
            nonlocal has_told
            with lock:
                if not has_told:
                    has_told = True
                    self._is_filler_needed(is_needed)

        before = self._later_collectives()
        with before_collectives(lambda *_: tell(True)):
            step()
        tell(self._later_collectives() != before)

    def _is_filler_needed(self, by_this_rank: bool) -> bool:
        """A collective, which all ranks must start from one function."""
        return self.ranks.any(by_this_rank)

    def _later_collectives(self) -> Any:
        """What decides the collectives that this rank will start after the step."""
        return results.self_reducing_keys(self.trainer), replicas.will_broadcast_buffers(self.trainer)

    def _run_filler(self, step: Callable[[], None]) -> list[str]:
        backup = Backup(roots_of(self.trainer))
        with lasting_effects(backup) as lasting, results.discarding_logs(self.trainer):
            step()
        backup.restore()
        known = set(map(id, backup.values))
        for metric in results.metrics_in_use(self.trainer):
            if id(metric) not in known:  # the filler has made it
                metric.reset()
        return lasting

    def _metric_marks(self) -> dict[str, Any]:
        return {path: results.update_mark(metric) for path, metric in self._metrics.items()}

    def _rng_state(self) -> rng.State:
        return self._generators.get() | {"device": rng.device_state(self.trainer.strategy.root_device)}

    def _set_rng_state(self, state: rng.State) -> None:
        rng.set_device_state(self.trainer.strategy.root_device, state.pop("device"))
        self._generators.set(state)


def _key(path: str, state: rng.State) -> tuple[str, int]:
    return path, rng.derived_seed(state.get(path))
