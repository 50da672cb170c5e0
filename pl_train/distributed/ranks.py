"""How many ranks there are, on which devices, and which of them this process is."""

import os
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.accelerators import AcceleratorRegistry, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.errors import ConfigError, suggest
from pl_train.internals.hooks import Hooks
from pl_train.internals.reentry import batch_size_of


@dataclass
class DistributedSettings:
    """Training on several ranks.

    Args:
        global_batch_size: Samples in an optimizer step, over all ranks. Gradient accumulation follows from it.
        auto_micro_batch: Replace the training loader's batch size by the largest that fits in memory and divides
            global_batch_size.
        seed_per_rank: Train with seed + rank, so that dropout and augmentation differ. The first weights stay shared.
        timeout_minutes: How long a rank waits for the others.
    """

    global_batch_size: int | None = None
    auto_micro_batch: bool = False
    seed_per_rank: bool = False
    timeout_minutes: float = 30.0

    def __post_init__(self) -> None:
        if self.auto_micro_batch and not self.global_batch_size:
            raise ConfigError("distributed.auto_micro_batch needs distributed.global_batch_size.")
        if self.timeout_minutes <= 0 or (self.global_batch_size is not None and self.global_batch_size < 1):
            raise ConfigError("distributed.global_batch_size and distributed.timeout_minutes must be above 0.")


@dataclass(frozen=True)
class Layout:
    devices: Any  # as the Trainer takes them
    per_node: int = 1
    nodes: int = 1
    node_rank: int = 0
    local_rank: int = 0
    launcher: str | None = None  # None if we start this node's ranks ourselves
    address: str = "127.0.0.1"
    port: int = 0
    is_cpu: bool = True

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    @property
    def rank(self) -> int:
        return self.node_rank * self.per_node + self.local_rank


