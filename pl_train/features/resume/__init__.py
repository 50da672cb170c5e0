"""Exact resume: saves what Lightning's checkpoint lacks, and restores it. It has no key of its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from pl_train.compat import loop_state, results
from pl_train.compat.loaders import batch_size_of, is_indexed
from pl_train.feature import Context, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.features.resume import first_release
from pl_train.features.resume.attributes import Attributes
from pl_train.features.resume.indexed import IndexedLoader
from pl_train.features.resume.resumable import ResumableLoader
from pl_train.features.resume.streamed import StreamedLoader
from pl_train.hooks import Position, hooks, user_hook
from pl_train.runtime.console import print_block
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.rng import Generators, State, device_state, set_device_state
from pl_train.runtime.run_dir import FORMAT
from pl_train.runtime.walk import roots_of

SECONDS_BETWEEN_REPORTS = 5.0


class Resume(Feature):
    """Saves and restores each rank's RNG state, loader positions and running metrics."""

    before = {"RunRecord": "it truncates metrics.jsonl after the start hooks have run again"}
    saves = {
        "format": "The version of this schema.",
        "run_id": "The run that wrote the checkpoint.",
        "config": "Its config, without secrets.",
        "position": "What comes next: `batch`, `validation` or `epoch`. If null, Resume's entries below are absent.",
        "ranks": "For each rank: its `loop` counters, `loaders` positions, RNG state (`random`, at `epoch_start`, and "
        "when the loaders were `made`), logged `sums`, and `plain` attributes.",
        "should_stop": "`trainer.should_stop`.",
        "accumulation": "`trainer.accumulate_grad_batches`.",
        "threads": "The number of CPU threads.",
        "frozen": "The parameters that do not require a gradient.",
        "evaluating": "The submodules in eval mode.",
        "gradients": "The gradients that manual optimization has accumulated.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.start, self.config = context.start, context.config.secrets.mask(context.config.for_run(context.start))
        self.saved = context.saved if context.saved.get("position") else {}
        ranks = self.saved.get("ranks")
        self._rank: State = ranks[self.ranks.rank % len(ranks)] if ranks else {}
        self._position: Position | None = None
        self.doubts: list[str] = []  # why this resume may not be exact
        self.is_waiting = bool(ranks)  # for the saved position to be restored
        self._loaders: dict[bool, list[ResumableLoader]] = {True: [], False: []}  # by whether they are for training
        self._made: dict[bool, State] = {}
        self._epoch_start: State = {}
        self._between_epochs: Generators | None = None  # as a save has just found them

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        if self.start.ckpt_path:
            run_dir, path = self.start.checkpoints_run, shown(self.start.ckpt_path)
            source = f"of {run_dir.name}" if run_dir and self.start.is_temporary else path
            print_block({"resuming": f"from step {self.context.start_step:,}, {source}"})
            if not self.saved:
                self.doubts = ["the checkpoint has no loader position and no RNG state"]
                print(f"This resume is not bit-exact: {self.doubts[0]}.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.is_waiting and stage == "fit":
            trainer.fit_loop.resume_at = self.saved["position"]  # type: ignore[attr-defined]

    @contextmanager
    def making_loaders(self, trainer: Trainer, is_training: bool) -> Iterator[None]:
        generators = Generators(trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
        made = self._rank["made"].get(is_training) if self.is_waiting else None
        if made:
            generators.set(made["streams"])
        self._made[is_training] = made or {"epoch": trainer.current_epoch, "streams": generators.get()}
        with loop_state.at_epoch(trainer, self._made[is_training]["epoch"]):
            yield

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        is_prefetched = is_training and any(sized_len(loader) is None for loader in loaders)
        # A loader that is returned again keeps its wrapper, and so its persistent workers.
        known: dict[int, Any] = {id(wrapper.source): wrapper for wrapper in self._loaders[is_training]}
        wrappers = [known.pop(id(loader), None) or self._resumable(loader, is_prefetched) for loader in loaders]
        for wrapper in wrappers:
            wrapper.is_paused = self.is_waiting
        self._loaders[is_training], self._between_epochs = wrappers, None
        return list(wrappers)

    def _resumable(self, loader: Any, is_prefetched: bool) -> ResumableLoader:
        """Wrap `loader`. `is_prefetched` says that Lightning may hold a batch that it has not yet trained on."""
        attributes = self.find(Attributes)
        if is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__:
            return IndexedLoader(loader, is_prefetched, attributes.is_secret, attributes.is_restoring)
        return StreamedLoader(loader, attributes.is_secret, attributes.is_restoring)

    def note_epoch_start(self, trainer: Trainer) -> None:
        generators, self._between_epochs = self._between_epochs or self._generators(trainer), None
        self._epoch_start = _rng_state(trainer, generators)

    def _generators(self, trainer: Trainer) -> Generators:
        sources = [wrapper.source for wrappers in self._loaders.values() for wrapper in wrappers]
        module, data, *callbacks = roots_of(trainer).items()
        optimizers = {f"optimizer#{n}": each for n, each in enumerate(trainer.optimizers)}
        return Generators(module[1], data[1], *sources, **dict(callbacks), **optimizers)

    def _set_rng_state(self, trainer: Trainer, state: State) -> None:
        self._generators(trainer).set(state["streams"])
        set_device_state(trainer.strategy.root_device, state["device"])

    @contextmanager
    def saving_at(self, position: Position | None) -> Iterator[None]:
        """Make the checkpoints that all ranks save in this block resumable at `position`."""
        self._position = position
        try:
            yield
        finally:
            self._position = None

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        position = self._position
        state = {"format": FORMAT, "run_id": self.start.run_id, "config": self.config, "position": position}
        if position is None:
            return state
        module, loop = trainer.lightning_module, loop_state.read(trainer)
        mid_pass = position != "epoch" and not loop["is_last_batch"]
        generators = self._generators(trainer)
        self._between_epochs = generators if position == "epoch" else None
        rank = {
            "loop": loop | {"batch_size": batch_size_of(trainer.train_dataloader)},
            "loaders": {
                is_training: [wrapper.state(mid_pass and is_training) for wrapper in wrappers]
                for is_training, wrappers in self._loaders.items()
            },
            "made": self._made,
            "epoch_start": self._epoch_start,
            "random": _rng_state(trainer, generators),
            "sums": results.training_sums(trainer),
            "plain": self.find(Attributes).state(trainer, checkpoint),
        }
        return state | {
            "ranks": self.ranks.gather(rank),
            "should_stop": trainer.should_stop,
            "accumulation": trainer.accumulate_grad_batches,
            "threads": torch.get_num_threads(),
            "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
            "evaluating": [name for name, child in module.named_modules() if not child.training],
            # In manual optimization the module may be accumulating gradients over several batches.
            "gradients": {
                name: parameter.grad
                for name, parameter in module.named_parameters()
                if not module.automatic_optimization and parameter.grad is not None
            },
        }

    def on_resume(self, trainer: Trainer) -> None:
        module, rank = trainer.lightning_module, self._rank
        loop_state.remake_validation_loaders(trainer, False in rank["made"], rank["loop"])
        if False not in rank["made"]:
            self._made.pop(False, None)
            self._loaders[False] = []
        self._repeat_start_hooks(trainer)
        self._restore_module(module)
        reasons = self._restore_loaders(trainer)
        wrappers = [*self._loaders[True], *self._loaders[False]]
        for wrapper in wrappers:
            wrapper.release()
        streams = [each.source for each in wrappers if each.kind == "streamed"]
        reasons += self.find(Attributes).restore(trainer, streams)
        reasons += first_release.restore_attributes(module, rank.get("collected", {}), self.saved.get("attributes", {}))
        reasons += filter(None, (hook(trainer) for hook in hooks(trainer, "why_inexact")))
        results.restore_training_sums(trainer, rank["sums"])
        self._set_rng_state(trainer, rank["random"])
        self._epoch_start = rank["epoch_start"]
        trainer.should_stop = self.saved["should_stop"] and not self.start.runs_longer
        self.is_waiting = False

        if self.config["seed_everything"] is False:
            reasons.append("seed_everything is false, so whatever is drawn while the data is set up differs")
        if self.saved["threads"] != torch.get_num_threads() and module.device.type == "cpu":
            reasons.append(f"it ran on {self.saved['threads']} CPU threads, and now has {torch.get_num_threads()}")
        if module.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            reasons.append("some GPU kernels are not deterministic unless trainer.deterministic is true")
        self.doubts = list(dict.fromkeys(reasons))
        for reason in self.doubts:
            print(f"This resume may not be bit-exact: {reason}.")

    def _repeat_start_hooks(self, trainer: Trainer) -> None:
        """Run the start hooks again for what they set outside the checkpoint, then reload what they reset in it."""
        names = ["on_train_start"]
        if self.saved["position"] != "epoch":
            names.append("on_train_epoch_start")
            loop_state.set_sampler_epochs(trainer)
            self._set_rng_state(trainer, self._rank["epoch_start"])
            loop_state.repeat_epoch_start(trainer)
        # Lightning loads the weights before it converts the module, which rounds float64 ones to float32.
        if user_hook(trainer, *names) or trainer.precision == "64-true":
            loop_state.load_checkpoint_again(trainer)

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
            wrapper.is_paused = False
        mid_pass = self.saved["position"] != "epoch" and not loop["is_last_batch"]
        tick, ranks = _ReplayProgress(), len(self.saved["ranks"])
        is_same = all(
            [each["kind"] for each in saved[key]] == [one.kind for one in self._loaders[key]] for key in saved
        )
        is_same &= loop["batch_size"] == batch_size_of(trainer.train_dataloader)
        is_same &= not mid_pass or self.saved["accumulation"] == trainer.accumulate_grad_batches
        if ranks == self.ranks.size and is_same and not any(key.startswith("data") for key in self.start.changes):
            reasons = [
                wrapper.restore(state, bool(loop["prefetched"]), self.context.config.settings.checkpoint.replay, tick)
                for key in saved
                for wrapper, state in zip(self._loaders[key], saved[key], strict=True)
            ]
            if mid_pass:
                loop_state.continue_fetching(trainer, loop)
            return [reason for reason in reasons if reason]
        return [self._skip_consumed_samples(trainer, mid_pass, tick)]

    def _skip_consumed_samples(self, trainer: Trainer, mid_pass: bool, tick: "_ReplayProgress") -> str:
        """Continue after as many samples as were consumed, though the epoch is now divided differently."""
        loop, ranks, accumulation = self._rank["loop"], len(self.saved["ranks"]), trainer.accumulate_grad_batches
        was = (loop["batch_size"] or 1) * ranks
        now = (batch_size_of(trainer.train_dataloader) or 1) * self.ranks.size
        if mid_pass:
            batches = int(min(loop["batches"] * was // now, trainer.num_training_batches - 1))
            batches -= batches % accumulation
            for wrapper, state in zip(self._loaders[True], [*self._rank["loaders"][True], *[None] * 99], strict=False):
                wrapper.skip_ahead(batches % (sized_len(wrapper) or batches + 1), state, tick)
            loop_state.move_to_batch(trainer, batches)
        if ranks == self.ranks.size:
            return "the data or the size of its batches has changed"
        unit = "samples" if loop["batch_size"] else "batches"
        reason = f"it ran on {ranks} rank{'s' * (ranks > 1)} and now has {self.ranks.size}, so the effective batch "
        was, now = was * self.saved["accumulation"], now * accumulation
        reason += f"stays {now} {unit}" if was == now else f"goes from {was} to {now} {unit}"
        if mid_pass and 1 in (ranks, self.ranks.size):
            reason += ", and the rest of this epoch is reshuffled"
        return reason


def _rng_state(trainer: Trainer, generators: Generators) -> State:
    return {"streams": generators.get(), "device": device_state(trainer.strategy.root_device)}


class EpochStart(Feature):
    """Has `Resume` keep the RNG state that the epoch's start hooks find."""

    before = {USER_CALLBACKS: "their start hooks may draw"}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.find(Resume).note_epoch_start(trainer)


class _ReplayProgress:
    """Prints a line now and then while consumed batches are replayed."""

    def __init__(self) -> None:
        self._reported = time.monotonic()

    def __call__(self, left: int) -> None:
        if time.monotonic() - self._reported > SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            advice = "`--checkpoint.replay false` skips this, and is not exact."
            print(f"Replaying consumed batches for an exact resume: {left:,} to go. {advice}", flush=True)
