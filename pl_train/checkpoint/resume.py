"""Saves what Lightning's checkpoint lacks, and puts a run back exactly where it was."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from pl_train.checkpoint import attributes
from pl_train.checkpoint.indexed import Indexed
from pl_train.checkpoint.resumable import Resumable
from pl_train.checkpoint.start import Start
from pl_train.checkpoint.streamed import Streamed
from pl_train.checkpoint.streams import State, Streams, device_state, set_device_state
from pl_train.distributed.team import Team
from pl_train.internals import reentry, results
from pl_train.internals.hooks import Hooks, Position, users_hook
from pl_train.rundir import FORMAT

SECONDS_BETWEEN_REPORTS = 5.0


class Resume(Hooks):
    def __init__(self, start: Start, saved: dict[str, Any], config: dict[str, Any], team: Team, replay: bool) -> None:
        """`saved` is our part of the checkpoint that the run goes on from, if any."""
        self.start, self.config, self.team, self.replay = start, config, team, replay
        self.saved = saved if saved.get("position") else {}
        self.own = saved if saved.get("run_id") == start.run_id else {}
        ranks = self.saved.get("ranks")
        self._rank: State = ranks[team.rank % len(ranks)] if ranks else {}
        self._is_waiting = bool(ranks)
        self._loaders: dict[bool, list[Resumable]] = {True: [], False: []}  # by whether they are for training
        self._made: dict[bool, State] = {}
        self._epoch_start: State = {}
        self._gradient_order: list[str] = []
        self._first_scalars: dict[str, str] = {}
        self._given: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_waiting and stage == "fit":
            trainer.fit_loop.resume_at = self.saved["position"]  # type: ignore[attr-defined]

    @contextmanager
    def making_loaders(self, trainer: Trainer, is_training: bool) -> Iterator[None]:
        streams = Streams(trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
        made = self._rank["made"].get(is_training) if self._is_waiting else None
        if made:
            streams.set(made["streams"])
        self._made[is_training] = made or {"epoch": trainer.current_epoch, "streams": streams.get()}
        with reentry.at_epoch(trainer, self._made[is_training]["epoch"]):
            yield

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        is_prefetched = is_training and any(sized_len(loader) is None for loader in loaders)
        # A loader that is returned again keeps its wrapper, and so its living workers.
        known = {id(wrapper.source): wrapper for wrapper in self._loaders[is_training]}
        wrappers = [
            known.pop(id(loader)) if id(loader) in known else _resumable(loader, is_prefetched) for loader in loaders
        ]
        for wrapper in wrappers:
            wrapper.asleep = self._is_waiting
        self._loaders[is_training] = wrappers
        return list(wrappers)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_scalars = attributes.scalars(pl_module)
        self._given = attributes.filled_collections(pl_module).keys() - self._rank.get("collected", {}).keys()
        model = trainer.strategy.model
        if (
            isinstance(model, DistributedDataParallel)
            and not _has_sparse(pl_module)
            and not model.find_unused_parameters
            and not model.static_graph
        ):
            self._watch_gradient_order(model, pl_module)

    def _watch_gradient_order(self, ddp: DistributedDataParallel, module: LightningModule) -> None:
        trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        order = self.saved.get("gradient_order", [])
        if sorted(order) == sorted(trained):
            self._gradient_order = order
            reentry.rebuild_buckets(ddp, [trained[name] for name in order])
            return

        def note(name: str) -> None:
            self._gradient_order.append(name)
            handles[name].remove()

        handles = {
            name: parameter.register_post_accumulate_grad_hook(lambda _, name=name: note(name))
            for name, parameter in trained.items()
        }

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_start = self._random_state(trainer)

    def _streams(self, trainer: Trainer) -> Streams:
        sources = [wrapper.source for wrappers in self._loaders.values() for wrapper in wrappers]
        return Streams(trainer.lightning_module, trainer.datamodule, *sources)  # type: ignore[attr-defined]

    def _random_state(self, trainer: Trainer) -> State:
        return {"streams": self._streams(trainer).get(), "device": device_state(trainer.strategy.root_device)}

    def _set_random_state(self, trainer: Trainer, state: State) -> None:
        self._streams(trainer).set(state["streams"])
        set_device_state(trainer.strategy.root_device, state["device"])

    def state(self, trainer: Trainer, position: Position | None) -> dict[str, Any]:
        """Our part of a checkpoint. With a `position`, all ranks must call this together."""
        state = {"format": FORMAT, "run_id": self.start.run_id, "config": self.config, "position": position}
        if position is None:
            return state
        module, loop = trainer.lightning_module, reentry.loop_state(trainer)
        mid_pass = position != "epoch" and not loop["is_last_batch"]
        rank = {
            "loop": loop | {"batch_size": reentry.batch_size_of(trainer.train_dataloader)},
            "loaders": {
                is_training: [wrapper.state(mid_pass and is_training) for wrapper in wrappers]
                for is_training, wrappers in self._loaders.items()
            },
            "made": self._made,
            "epoch_start": self._epoch_start,
            "random": self._random_state(trainer),
            "sums": results.training_sums(trainer),
            "collected": attributes.collected(module, self._given),
        }
        scalars = attributes.scalars(module)
        return state | {
            "ranks": self.team.gather(rank),
            "should_stop": trainer.should_stop,
            "accumulation": trainer.accumulate_grad_batches,
            "threads": torch.get_num_threads(),
            "gradient_order": self._gradient_order,
            "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
            "evaluating": [name for name, child in module.named_modules() if not child.training],
            "attributes": {name: text for name, text in scalars.items() if text != self._first_scalars.get(name)},
            # A module that steps by hand may be gathering gradients over several batches.
            "gradients": {
                name: parameter.grad
                for name, parameter in module.named_parameters()
                if not module.automatic_optimization and parameter.grad is not None
            },
        }

    def on_reentry(self, trainer: Trainer) -> None:
        module, rank = trainer.lightning_module, self._rank
        reentry.remake_validation_loaders(trainer, False in rank["made"], rank["loop"])
        if False not in rank["made"]:
            self._made.pop(False, None)
            self._loaders[False] = []
        self._repeat_start_hooks(trainer)
        self._restore_module(module)
        reasons = self._restore_loaders(trainer)
        if unsaved := attributes.restore_collected(module, rank["collected"]):
            reasons.append(f"self.{', self.'.join(unsaved)} could not be saved, being too large or not plain data")
        if self.team.size > 2 and _has_sparse(module):
            reasons.append("with sparse gradients, three or more ranks add up the first step in another order")
        results.restore_training_sums(trainer, rank["sums"])
        self._set_random_state(trainer, rank["random"])
        self._epoch_start = rank["epoch_start"]
        trainer.should_stop = self.saved["should_stop"] and not self.start.runs_longer
        self._is_waiting = False

        scalars = attributes.scalars(module)
        self._lost = {
            name: scalars.get(name) for name, text in self.saved["attributes"].items() if scalars.get(name) != text
        }
        self.on_train_batch_start = self._report_lost_attributes  # type: ignore[assignment, method-assign]
        if self.config["seed_everything"] is False:
            reasons.append("seed_everything is false, so whatever is drawn while the data is set up differs")
        if self.saved["threads"] != torch.get_num_threads() and module.device.type == "cpu":
            reasons.append(f"it ran on {self.saved['threads']} CPU threads, and now has {torch.get_num_threads()}")
        if module.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            reasons.append("some GPU kernels are not deterministic unless trainer.deterministic is true")
        for reason in dict.fromkeys(reasons):
            print(f"This resume may not be bit-exact: {reason}.")

    def _report_lost_attributes(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Only at the first batch, since a new epoch's hook may set them anew."""
        del self.on_train_batch_start
        scalars = attributes.scalars(pl_module)
        if lost := [f"self.{name}" for name, text in self._lost.items() if scalars.get(name) == text]:
            print(
                f"This resume may not be bit-exact: the module changes {', '.join(lost[:5])} and keeps it out of its "
                "checkpoint. If training depends on it, save it in on_save_checkpoint or make it a buffer."
            )

    def _repeat_start_hooks(self, trainer: Trainer) -> None:
        """What the hooks set up outside the checkpoint is set up again, and what they reset inside it is undone."""
        names = ["on_train_start"]
        if self.saved["position"] != "epoch":
            names.append("on_train_epoch_start")
            reentry.set_sampler_epochs(trainer)
            self._set_random_state(trainer, self._rank["epoch_start"])
            reentry.repeat_epoch_start(trainer)
        if users_hook(trainer, *names):
            reentry.load_checkpoint_again(trainer)

    def _restore_module(self, module: LightningModule) -> None:
        parameters = dict(module.named_parameters())
        for name, gradient in move_data_to_device(self.saved["gradients"], module.device).items():
            parameters[name].grad = gradient.clone()
        if any(key.startswith(("params", "model")) for key in self.start.changes):
            return  # a checkpoint never overrides the config
        frozen, evaluating = set(self.saved["frozen"]), set(self.saved["evaluating"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in frozen)
        for name, child in module.named_modules():
            child.training = name not in evaluating

    def _restore_loaders(self, trainer: Trainer) -> list[str]:
        saved, loop = self._rank["loaders"], self._rank["loop"]
        for wrapper in (*self._loaders[True], *self._loaders[False]):
            wrapper.asleep = False
        mid_pass = self.saved["position"] != "epoch" and not loop["is_last_batch"]
        tick, ranks = _Progress(), len(self.saved["ranks"])
        is_same = all(
            [each["kind"] for each in saved[key]] == [each.kind for each in self._loaders[key]] for key in saved
        )
        is_same &= loop["batch_size"] == reentry.batch_size_of(trainer.train_dataloader)
        is_same &= not mid_pass or self.saved["accumulation"] == trainer.accumulate_grad_batches
        if ranks == self.team.size and is_same and not any(key.startswith("data") for key in self.start.changes):
            reasons = [
                wrapper.restore(state, bool(loop["prefetched"]), self.replay, tick)
                for key in saved
                for wrapper, state in zip(self._loaders[key], saved[key], strict=True)
            ]
            if mid_pass:
                reentry.continue_fetching(trainer, loop)
            return [reason for reason in reasons if reason]
        return [self._find_place_afresh(trainer, mid_pass, tick)]

    def _find_place_afresh(self, trainer: Trainer, mid_pass: bool, tick: "_Progress") -> str:
        """Go on after as many samples as were consumed, though the epoch is now divided differently."""
        loop, ranks, accumulation = self._rank["loop"], len(self.saved["ranks"]), trainer.accumulate_grad_batches
        was, now = (
            (loop["batch_size"] or 1) * ranks,
            (reentry.batch_size_of(trainer.train_dataloader) or 1) * self.team.size,
        )
        if mid_pass:
            batches = int(min(loop["batches"] * was // now, trainer.num_training_batches - 1))
            batches -= batches % accumulation
            for wrapper, state in zip(self._loaders[True], [*self._rank["loaders"][True], *[None] * 99], strict=False):
                wrapper.skip_afresh(batches % (sized_len(wrapper) or batches + 1), state, tick)
            reentry.move_to_batch(trainer, batches)
        if ranks == self.team.size:
            return "the data or the size of its batches has changed"
        unit = "samples" if loop["batch_size"] else "batches"
        reason = f"it ran on {ranks} rank{'s' * (ranks > 1)} and now has {self.team.size}, so the effective batch "
        was, now = was * self.saved["accumulation"], now * accumulation
        reason += f"stays {now} {unit}" if was == now else f"goes from {was} to {now} {unit}"
        if mid_pass and 1 in (ranks, self.team.size):
            reason += ", and the rest of this epoch is shuffled anew"
        return reason


class _Progress:
    def __init__(self) -> None:
        self._reported = time.monotonic()

    def __call__(self, left: int) -> None:
        if time.monotonic() - self._reported > SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            print(
                f"Replaying consumed batches for an exact resume: {left:,} to go. "
                "`--checkpoint.replay false` skips this, and is not exact.",
                flush=True,
            )


def _has_sparse(module: LightningModule) -> bool:
    return any(getattr(child, "sparse", False) is True for child in module.modules())


def _resumable(loader: Any, is_prefetched: bool) -> Resumable:
    """`is_prefetched` says that Lightning may hold a batch that it has not yet trained on."""
    if reentry.is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__:
        return Indexed(loader, is_prefetched)
    return Streamed(loader)
