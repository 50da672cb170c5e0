"""One command on one rank. This is where the features are put together."""

import json
import math
import os
import shlex
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, seed_everything

from pl_train import building, failures
from pl_train.checkpoint import storage
from pl_train.checkpoint.final import FinalWeights
from pl_train.checkpoint.keeper import Keeper
from pl_train.checkpoint.resume import Resume
from pl_train.checkpoint.retune import Retune
from pl_train.checkpoint.signals import StopRequest, handling
from pl_train.checkpoint.start import Start, peek
from pl_train.checkpoint.trainable import TrainableOnly
from pl_train.checkpoint.weights import StartingWeights
from pl_train.config.checked import Config
from pl_train.distributed import slurm
from pl_train.distributed.evaluation import ExactEvaluation, SeededEvaluation
from pl_train.distributed.prediction import Predictions
from pl_train.distributed.ranks import GlobalBatch, SeedPerRank, threads_per_rank
from pl_train.distributed.team import Team
from pl_train.errors import Stopped
from pl_train.internals.trainer import Trainer, set_rank
from pl_train.isolation import isolated
from pl_train.optim.assembly import Optimizers
from pl_train.optim.eightbit import EightBit
from pl_train.optim.ema import Ema, TrainedWeights
from pl_train.optim.groups import Params
from pl_train.optim.guard import Guard
from pl_train.plan import uses_zero
from pl_train.rundir import write_text
from pl_train.speed.features import speed_features
from pl_train.speed.recomputing import ActivationCheckpointing
from pl_train.speed.throughput import Throughput
from pl_train.tracking.metrics_file import MetricsFile
from pl_train.tracking.notebook import LiveCurves
from pl_train.tracking.progress import Opening, Progress, print_block
from pl_train.tracking.record import Hyperparameters, Record, best_of
from pl_train.tracking.terminal import Terminal
from pl_train.tracking.wandb_logger import wandb_logger


