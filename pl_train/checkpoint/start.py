"""Where a command starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pl_train.checkpoint import storage
from pl_train.errors import ConfigError
from pl_train.rundir import RunDir


@dataclass
class Start:
    """Decided by rank 0, and the same on all ranks."""

    run_dir: RunDir
    run_id: str
    seed: int | None
    ckpt_path: Path | None = None
    is_finished: bool = False
    runs_longer: bool = False
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)


def peek(path: Path, trusted: bool) -> dict[str, Any]:
    """A Lightning checkpoint, with its tensors left on disk."""
    checkpoint = storage.load(path, trusted, lazily=True)
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise ConfigError(f"ckpt_path: {path} is not a Lightning checkpoint. For plain weights, use weights.path.")
    return checkpoint


def newest_whole(run_dir: RunDir, trusted: bool) -> tuple[Path | None, list[Path]]:
    """The checkpoint to resume from, and the newer ones that are damaged."""
    kept = sorted(run_dir.checkpoints.glob("step-*.ckpt"), key=lambda path: (-len(path.name), path.name))
    # Without last.ckpt, a best checkpoint is only what a kill during the very first save has left.
    candidates = [run_dir.last, run_dir.previous, *(kept if run_dir.last.exists() else [])]
    damaged: list[Path] = []
    for path in filter(Path.exists, candidates):
        try:
            storage.verify(path)
            peek(path, trusted)
            return path, damaged
        except storage.DamagedError:
            damaged.append(path)
    if damaged:
        raise ConfigError(
            f"{damaged[0]} is damaged, and no earlier checkpoint is whole.\n"
            "Restore it from a backup, or remove the checkpoints folder to start over."
        )
    return None, []
