"""The private settings of Lightning's strategies, and its record of this process's rank."""

from datetime import timedelta
from typing import Any

from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero
from lightning_utilities.core import rank_zero as utilities_rank_zero
from torch.distributed.constants import default_pg_timeout


def without_launcher(strategy: Strategy) -> Strategy:
    """Return `strategy`, for ranks that are already running. It then works in a notebook too."""
    strategy._configure_launcher = type(None)  # type: ignore[method-assign]
    return strategy


def backend_of(strategy: Any) -> str:
    chosen = getattr(strategy, "_process_group_backend", None)
    return chosen or ("nccl" if strategy.root_device.type == "cuda" else "gloo")


def own_timeout(strategy: Any) -> timedelta | None:
    """The timeout that the user has given to the strategy, if any."""
    timeout = getattr(strategy, "_timeout", None)
    return None if timeout == default_pg_timeout else timeout


def saves_folders(strategy: Any) -> bool:
    """Whether each rank writes its own part of a checkpoint."""
    is_sharded = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_sharded or getattr(strategy, "_save_distributed_checkpoint", False)


def skip_distributed_sampler(trainer: Any) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def sync_batchnorm(strategy: Any) -> None:
    """Apply `trainer.sync_batchnorm`, if it is set."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(strategy.lightning_module)


def set_rank(rank: int) -> int:
    """Tell Lightning's `rank_zero_only` which rank this process is, and return what it thought before."""
    before = getattr(rank_zero_only, "rank", 0)
    rank_zero_only.rank = rank_zero.rank_zero_only.rank = utilities_rank_zero.rank_zero_only.rank = rank  # type: ignore[attr-defined]
    return before


def launched_rank() -> int:
    """The rank that Lightning reads from a launcher's variables as it is imported."""
    return _get_rank() or 0
