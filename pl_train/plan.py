"""Decides, before anything is built, which run a command means and where it starts from."""

import os
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pl_train.checkpoint import storage
from pl_train.checkpoint.start import Start, newest_whole, peek
from pl_train.config import changes, files
from pl_train.config.checked import Config
from pl_train.distributed.ranks import Layout
from pl_train.distributed.zero import check_zero
from pl_train.errors import ConfigError
from pl_train.rundir import RunDir, write_text


def refuse_impossible(config: Config, command: str, layout: Layout) -> None:
    """The pairs of keys that do not combine."""
    settings, values = config.settings, config.values
    trainer, eight_bit, zero = values["trainer"], settings.bitsandbytes, settings.zero
    optimizer = (values["optimizer"] or {}).get("class_path", "torch.optim.Adam")
    has_twin = optimizer in ("torch.optim.Adam", "torch.optim.AdamW") or optimizer.startswith("bitsandbytes.")
    needs_twin = eight_bit and (eight_bit.optimizer or not (eight_bit.linear or eight_bit.embedding == "stable"))
    refusals = {
        "model: the config names no model. Add `model: {class_path: model.Net}`.": not values["model"],
        "bitsandbytes.embedding: stable adds a new LayerNorm after each table, which damages pretrained `weights`.\n"
        "It is for training from scratch. Use `embedding: true` here.": (
            eight_bit and eight_bit.embedding == "stable" and settings.weights and not _has_stable_weights(config)
        ),
        "trainer.barebones switches off the logging and saving that pl-train is built on.": trainer["barebones"],
    }
    if command == "fit":
        refusals |= {
            f"bitsandbytes: the optimizer is {optimizer}. Only Adam and AdamW have 8-bit twins here.": (
                needs_twin and eight_bit and eight_bit.optimizer is not False and not has_twin
            ),
            "distributed.global_batch_size sets trainer.accumulate_grad_batches. Give only one of them.": (
                settings.distributed.global_batch_size and trainer["accumulate_grad_batches"] != 1
            ),
            "distributed.seed_per_rank needs a seed, and seed_everything is false.": (
                settings.distributed.seed_per_rank and values["seed_everything"] is False
            ),
            "ema needs whole weights on each rank, and zero.stage 3 divides them.": (
                settings.ema and zero and zero.stage == 3
            ),
            "bitsandbytes.linear does not combine with zero.": eight_bit and eight_bit.linear and zero,
            "speed.compile, speed.fused and speed.cuda_graph do not combine with zero.": (
                zero
                and settings.speed
                and any(vars(settings.speed).get(part) for part in ("compile", "fused", "cuda_graph"))
            ),
        }
    for message, applies in refusals.items():
        if applies:
            raise ConfigError(message)
    if zero and uses_zero(command, layout):
        check_zero(zero, trainer)


def uses_zero(command: str, layout: Layout) -> bool:
    """One process evaluates a ZeRO run without DeepSpeed, since its checkpoints are ordinary ones."""
    return command == "fit" or layout.size > 1


def _has_stable_weights(config: Config) -> bool:
    """Whether `weights` come from an earlier stage that had stable embeddings itself."""
    path = config.settings.weights.file() if config.settings.weights else Path()
    if path.suffix != ".ckpt":
        return False
    earlier = storage.ours(storage.load(path, config.settings.trusted, lazily=True)).get("config", {})
    return (earlier.get("bitsandbytes") or {}).get("embedding") == "stable"


def _seed(config: Config, earlier: dict[str, Any] | None) -> int | None:
    seed = config.values["seed_everything"]
    if seed is True:
        seed = earlier["seed_everything"] if earlier else secrets.randbelow(2**32)
    if not 0 <= seed < 2**32:
        raise ConfigError(f"seed_everything must lie between 0 and {2**32 - 1}, and is {seed}.")
    return None if seed is False else seed


def _new_run(config: Config) -> RunDir:
    return RunDir.new(Path(config.values["trainer"]["default_root_dir"] or ".").expanduser() / "runs" / config.name)


def _named_run(config: Config) -> RunDir | None:
    path = config.settings.run.dir
    if path is not None and (not path or "://" in path):
        raise ConfigError(f"run.dir must be a folder on a file system, and is '{path}'.")
    return RunDir(Path(path).expanduser()) if path else None


def _written_config(run_dir: RunDir) -> dict[str, Any] | None:
    return files.read(run_dir.config)[0] if run_dir.is_run() and run_dir.config.exists() else None


def _run_of_slurm_job(config: Config) -> RunDir | None:
    """The timestamped run that this job began before it was requeued. A job may also start several, one by one."""
    job, is_requeued = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    for run_dir in map(RunDir, sorted(_new_run(config).path.parent.glob("*"), reverse=True) if job else ()):
        summary = run_dir.read_summary()
        if (
            summary.get("slurm_job") == job
            and (is_requeued or summary["status"] != "finished")
            and not run_dir.is_live()
        ):
            earlier = _written_config(run_dir)
            if earlier and not _changes(config, earlier):
                return run_dir
    return None


