"""Writes the stored runs and surface.json of one format: `python tests/formats/write.py 1`.

Run it once, at the release that introduces the format, after copying the previous format's models.py into the new
folder. It never replaces what exists. Format 1 is from commit 0c220f6; its `plain` run, of tests/toy.py, is older.

Each case is trained twice. The run that SIGTERM stops in the middle of its second epoch becomes the case's folder. Of
the uninterrupted run, the final weights and the metrics go in that folder's `expected`.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from conftest import Cli  # first, as it sets the number of threads before torch is imported

# isort: split
import yaml
from formats.surface import read_surface
from helpers import assert_same_run, rows, weights
from safetensors.torch import save_file

STOP_AT = 14  # of 30 steps, 10 in each epoch
KEPT = ("config.yaml", "summary.json", "metrics.jsonl", "checkpoints/last.ckpt")


def spec(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def case(model="Net", data="map", devices=1, width=None, **more):
    return {
        "seed_everything": 7,
        "model": spec(f"models.{model}", **({"width": width} if width else {})),
        "data": spec("models.Data", kind=data),
        "trainer": {"accelerator": "cpu", "devices": devices, "max_epochs": 3, "log_every_n_steps": 2},
        # With the default eps, Adam turns the rounding error of a tiny gradient into a full-size update.
        "optimizer": spec("torch.optim.AdamW", lr=0.02, eps=0.01),
        **more,
    }


# Rounding can move an 8-bit moment to the next code, a jump of a few percent. A larger eps keeps the effect small.
EIGHT_BIT = {"lr": 0.02, "eps": 0.1}
CASES = {
    "ema_workers": case(
        data="workers", ema={"decay": 0.9}, lr_scheduler=spec("pl_train.WarmupLinear", warmup_steps=18)
    ),
    "eight_bit_trainable_only": case(
        data="mixed",
        width=64,
        optimizer=spec("torch.optim.Adam", **EIGHT_BIT),
        lr_scheduler=spec("pl_train.WarmupStep", warmup_steps=3, gamma=0.5),
        bitsandbytes=True,
        params={"freeze": ["encoder"]},
        checkpoint={"trainable_only": True},
    ),
    "iterable_metrics": case("EpochMetrics", "iterable", lr_scheduler=spec("pl_train.WarmupCosine", total_steps=30)),
    "generators": case("Generators", "generators"),
    "speed": case("Scaled", "budget", speed={"compile": True, "fused": True}),
    "two_ranks": case("EpochMetrics", devices=2, distributed={"seed_per_rank": True}),
    "zero2_eight_bit": case(
        devices=2, width=64, optimizer=spec("torch.optim.AdamW", **EIGHT_BIT), bitsandbytes=True, zero={"stage": 2}
    ),
    "zero3": case(
        data="interleaved",
        devices=2,
        zero={"stage": 3, "config": {"zero_optimization": {"stage3_param_persistence_threshold": 10}}},
    ),
}


@contextlib.contextmanager
def scratch_cli():
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Cli(Path(name), Path(name))) as cli:
        yield cli


def write_run(cli, config, target):
    shutil.copy(target.with_name("models.py"), cli.cwd)
    (cli.cwd / "config.yaml").write_text(yaml.safe_dump(config))
    fit = ("fit", "--config", "config.yaml", "--run.dir")
    cli(*fit, "whole").ok()
    stopped = cli(*fit, "run", env={"STOP_AT": STOP_AT})
    assert stopped.status == 143, stopped.out

    stored, whole = cli.cwd / "stored", cli.cwd / "whole"
    for name in KEPT:
        (stored / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cli.cwd / "run" / name, stored / name)
    # On the machine that wrote it, the resume must be exact.
    cli(*fit, "run").ok()
    assert_same_run(cli.cwd / "run", whole)

    evaluated = shutil.copytree(stored, cli.cwd / "evaluated")
    cli("validate", "--config", "evaluated").ok()
    (expected := stored / "expected").mkdir()
    shutil.copy(evaluated / "eval/validate.json", expected)
    save_file({name: tensor.clone() for name, tensor in weights(whole).items()}, expected / "weights.safetensors")
    (expected / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows(whole)))
    shutil.copytree(stored, target)


def main(version):
    folder = Path(__file__).parent / version
    for name, config in CASES.items():
        if not (folder / name).exists():
            with scratch_cli() as cli:
                write_run(cli, config, folder / name)
            print(f"Wrote {name}")
    if not (path := folder / "surface.json").exists():
        with scratch_cli() as cli:
            path.write_text(json.dumps(read_surface(cli), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