def find_layout(trainer: dict[str, Any]) -> Layout:
    """From the `trainer` section and the launcher's environment, which must agree."""
    accelerator, launched, devices = _accelerator(trainer["accelerator"]), _launched(), trainer["devices"]
    is_cpu = type(accelerator).__name__ == "CPUAccelerator"
    if launched and str(devices) in ("auto", "-1"):
        devices = launched.per_node
    elif devices == "auto":
        devices = 1 if hasattr(sys, "ps1") else accelerator.auto_device_count()  # in a notebook, as Lightning does
    try:
        devices = accelerator.parse_devices(devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        reason = (
            "there is no GPU here, and on a CPU it is a number of processes" if is_cpu else " ".join(str(error).split())
        )
        raise ConfigError(f"trainer.devices is {devices}, but {reason}.") from None
    per_node, nodes = len(devices) if isinstance(devices, list) else devices, trainer["num_nodes"]
    if launched:
        if per_node != launched.per_node:
            raise ConfigError(
                f"trainer.devices asks for {per_node} ranks a node, but {launched.launcher} started "
                f"{launched.per_node}. Leave it at auto to follow the launcher."
            )
        if nodes not in (1, launched.nodes):
            raise ConfigError(f"trainer.num_nodes is {nodes}, but {launched.launcher} runs on {launched.nodes}.")
        return replace(launched, devices=devices, is_cpu=is_cpu)
    if nodes == 1:
        return Layout(devices, per_node, is_cpu=is_cpu)
    if nodes < 1 or not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise ConfigError(
            f"trainer.num_nodes is {nodes}, but this is 1 process without a launcher. Use torchrun or srun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
        )
    env = os.environ
    return Layout(
        devices, per_node, nodes, int(env["NODE_RANK"]), 0, None, env["MASTER_ADDR"], int(env["MASTER_PORT"]), is_cpu
    )


def _accelerator(choice: Any) -> Any:
    if isinstance(choice, dict):
        module, _, name = choice["class_path"].rpartition(".")
        return getattr(import_module(module), name)(**choice.get("init_args", {}))
    name = choice
    if choice in ("auto", "gpu"):
        fallback = "cpu" if choice == "auto" else "cuda"
        name = "cuda" if CUDAAccelerator.is_available() else "mps" if MPSAccelerator.is_available() else fallback
    if name not in AcceleratorRegistry:
        raise ConfigError(
            f"trainer.accelerator: unknown '{name}'.{suggest(name, [*AcceleratorRegistry, 'gpu', 'auto'])}"
        )
    if not AcceleratorRegistry[name]["accelerator"].is_available():
        raise ConfigError(f"trainer.accelerator is {choice}, but this machine has no such device that torch can use.")
    return AcceleratorRegistry.get(name)


def _launched() -> Layout | None:
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        launcher, size, rank, local = "torchrun", int(env["WORLD_SIZE"]), int(env["RANK"]), int(env["LOCAL_RANK"])
        per_node = int(env.get("LOCAL_WORLD_SIZE", size))
        address, port = env.get("MASTER_ADDR", "127.0.0.1"), int(env.get("MASTER_PORT", 29500))
    elif _is_under_srun():
        launcher, size = "srun", int(env.get("SLURM_STEP_NUM_TASKS", env["SLURM_NTASKS"]))
        rank, local = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or env.get("SLURM_JOB_NUM_NODES", "1"))
        per_node = max(1, size // nodes)
        hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
        first_host = SLURMEnvironment.resolve_root_node_address(hosts) if hosts and nodes > 1 else "127.0.0.1"
        address = env.get("MASTER_ADDR", first_host)
        port = int(env.get("MASTER_PORT", 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    elif int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise ConfigError("mpirun is not supported: each process would train alone. Use torchrun or srun.")
    else:
        return None
    if size % per_node or rank % per_node != local:
        raise ConfigError(
            f"{launcher} placed rank {rank} of {size} as local rank {local}. Each node must run as many ranks as the "
            "others, numbered in a block: with SLURM, use --ntasks-per-node."
        )
    return Layout(None, per_node, size // per_node, rank // per_node, local, launcher, address, port)


def _is_under_srun() -> bool:
    env = os.environ
    # A batch script and an interactive shell have the task variables too, but no other task is running.
    is_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    is_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive") and "SLURM_STEP_NUM_TASKS" not in env
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    return tasks > 1 and {"SLURM_PROCID", "SLURM_NTASKS"} <= env.keys() and not is_script and not is_shell


class Running(ClusterEnvironment):
    """Tells Lightning that the ranks are there already."""

    creates_processes_externally = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @staticmethod
    def detect() -> bool:
        return False

    @property
    def main_address(self) -> str:
        return self.layout.address

    @property
    def main_port(self) -> int:
        return self.layout.port

    def world_size(self) -> int:
        return self.layout.size

    def global_rank(self) -> int:
        return self.layout.rank

    def local_rank(self) -> int:
        return self.layout.local_rank

    def node_rank(self) -> int:
        return self.layout.node_rank

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class GlobalBatch(Hooks):
    def __init__(self, size: int) -> None:
        self.size = size

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        if not is_training:
            return loaders
        key, batch = "distributed.global_batch_size", batch_size_of(trainer.train_dataloader)
        if not batch:
            raise ConfigError(f"{key} needs a training loader with a batch_size. Set trainer.accumulate_grad_batches.")
        unit = batch * trainer.world_size
        if self.size % unit:
            below = self.size // unit * unit
            nearest = " and ".join(str(size) for size in (below, below + unit) if size)
            raise ConfigError(
                f"{key} is {self.size}, which batches of {batch} on {trainer.world_size} rank(s) do not divide. "
                f"The nearest sizes that work: {nearest}."
            )
        if self.size > unit and not trainer.lightning_module.automatic_optimization:
            raise ConfigError(f"{key} needs accumulation, which a module that steps by hand must do itself.")
        trainer.accumulate_grad_batches = self.size // unit
        return loaders


class SeedPerRank(Hooks):
    def __init__(self, seed: int | None) -> None:
        self.seed = seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now, so that the weights and any split of the data are the same everywhere.
        if self.seed is not None and trainer.global_rank:
            seed_everything((self.seed + trainer.global_rank) % 2**32, workers=True, verbose=False)
            os.environ["PL_GLOBAL_SEED"] = str(self.seed)  # samplers divide one shuffle among the ranks


def threads_per_rank(layout: Layout) -> int:
    """As Lightning's own launcher sets them."""
    if layout.per_node == 1 or "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // layout.per_node)