def _changes(config: Config, earlier: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    now = config.masked
    if now["seed_everything"] is True:
        now["seed_everything"] = earlier["seed_everything"]
    return changes.training_changes(earlier, now, config.given)


def _named_checkpoint(config: Config, run_dir: RunDir | None, is_insisted_on: bool = False) -> Path | None:
    """`ckpt_path`, unless it is the one that this very run was started from."""
    name = config.settings.ckpt_path
    is_origin = run_dir and run_dir.last.exists() and name == (_written_config(run_dir) or {}).get("ckpt_path")
    if name is None or (is_origin and not is_insisted_on):
        return None
    path = Path(name).expanduser()
    if name in ("best", "last", "final") and not path.exists():
        path = run_dir.checkpoints / f"{name}.ckpt" if run_dir else path
    elif RunDir(path).is_run():
        path = RunDir(path).trained_weights() or RunDir(path).last
    if not path.exists():
        raise ConfigError(f"ckpt_path: there is no checkpoint at {path}.")
    return path


def _resumable_part(path: Path, trusted: bool) -> dict[str, Any]:
    checkpoint = peek(path, trusted)
    if "lr_schedulers" not in checkpoint:
        raise ConfigError(f"ckpt_path: {path} has no optimizer state to go on from. Give it as weights.path instead.")
    return storage.ours(checkpoint)


def plan_fit(config: Config, claims: ExitStack) -> Start:
    """The run directory stays locked until `claims` is closed."""
    settings, messages = config.settings, []
    is_trial = settings.run.debug or bool(config.values["trainer"]["fast_dev_run"])
    run_dir = _named_run(config) or _run_of_slurm_job(config) or _new_run(config)
    found = {} if run_dir.is_unnamed else run_dir.read_summary()
    was_trial = found.get("debug", False)
    if is_trial and not was_trial and found.get("status", "untrained") != "untrained":
        messages.append(f"{run_dir.path} holds a real run, which this trial leaves alone.")
        run_dir = _new_run(config)
    is_fresh = is_trial or was_trial or run_dir.is_unnamed
    named = None if settings.ckpt_path == "last" else _named_checkpoint(config, None if is_fresh else run_dir)
    saved = _resumable_part(named, settings.trusted) if named else {}
    claims.enter_context(run_dir.claimed(exclusive=True))
    if run_dir.read_summary().get("debug"):
        shutil.rmtree(run_dir.checkpoints, ignore_errors=True)
        run_dir.update_summary(status="untrained", debug=False)
    if is_trial:
        run_dir.update_summary(debug=True)

    summary, (newest, damaged) = run_dir.read_summary(), newest_whole(run_dir, settings.trusted)
    own = storage.ours(peek(newest, settings.trusted)) if newest else {}
    run_id = own.get("run_id") or summary.get("id") or secrets.token_hex(6)
    if named and newest and saved.get("run_id") != run_id:
        raise ConfigError(
            f"ckpt_path: {run_dir.path} has checkpoints of its own. Give {named} a new run.dir to go on in."
        )
    is_finished = summary.get("status") == "finished" and not damaged and not named
    earlier = (saved if named else own).get("config") or (_written_config(run_dir) if is_finished else None)
    start = Start(run_dir, run_id, _seed(config, earlier), named or newest, messages=messages)
    if earlier:
        start.changes, start.runs_longer = _changes(config, earlier), changes.runs_longer(earlier, config.masked)
        start.is_finished = is_finished and not start.runs_longer
        _judge_changes(config, start, is_own=not named or saved.get("run_id") == run_id)
    if is_finished and start.runs_longer and not newest and summary.get("step"):
        raise ConfigError(f"{run_dir.path} is finished, and has no checkpoint to go on from. Set another run.dir.")
    if settings.weights and not start.is_finished and (not start.ckpt_path or (saved or own).get("left_out")):
        settings.weights.file()
    elif settings.weights and named:
        messages.append("`weights` are not loaded, as ckpt_path is given.")
    if not start.is_finished and run_dir.checkpoints.exists() and not os.access(run_dir.checkpoints, os.W_OK):
        raise ConfigError(f"Cannot write in {run_dir.checkpoints}: Permission denied.")
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
        messages.append(f"{path} is damaged, so the run goes on from the checkpoint before it.")
    return start


def _judge_changes(config: Config, start: Start, is_own: bool) -> None:
    if not start.changes:
        return
    listed = changes.describe(start.changes)
    if is_own and not config.settings.run.accept_changes:
        raise ConfigError(
            f"The config differs from the one that {start.run_dir.path} was trained with:\n{listed}\n"
            "Add `--run.accept_changes true` to go on with the new values, or set another run.dir."
        )
    if not start.is_finished:
        start.messages.append(f"Going on with a changed config:\n{listed}")


def plan_evaluation(config: Config, claims: ExitStack | None) -> Start:
    """Without `claims`, as for `export`, no directory is made."""
    run_dir = _named_run(config)
    ckpt_path = _named_checkpoint(config, run_dir, ("ckpt_path",) in config.layers.flags) or (
        run_dir.trained_weights() if run_dir else None
    )
    if ckpt_path:
        peek(ckpt_path, config.settings.trusted)
        storage.verify(ckpt_path)
        source = str(ckpt_path)
    elif config.settings.weights:
        source = str(config.settings.weights.file())
    else:
        source = "the model as built: there is no checkpoint, and no `weights`"
    run_dir = run_dir or (RunDir.holding(ckpt_path) if ckpt_path else None) or _new_run(config)
    earlier = None if run_dir.is_unnamed else _written_config(run_dir)
    start = Start(run_dir, "", _seed(config, earlier), ckpt_path, messages=[f"{'using':<11} {source}"])
    if claims is not None:
        claims.enter_context(run_dir.claimed(exclusive=False))
        try:
            run_dir.eval.mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot write in {run_dir.path}: {error.strerror}. Set another run.dir.") from None
        if earlier is None:
            write_text(run_dir.config, config.to_yaml(config.settled(run_dir.path, start.seed)))
    return start
