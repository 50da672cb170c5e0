"""Any number or path, in any key, gives a run or a short refusal."""

import random
import typing

import pytest
from helpers import slow, write_config

from pl_train.config import keys, schema

NUMBERS = ["0", "-1", "-2", "0.5", "1.5", ".nan", ".inf", "-.inf", "1e-300", "1e300", str(10**30)]
PATHS = ["x" * 300, "a/" * 3000, "toy.py", "toy.py/a", "/proc/absent/a", "~absent/a", ".", "absent://a/b", "", "a\nb"]
PATH_KEYS = ["ckpt_path", "cli", "run.name", "trainer.default_root_dir", "zero.config", *schema.section_keys("paths")]
# What else it takes for a key to be used.
CONTEXT = {"params.layer_decay.rate": ["--params.layer_decay.layers", "[blocks]"]}


def is_numeric(key):
    kinds = [typing.get_origin(each) or each for each in keys.alternatives(key.hint)]
    return int in kinds or float in kinds


def cases():
    numeric = [leaf.name for top in keys.all_keys() for leaf in top.leaves() if is_numeric(leaf)]
    numeric += ["seed_everything", "optimizer.lr", "lr_scheduler.warmup_steps", "lr_scheduler.total_steps"]
    found = [(key, value) for key in numeric for value in NUMBERS] + [
        (key, each) for key in PATH_KEYS for each in PATHS
    ]
    random.Random(0).shuffle(found)
    return found


@pytest.mark.parametrize("part", [slice(12), *(slow(slice(12 + n, None, 4)) for n in range(4))], ids=str)
def test_an_edge_value_gives_a_run_or_exit_status_2(cli, part):
    short = {"max_epochs": 1, "max_steps": 2, "limit_train_batches": 2, "num_sanity_val_steps": 0}
    write_config(cli.cwd, trainer=short, optimizer="SGD", lr_scheduler="pl_train.WarmupCosine", data={"val_size": 2})
    wrong = []
    for key, value in cases()[part]:
        command = "predict" if key.startswith("prediction") or "predict" in key else "test" if "test" in key else "fit"
        result = cli(command, "--config", "config.yaml", *CONTEXT.get(key, ()), f"--{key}={value}")
        has_diverged = result.status == 1 and "no longer finite" in result.out
        if "Traceback" in result.out or not (result.status in (0, 2) or has_diverged):
            wrong.append(f"--{key}={value:.20}: {result.out.splitlines()[-1]:.150}")
    assert not wrong, "\n".join(wrong)
