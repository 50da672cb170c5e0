"""The cost of a training step in pl-train, stock Lightning, Hugging Face's Trainer and hand-written loops.

python benchmarks/speed.py                       # a tiny MLP on the CPU; with a GPU, three larger models too
python benchmarks/speed.py --models gpt_1m --switches      # each of pl-train's switches, with its memory

Every run is a process of its own, and the contenders take turns. On a CPU the clock is the process's CPU time, which
other programs disturb less than the wall clock.
"""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU starts CUDA, which a fork cannot inherit

import argparse
import contextlib
import multiprocessing.connection
import operator
import pty
import re
import statistics
import sys
import tempfile
import termios
import time
import traceback
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from pl_train.run import Run
from pl_train.runtime.devices import peak_memory
from pl_train.tasks.gpt import Block

WARM_UP = 5  # steps that are not timed; compiling falls in them


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(*convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs))
        self.skip = nn.Sequential(*(convolution(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return functional.relu(self.path(x) + self.skip(x))


def convolution(inputs, outputs, size=3, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    blocks = map(Residual, widths, widths[1:])
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


class Gpt(nn.Module):
    def __init__(self, layers, width, context, words):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(words, width), nn.Parameter(torch.zeros(context, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        blocks = [Block(width, width // 64, 0.0, layers) for _ in range(layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids):
        return functional.linear(self.blocks(self.tokens(ids) + self.positions), self.tokens.weight)


@dataclass
class Case:
    network: object
    batch: tuple[int, ...]
    classes: int
    steps: int
    is_text: bool = False
    clip: float | None = 1.0


CASES = {
    "mlp": Case(mlp, (32, 32), 10, 700, clip=None),
    "gpt_1m": Case(partial(Gpt, 5, 128, 128, 65), (16, 128), 65, 6, is_text=True),
    "gpt_8k_words": Case(partial(Gpt, 1, 64, 64, 8192), (16, 64), 8192, 15, is_text=True),
    "resnet18": Case(resnet18, (128, 3, 32, 32), 10, 300),
    "gpt_10m": Case(partial(Gpt, 6, 384, 256, 65), (64, 256), 65, 200, is_text=True),
    "gpt_124m": Case(partial(Gpt, 12, 768, 1024, 50304), (16, 1024), 50304, 50, is_text=True),
}


class Samples(Dataset):
    """Reads the clock as batches are asked for, so that every contender is timed in the same way."""

    def __init__(self, case, device):
        self.case, self.device, self.served, self.times = case, device, 0, []
        self.total = WARM_UP + case.steps + 2
        self.x = torch.randint(case.classes, case.batch) if case.is_text else torch.randn(case.batch)
        self.y = torch.randint(case.classes, case.batch if case.is_text else case.batch[:1])

    def __len__(self):
        return self.total * len(self.x)

    def __getitems__(self, indices):
        if self.served in (WARM_UP * len(self.x), (WARM_UP + self.case.steps) * len(self.x)):
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter() if self.device == "cuda" else time.process_time())
        self.served += len(indices)
        return {"x": self.x[: len(indices)], "labels": self.y[: len(indices)]}


class Data(pl.LightningDataModule):
    def __init__(self, samples, parts=1):
        super().__init__()
        self.samples, self.size = samples, len(samples.x) // parts

    def train_dataloader(self):
        pins = self.samples.device == "cuda"
        return DataLoader(self.samples, self.size, shuffle=True, collate_fn=dict, pin_memory=pins)


class Plain(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, labels):
        return {"loss": functional.cross_entropy(self.network(x).flatten(0, -2), labels.flatten())}


class Module(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch):
        loss = functional.cross_entropy(self.network(batch["x"]).flatten(0, -2), batch["labels"].flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def by_hand(network, samples, compiled=False, graphed=False):
    device, clip = samples.device, samples.case.clip
    model = Plain(network).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), 1e-3, fused=compiled or None, capturable=graphed and device == "cuda"
    )
    forward = torch.compile(model) if compiled else model

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            loss = forward(**batch)["loss"]
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()

    if not graphed:
        for batch in Data(samples).train_dataloader():
            step({name: each.to(device, non_blocking=True) for name, each in batch.items()})
        return
    fixed = {"x": samples.x.to(device), "labels": samples.y.to(device)}
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step(fixed)
    with torch.cuda.graph(graph, stream=side):
        step(fixed)
    for batch in Data(samples).train_dataloader():
        for name, each in batch.items():
            fixed[name].copy_(each, non_blocking=True)
        graph.replay()


def trainer_arguments(samples):
    precision = "bf16-mixed" if samples.device == "cuda" else "32-true"
    limits = {"max_epochs": 1, "gradient_clip_val": samples.case.clip}
    return {"accelerator": samples.device, "devices": 1, "precision": precision, **limits}


def stock(network, samples):
    pl.Trainer(**trainer_arguments(samples)).fit(Module(network), Data(samples))


def ours(network, samples, parts=1, **keys):
    trainer = trainer_arguments(samples) | {"accumulate_grad_batches": parts}
    config = {"seed_everything": False, "trainer": trainer, **keys}
    Run(config, model=Module(network), data=Data(samples, parts)).fit()


def hugging_face(network, samples):
    from transformers import Trainer, TrainingArguments

    on_gpu = samples.device == "cuda"
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=len(samples.x),
        num_train_epochs=1,
        learning_rate=1e-3,
        max_grad_norm=samples.case.clip or 0,
        logging_steps=50,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        dataloader_pin_memory=on_gpu,
    )
    Trainer(Plain(network), arguments, data_collator=dict, train_dataset=samples).train()


def rehearse():
    """Run the code for a GPU on the CPU, at toy size. The graphed loop's calls of CUDA are checked, and do nothing."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import graph_tape

    graph_tape.install()
    for name in ("CUDAGraph", "Stream", "stream", "graph", "synchronize"):
        setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = contextlib.nullcontext()
    for name, case in CASES.items():
        network = partial(Gpt, 1, 64, 8, 65) if case.is_text else case.network
        batch, classes = ((2, 8), 65) if case.is_text else ((2, *case.batch[1:]), case.classes)
        CASES[name] = replace(case, network=network, batch=batch, classes=classes, steps=2)


def contenders(has_graphs):
    found = {"stock Lightning": stock, "pl-train": ours, "bare loop": by_hand}
    if find_spec("transformers") and find_spec("accelerate"):
        found["Hugging Face Trainer"] = hugging_face
    found |= {"pl-train, speed": partial(ours, speed=True), "compiled loop": partial(by_hand, compiled=True)}
    if has_graphs:
        found["pl-train, speed, 8-bit"] = partial(ours, speed=True, bitsandbytes=True)
        found["pl-train, cuda_graph"] = partial(ours, speed={"cuda_graph": True})
        found["compiled and graphed loop"] = partial(by_hand, compiled=True, graphed=True)
    return found


SWITCHES = {
    "pl-train": ours,
    "speed": partial(ours, speed=True),
    "speed, fused alone": partial(ours, speed={"compile": False}),
    "activation_checkpointing": partial(ours, activation_checkpointing=["Block"]),
    "4 micro-batches": partial(ours, parts=4),
    "bitsandbytes": partial(ours, bitsandbytes=True),
}
GPU_SWITCHES = {
    "speed, cuda_graph": partial(ours, speed={"cuda_graph": True}),
    "bitsandbytes, speed": partial(ours, bitsandbytes=True, speed=True),
}


def child(train, case, device, screen, results):
    os.dup2(screen, 1)
    os.dup2(screen, 2)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    os.environ.update(TERM="xterm", HF_HUB_OFFLINE="1")
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            torch.manual_seed(0)
            network, samples = case.network(), Samples(case, device)
            train(network, samples)
        fingerprint = sum(each.double().sum().item() for each in network.parameters())
        milliseconds = (samples.times[1] - samples.times[0]) / case.steps * 1e3
        results.send((milliseconds, peak_memory(torch.device(device)) / 1e6, fingerprint))
    except Exception:
        results.send(traceback.format_exc())


def measure(train, case, device, output):
    """Milliseconds a step, peak megabytes, the sum of the final weights, and what pl-train said of its speed."""
    context = multiprocessing.get_context("fork")
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    if output == "terminal":
        termios.tcsetwinsize(theirs, (40, 120))
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(train, case, device, theirs, sender))
    process.start()
    os.close(theirs)
    sender.close()
    printed = b""
    while results not in multiprocessing.connection.wait([ours, results]):
        with contextlib.suppress(OSError):  # a terminal's way to say that it is closed
            printed += os.read(ours, 1 << 16)
    result = results.recv()
    process.join()
    os.close(ours)
    if isinstance(result, str):
        sys.exit(result)
    return *result, re.findall(r"(?:From step|By step|CUDA graphs replayed) [^\r\n]*", printed.decode(errors="replace"))


def compare(entries, name, device, output, repeats):
    runs = {label: [] for label in entries}
    for _ in range(repeats):
        for label, train in entries.items():
            runs[label].append(measure(train, CASES[name], device, output))
            if repeats == 1:  # a time limit may cut the table off
                print(f"{label}: {runs[label][0][0]:.3f} ms a step", flush=True)
    first = next(iter(runs))
    loops = [[each[0] for each in results] for label, results in runs.items() if label.endswith(" loop")]
    best_loop = min(loops, key=statistics.median, default=None)
    print(f"\n{name} on {device}, output to a {output}, medians of {repeats}; ratios are to {first} in the same round")
    print(f"{'':28}{'ms a step':>10}{'ratio':>7}{'(range)':>14}{'to best loop':>14}{'peak MB':>9}  weights")
    for label, results in runs.items():
        times, peaks, sums, news = zip(*results, strict=True)
        ratios = [each / base[0] for each, base in zip(times, runs[first], strict=True)]
        spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
        to_loop = f"{statistics.median(map(operator.truediv, times, best_loop)):.2f}" if best_loop else ""
        figures = f"{statistics.median(times):10.3f}{statistics.median(ratios):7.2f}{spread:>14}{to_loop:>14}"
        weights = "same" if sums[0] == runs[first][0][2] else "differ"
        print(f"{label:28}{figures}{statistics.median(peaks):9.0f}  {weights}", *news[0], sep="\n    ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CASES)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="contenders, by the names that are printed")
    parser.add_argument("--switches", action="store_true", help="compare pl-train's switches instead")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rehearse", action="store_true", help="run the code for a GPU on the CPU, at toy size")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available() and not options.rehearse
    if options.rehearse:
        rehearse()
    default = ["gpt_10m" if has_gpu else "gpt_1m"] if options.switches else ["mlp"]
    default += ["resnet18", "gpt_10m", "gpt_124m"] if has_gpu and not options.switches else []
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, Lightning {pl.__version__}")
    for name in options.models or default:
        device = "cuda" if has_gpu and name != "mlp" else "cpu"
        switches = SWITCHES | (GPU_SWITCHES if device == "cuda" else {})
        entries = switches if options.switches else contenders(device == "cuda" or options.rehearse)
        entries = {label: entries[label] for label in options.only or entries}
        for output in ["terminal", "pipe"] if name == "mlp" else ["pipe"]:
            compare(entries, name, device, output, options.repeats)


if __name__ == "__main__":
    main()