class Job:
    model: LightningModule
    data: LightningDataModule | None
    trainer: Trainer

    def __init__(self, command: str, config: Config, start: Start, team: Team, command_line: str | None) -> None:
        self.command, self.config, self.start, self.team = command, config, start, team
        self.command_line = command_line
        self.is_fit = command == "fit"
        self.folder = start.run_dir.path if self.is_fit else start.run_dir.eval
        self.facts: dict[str, str] = {}  # what the features have to say in the opening block

    def run_as(self, local_rank: int) -> None:
        """In a process that this node's first rank has started."""
        with isolated():
            self.team.become(local_rank)
            self.run()

    def run(self) -> Any:
        config, team = self.config, self.team
        self.terminal = Terminal(config.secrets, is_silent=team.rank > 0 or config.settings.run.quiet)
        self.stop = StopRequest(give_up=(lambda: os._exit(130)) if self.command_line else None)
        log = self.start.run_dir.log if self.is_fit else self.folder / f"{self.command}.log"
        warning_signal, requeues = slurm.warning_signal(config.values["trainer"]["plugins"])
        with (
            handling([signal.SIGINT, signal.SIGTERM, warning_signal], self.stop),
            self.terminal.capturing(log if team.rank == 0 else None),
            failures.explained(self.terminal.log, lambda: getattr(self, "trainer", None)),
            ExitStack() as self.stack,
        ):
            team.announce()
            set_rank(team.rank)
            torch.set_num_threads(threads_per_rank(team.layout))
            print_block({"run": str(self.start.run_dir.path)})
            if self.is_fit and self.command_line and not config.settings.run.dir:
                print_block({"to resume": self._command("fit")})
            for message in self.start.messages:
                print(message)
            try:
                return self._fit() if self.is_fit else self._evaluate()
            except Stopped as stopped:
                print(self._how_to_go_on())
                if stopped.signal_number == warning_signal and requeues and team.rank == 0:
                    slurm.requeue()
                raise

    def _build(self, ckpt_path: Path | None) -> tuple[dict[str, Any], list[Callback]]:
        """Seed, build the user's objects, and return the Trainer's arguments and the features that shape the model."""
        settings, facts = self.config.settings, self.facts
        checkpoint = peek(ckpt_path, settings.trusted) if ckpt_path else {}
        self.saved, self.first_step = storage.ours(checkpoint), checkpoint.get("global_step", 0)
        left_out = list(self.saved.get("left_out", ()))
        params = Params(settings.params, self.is_fit, facts)
        shaping: list[Callback] = []
        eight_bit = EightBit(settings.bitsandbytes, self.is_fit, facts) if settings.bitsandbytes else None
        if eight_bit:
            shaping.append(eight_bit.embeddings)
            self.stack.enter_context(eight_bit.watching_loads())
        if settings.weights and (not ckpt_path or left_out):
            shaping.append(StartingWeights(settings.weights, settings.trusted, facts))
        shaping.append(params)
        if left_out or (settings.checkpoint.trainable_only and self.is_fit):
            shaping.append(TrainableOnly(settings.checkpoint.trainable_only and self.is_fit, left_out))
        shaping += [eight_bit] if eight_bit else []

        if self.start.seed is not None:
            seed_everything(self.start.seed, workers=True, verbose=False)
        self.built = self.config.components.build()
        self.model = self.config.objects.get("model", self.built.get("model"))
        self.data = self.config.objects.get("data", self.built.get("data"))
        arguments = vars(self.built.trainer).copy()
        if settings.run.debug:
            arguments |= building.debug_limits(arguments)
            shaping.append(building.NoWorkers())
            facts["debug"] = f"{building.DEBUG_BATCHES} batches of each stage, no workers, no wandb"
        return arguments, shaping

    def _make_trainer(self, arguments: dict[str, Any], callbacks: list[Callback], metrics: MetricsFile) -> None:
        config, settings, team = self.config, self.config.settings, self.team
        if team.size > 1 and settings.evaluation.exact and self.command != "predict":
            callbacks.insert(0, ExactEvaluation(team, may_shard=arguments["use_distributed_sampler"]))
        if settings.evaluation.seed is not None:
            callbacks.append(SeededEvaluation(settings.evaluation.seed))
        callbacks.append(Opening(self.facts, arguments["precision"]))
        if team.rank == 0 and arguments["enable_progress_bar"] is not False and not building.has_own_bar(arguments):
            callbacks.append(Progress(self.terminal))

        is_asked = self.is_fit or any(
            key[0] == "wandb" or key[:2] == ("trainer", "logger") for key in config.layers.flags
        )
        allows_wandb = is_asked and not settings.run.debug
        has_wandb = allows_wandb and settings.wandb is not None and settings.wandb.chosen_mode != "disabled"
        loggers = building.users_loggers(arguments, self.folder, self.is_fit, allows_wandb, has_wandb)
        with_zero = uses_zero(self.command, team.layout)
        zero_file = self.folder / "deepspeed.json" if self.is_fit else None
        arguments["strategy"] = building.choose_strategy(
            config, arguments["strategy"], team.layout, with_zero, zero_file
        )
        if settings.zero and with_zero:
            self.facts["zero"] = f"stage {settings.zero.stage}"
        self.trainer = building.make_trainer(
            config, arguments | {"logger": [*loggers, metrics]}, team.layout, callbacks
        )
        if settings.wandb and has_wandb:
            defaults = {"name": config.name, "job_type": self.command, "tags": settings.run.tags}
            values = config.secrets.mask(config.settled(self.start.run_dir.path, self.start.seed))
            run_id = self.start.run_id or None
            logger = self.stack.enter_context(
                wandb_logger(settings.wandb, self.folder, run_id, defaults, values, team.rank)
            )
            self.trainer.loggers = [*loggers, logger, metrics]
            self.facts["wandb"] = (
                f"offline, in {self.folder / 'wandb'}"
                if team.rank or logger.experiment.offline
                else logger.experiment.url
            )
        self.stack.enter_context(building.process_group(self.trainer, team))

    def _fit(self) -> bool:
        config, settings, start, team, facts = self.config, self.config.settings, self.start, self.team, self.facts
        values = config.settled(start.run_dir.path, start.seed)
        self.terminal.log(f"--- config ---\n{config.to_yaml(values)}---\n")
        arguments, callbacks = self._build(start.ckpt_path)
        if start.ckpt_path:
            print_block({"resuming": f"from step {self.first_step:,}, {start.ckpt_path}"})
            if not self.saved.get("position"):
                print("This resume is not bit-exact: the checkpoint has no record of the data and the random state.")

        if settings.activation_checkpointing:
            callbacks.append(ActivationCheckpointing(settings.activation_checkpointing, facts))
        callbacks += speed_features(
            settings.speed, settings.distributed, settings.zero is not None, self.saved, team, facts
        )
        optimizer, scheduler = (_spec(self.built.get(key), values[key]) for key in ("optimizer", "lr_scheduler"))
        optimizers = Optimizers(optimizer, scheduler, settings.checkpoint.monitor or "val_loss", facts)
        self.stack.enter_context(optimizers.installed_on(self.model))
        resume = Resume(start, self.saved, config.secrets.mask(values), team, settings.checkpoint.replay)
        guard, throughput = Guard(settings.guard, team), Throughput()
        callbacks += [TrainedWeights(), optimizers, Retune(optimizers, bool(start.changes) or start.runs_longer), guard]
        if settings.ema:
            callbacks.insert(0, Ema(settings.ema))  # before frozen weights are left out of a checkpoint
            facts["ema"] = f"decay {settings.ema.decay}"
        if settings.distributed.global_batch_size:
            callbacks.append(GlobalBatch(settings.distributed.global_batch_size))
        if settings.distributed.seed_per_rank:
            callbacks.append(SeedPerRank(start.seed))
        callbacks += [resume, throughput]
        if arguments["enable_autolog_hparams"]:
            callbacks.append(Hyperparameters(config.secrets))
        self.keeper = None
        if arguments["enable_checkpointing"] is False or arguments["fast_dev_run"]:
            facts["checkpoints"] = "off, so this run cannot be resumed"
        else:
            self.keeper = Keeper(settings.checkpoint, start.run_dir, resume, team, self.stop)
            callbacks.append(self.keeper)
            arguments["callbacks"] = [FinalWeights(start.run_dir, team), *building.as_list(arguments["callbacks"])]
        metrics = self.stack.enter_context(closing(MetricsFile(self.folder, start.run_dir.metrics)))
        record = Record(start, config.to_yaml(values), resume.own, metrics, (self.keeper, guard, throughput))
        if team.rank == 0:
            callbacks.append(record)
            if self.terminal.is_notebook and self.terminal.is_live and LiveCurves.can_draw():
                callbacks.append(LiveCurves(start.run_dir.path))

        with ExitStack() as recording:
            if team.rank == 0:
                recording.enter_context(record.keeping(config.secrets.mask(self.command_line or "pl_train.Run")))
            self._make_trainer(arguments, callbacks, metrics)
            self.trainer.fit(self.model, datamodule=self.data, ckpt_path=start.ckpt_path)
        if team.rank == 0:
            print_block(record.closing_facts() | best_of(start.run_dir.read_summary()) | self._next_command())
        return True

    def _evaluate(self) -> Any:
        settings = self.config.settings
        arguments, callbacks = self._build(self.start.ckpt_path)
        predictions = Predictions(settings.prediction, self.folder, self.config.masked, self.team)
        callbacks += [predictions] if self.command == "predict" else []
        arguments |= {"enable_checkpointing": building.has_own_checkpoints(arguments)}
        self._make_trainer(arguments, callbacks, MetricsFile(self.folder, None))
        run: Callable[..., Any] = getattr(self.trainer, self.command)
        given = {"datamodule": self.data, "ckpt_path": self.start.ckpt_path}
        if self.command == "predict":
            returned = run(self.model, return_predictions=bool(settings.return_predictions), **given)
            return returned if settings.return_predictions else predictions.result
        metrics = {name: value for each in run(self.model, verbose=False, **given) for name, value in each.items()}
        if self.team.rank == 0:
            path = self.folder / f"{self.command}.json"
            finite = {
                name: None if isinstance(each, float) and not math.isfinite(each) else each
                for name, each in metrics.items()
            }
            write_text(path, json.dumps(finite, indent=2) + "\n")
            shown = {
                name: f"{value:.6g}" if isinstance(value, float) else str(value) for name, value in metrics.items()
            }
            print_block((shown if settings.verbose else {}) | {"saved": str(path)})
        return metrics

    def load_model(self, ckpt_path: Path | None) -> None:
        """Build the model and give it its weights, in this process alone, and run nothing."""
        with ExitStack() as self.stack:
            arguments, callbacks = self._build(ckpt_path)
            plain = {"strategy": "auto", "accelerator": "cpu", "logger": False, "callbacks": None, "plugins": None}
            plain |= {"enable_checkpointing": False, "precision": None, "sync_batchnorm": False}
            self.trainer = building.make_trainer(self.config, arguments | plain, self.team.layout, callbacks)
            with failures.explained(lambda _: None, lambda: self.trainer):
                self.trainer.load_model(self.model, self.data, ckpt_path)

    def _next_command(self) -> dict[str, str]:
        command = "validate" if self.trainer.enable_validation else "export --out model.safetensors"
        return {"next": self._command(command)} if self.command_line else {}

    def _command(self, name: str) -> str:
        return f"pl-train {name} --config {shlex.quote(str(self.start.run_dir.path))}"

    def _how_to_go_on(self) -> str:
        saved_step = getattr(getattr(self, "keeper", None), "saved_step", None)
        if saved_step is None:
            return "Stopped."
        how = self._command("fit") if self.command_line else "run.fit()"
        return f"Stopped, and saved at step {saved_step:,}. To go on: {how}"


def _spec(built: Any, values: dict[str, Any] | None) -> dict[str, Any] | None:
    """A class's arguments as objects, with our keys that the parser does not see."""
    if not built or not values:
        return None
    inner = {name: each for name, each in values.get("init_args", {}).items() if name == "schedulers"}
    return values | {"init_args": vars(built.get("init_args", Namespace())) | inner}
