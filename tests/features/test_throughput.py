"""The figures under time/, read from a clock that the model and its data advance themselves."""

import json
import sys

import pytest
from helpers import assert_same_run, slow, write_config

from pl_train.cli import main
from pl_train.features.logging import throughput
from pl_train.features.speed import mfu

KEYS = {"model": {"class_path": "speedy.Language"}, "data": {"class_path": "speedy.Text"}}


def fit(cli, name, *flags, gpu=""):
    cli.add("speedy")

    def command():
        sys.path.insert(0, ".")
        import speedy

        throughput.time, mfu.device_name = speedy.Clock, lambda device: gpu
        return main(["fit", "--config", "config.yaml", "--run.dir", name, *flags])

    out = cli.fork(command).wait().ok().out
    rows = map(json.loads, (cli.cwd / name / "metrics.jsonl").read_text().splitlines())
    return out, [row for row in rows if "time/steps_per_second" in row]


def test_rates_leave_out_validation_and_count_a_short_batch_as_short(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1, "val_check_interval": 1}, **KEYS)
    out, rows = fit(cli, "run")
    assert [row["time/samples_per_second"] for row in rows][1:] == [1, 0.75]
    assert [row["time/tokens_per_second"] for row in rows][1:] == [7, 5.25]
    assert rows[1]["time/data_wait_share"] == 0.75 and rows[1]["time/steps_per_second"] == 0.25
    assert 50 < rows[1]["time/peak_memory_mb"] < 20_000 and "time/mfu" not in rows[1]
    assert "75% of the time went to waiting for data" in out


def test_mfu_counts_the_models_flops_once_and_disturbs_nothing(cli):
    trainer = {"max_epochs": 1, "precision": "bf16-mixed"}
    write_config(cli.cwd, trainer=trainer, speed={"compile": False}, activation_checkpointing=["Sequential"], **KEYS)
    out, rows = fit(cli, "counted", gpu="NVIDIA A100-SXM4-80GB")
    assert "of 312 TFLOP/s" in out
    mfu = 7 * 3 * 2 * 16 * 10 / 312e12  # tokens a second, three matmuls, a multiplication and an addition
    assert rows[1]["time/mfu"] == pytest.approx(mfu, rel=1e-4, abs=0)

    out, rows = fit(cli, "unknown", gpu="Some Other GPU")
    assert "MFU         not logged" in out and "time/mfu" not in rows[1]
    assert_same_run(cli.cwd / "counted", cli.cwd / "unknown")

    _, rows = fit(cli, "counted", "--trainer.max_epochs=2", gpu="NVIDIA A100-SXM4-80GB")
    assert rows[-2]["time/mfu"] == pytest.approx(mfu, rel=1e-4, abs=0)


@pytest.mark.parametrize("uses", ["compile", slow("cond"), slow("flex_attention")])
def test_counting_flops_leaves_the_users_compiled_code_alone(cli, uses):
    model = {"class_path": "speedy.Compiling", "init_args": {"uses": uses}}
    write_config(
        cli.cwd,
        model=model,
        data=KEYS["data"],
        trainer={"max_steps": 4, "precision": "bf16-mixed"},
        speed={"compile": False},
    )
    out, rows = fit(cli, "run", gpu="NVIDIA A100-SXM4-80GB")
    assert "MFU is not logged" in out and "time/mfu" not in rows[-1]


def test_gpus_with_like_names_are_told_apart():
    peaks = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "H200 NVL": 835e12, "L40S": 362e12, "L4": 121e12}
    peaks |= {"A10G": None, "RTX A1000": None, "A100-SXM4-40GB MIG 1g.5gb": None}
    assert {name: mfu.peak_of(f"NVIDIA {name}") for name in peaks} == peaks
