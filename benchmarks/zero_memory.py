"""Memory per rank under DDP and each ZeRO stage, with AdamW and with 8-bit AdamW. Linux only; runs on CPU ranks.

python benchmarks/zero_memory.py [--ranks 4] [--layers 48] [--precision 32-true]
"""

import argparse
import ctypes
import logging
import multiprocessing
import os
import re
import socket
import tempfile
import warnings
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pl_train.features.bitsandbytes import swaps
from pl_train.features.zero import Settings as ZeroSettings
from pl_train.features.zero.config import derive_config
from pl_train.features.zero.strategy import ZeroStrategy
from pl_train.runtime.layout import find_layout
from pl_train.runtime.rank_group import RankGroup

WIDTH, STEPS = 1024, 3
SETUPS = {"DDP": None} | {f"stage {stage}": ZeroSettings(stage) for stage in (1, 2, 3)}
LIBC = ctypes.CDLL("libc.so.6")


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{index}", ctypes.c_size_t) for index in range(10)]


def allocated() -> int:
    """Bytes in use according to malloc. Unlike a walk over tensors, this sees DDP's buckets too."""
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.field_4 + info.field_7  # hblkhd and uordblks


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def storages(tensors: Iterable[Any]) -> dict[int, int]:
    found = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)]
    return {storage.data_ptr(): storage.nbytes() for storage in found}


class Stack(LightningModule):
    def __init__(self, layers: int, eight_bit: bool) -> None:
        super().__init__()
        self.eight_bit = eight_bit
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def training_step(self, batch: Tensor) -> Tensor:
        for layer in self.layers:
            batch = batch + layer(batch).tanh()
        return batch.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (swaps().bnb.optim.AdamW8bit if self.eight_bit else torch.optim.AdamW)(self.parameters(), lr=1e-4)


class Meter(Callback):
    """Measures the last step, against what the process held before the model was built."""

    def __init__(self) -> None:
        self.allocated, self.resident = allocated(), resident("VmRSS")
        self.figures: list[int] = []

    def on_train_batch_start(self, *_: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # start the peak afresh

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        held = allocated() - self.allocated
        weights = storages(t for param in module.parameters() for t in (param, getattr(param, "ds_tensor", None)))
        updated = [param for group in optimizer.param_groups for param in group["params"]]
        state = storages([*updated, *(value for entry in optimizer.state.values() for value in entry.values())])
        parameters, state_only = sum(weights.values()), sum(size for at, size in state.items() if at not in weights)
        self.figures = [parameters, held - parameters - state_only, state_only, held]

    def on_train_batch_end(self, *_: Any) -> None:
        self.figures.append(resident("VmHWM") - self.resident)


def train(rank: int, port: int, args: argparse.Namespace, zero: ZeroSettings | None, eight_bit: bool, out: Any) -> None:
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in launch.items()}, MASTER_ADDR="127.0.0.1")
    meter, ranks = Meter(), RankGroup(find_layout({"accelerator": "cpu", "devices": args.ranks, "num_nodes": 1}))
    with ranks.process_group("gloo", torch.device("cpu"), None), tempfile.TemporaryDirectory() as folder:
        config = zero and derive_config(zero, {"precision": args.precision})
        trainer = Trainer(
            strategy=ZeroStrategy(config, Path(folder, "deepspeed.json"), ranks) if config else "ddp",
            accelerator="cpu",
            devices=args.ranks,
            precision=args.precision,
            max_steps=STEPS,
            callbacks=[meter],
            barebones=True,
        )
        trainer.fit(Stack(args.layers, eight_bit), DataLoader(torch.randn(STEPS * args.ranks, WIDTH)))  # type: ignore[arg-type]
    out.put(meter.figures)


def measure(args: argparse.Namespace, zero: ZeroSettings | None, eight_bit: bool) -> list[int]:
    """Each figure's largest value over the ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    out = fork.SimpleQueue()
    ranks = [fork.Process(target=train, args=(rank, port, args, zero, eight_bit, out)) for rank in range(args.ranks)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("A rank failed.")
    return [max(column) for column in zip(*(out.get() for _ in ranks), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--precision", default="32-true")
    args = parser.parse_args()

    LIBC.mallopt(-3, 65536)  # M_MMAP_THRESHOLD: freed tensors go back to the system, so the peak counts live ones
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed")  # these two now, so that they are not counted
    swaps()

    print(
        f"{args.layers * WIDTH * (WIDTH + 1) / 1e6:.1f}M parameters, {args.ranks} ranks, {args.precision}; MB a rank\n"
    )
    print("| | Optimizer | Parameters | Gradients and buffers | Optimizer state | Sum | Peak in a step |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for eight_bit in (False, True):
        for name, zero in SETUPS.items():
            figures = " | ".join(f"{size / 1e6:.0f}" for size in measure(args, zero, eight_bit))
            print(f"| {name} | {'8-bit' if eight_bit else 'AdamW'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
