"""Works out how many ranks there are, on which devices, and which of them this process is."""

import os
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.errors import ConfigError, suggest


@dataclass(frozen=True)
class Layout:
    """The ranks of a command, and this process's place among them."""

    devices: Any  # as the Trainer takes them
    per_node: int = 1
    nodes: int = 1
    node_rank: int = 0
    local_rank: int = 0
    launcher: str | None = None  # None if we start this node's ranks ourselves
    address: str = "127.0.0.1"
    port: int = 0
    accelerator: str = "cpu"
    timeout: timedelta = timedelta(minutes=30)

    @property
    def is_cpu(self) -> bool:
        return self.accelerator == "cpu"

    @property
    def size(self) -> int:
        return self.nodes * self.per_node

    @property
    def rank(self) -> int:
        return self.node_rank * self.per_node + self.local_rank


def find_layout(trainer: dict[str, Any], sees_launcher: bool = True) -> Layout:
    """Read the layout from the `trainer` section and the launcher's environment, which must agree."""
    accelerator, devices = _accelerator(trainer["accelerator"]), trainer["devices"]
    launched = _launched() if sees_launcher else None
    kind = type(accelerator).__name__.removesuffix("Accelerator").lower()
    if launched and str(devices) in ("auto", "-1"):
        devices = launched.per_node
    elif devices == "auto":
        devices = 1 if hasattr(sys, "ps1") else accelerator.auto_device_count()  # in a notebook, as Lightning does
    try:
        devices = accelerator.parse_devices(devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        if launched and devices == launched.per_node and kind == "cuda":
            raise ConfigError(_too_few_gpus(launched, accelerator.auto_device_count())) from None
        reason = "there is no GPU here, and on a CPU it is a number of processes" if kind == "cpu" else str(error)
        reason = "a Mac has one GPU. For several ranks, add `--trainer.accelerator cpu`" if kind == "mps" else reason
        raise ConfigError(f"trainer.devices is {devices}, but {' '.join(reason.split())}.") from None
    per_node, nodes = len(devices) if isinstance(devices, list) else devices, trainer["num_nodes"]
    if launched:
        if per_node != launched.per_node and kind == "cuda" and accelerator.auto_device_count() < launched.per_node:
            raise ConfigError(_too_few_gpus(launched, accelerator.auto_device_count()))
        if per_node != launched.per_node:
            raise ConfigError(
                f"trainer.devices asks for {per_node} ranks a node, but {launched.launcher} started "
                f"{launched.per_node}. Leave it at auto to follow the launcher."
            )
        if nodes not in (1, launched.nodes):
            raise ConfigError(f"trainer.num_nodes is {nodes}, but {launched.launcher} runs on {launched.nodes}.")
        return replace(launched, devices=devices, accelerator=kind)
    if nodes == 1:
        return Layout(devices, per_node, accelerator=kind)
    if nodes < 1 or not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise ConfigError(
            f"trainer.num_nodes is {nodes}, but this is 1 process without a launcher. Use torchrun or srun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
        )
    env = os.environ
    address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    return Layout(devices, per_node, nodes, int(env["NODE_RANK"]), address=address, port=port, accelerator=kind)


def _too_few_gpus(launched: Layout, visible: int) -> str:
    advice = "Start one rank for each GPU."
    if launched.launcher == "srun":
        advice = "Each task must see all of its node's GPUs: use --gpus-per-node, not --gpus-per-task or --gpu-bind."
    return f"{launched.launcher} started {launched.per_node} ranks a node, but this one sees {visible} GPU. {advice}"


def _accelerator(choice: Any) -> Any:
    if isinstance(choice, dict):
        return instantiate_class((), choice)
    if not isinstance(name := choice, str):
        return choice
    if choice in ("auto", "gpu"):
        fallback = "cpu" if choice == "auto" else "cuda"
        name = "cuda" if CUDAAccelerator.is_available() else "mps" if MPSAccelerator.is_available() else fallback
    if name not in AcceleratorRegistry:
        hint = suggest(name, [*AcceleratorRegistry, "gpu", "auto"])
        raise ConfigError(f"trainer.accelerator: unknown '{name}'.{hint}")
    if not AcceleratorRegistry[name]["accelerator"].is_available():
        raise ConfigError(f"trainer.accelerator is {choice}, but this machine has no such device that torch can use.")
    return AcceleratorRegistry.get(name)


def _launched() -> Layout | None:
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        torchrun = TorchElasticEnvironment()
        launcher, size, rank, local = "torchrun", torchrun.world_size(), torchrun.global_rank(), torchrun.local_rank()
        per_node = int(env.get("LOCAL_WORLD_SIZE", size))
        address, port = env.get("MASTER_ADDR", "127.0.0.1"), int(env.get("MASTER_PORT", 29500))
    elif _is_under_srun():
        # Lightning's SLURMEnvironment refuses `srun -n`, and describes the job, not a step on some of its nodes.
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
    is_shell = SLURMEnvironment.job_name() in ("bash", "interactive") and "SLURM_STEP_NUM_TASKS" not in env
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    return tasks > 1 and {"SLURM_PROCID", "SLURM_NTASKS"} <= env.keys() and not (is_script or is_shell or _is_typed())


def _is_typed() -> bool:
    """Whether this is a job of a shell that `srun --pty` has started. That shell runs each in a process group."""
    try:
        return "SLURM_PTY_PORT" in os.environ and os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ProcessLookupError):  # the task is outside this container
        return False


def shards_model(trainer: Trainer) -> bool:
    """Whether the user's strategy splits the model across ranks, as FSDP does."""
    return not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)


def threads_per_rank(layout: Layout) -> int:
    """The number of CPU threads, as Lightning's own launcher sets it."""
    if layout.per_node == 1 or "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if layout.launcher == "srun" and "SLURM_CPUS_PER_TASK" in os.environ:  # the cores may be this task's alone
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, cores // layout.per_node)
