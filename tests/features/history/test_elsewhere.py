"""Replays under a launcher, on a device, with a project's CLI, and of a run of an earlier release."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import ON_FAKE_DEVICE, assert_same_weights, free_port, rows, slow, summary, weights, write_config
from safetensors.torch import load_file

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
FORMAT_1 = Path(__file__).parents[2] / "formats" / "1"


def torchrun(cli, *arguments):
    options = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]

    def main():
        from torch.distributed import run

        sys.argv[:] = ["torchrun", *options, "-m", "pl_train", *arguments]
        run.main()

    return cli.fork(main, env={"GLOO_SOCKET_IFNAME": "lo"}).wait()


@pytest.mark.slow
def test_a_launchers_ranks_replay_together(cli):
    write_config(cli.cwd, trainer={"devices": 2})
    cli(*FIT, "run").ok()
    out = torchrun(cli, "fit", "--config", "run", "--ckpt_path", "step:3", "--run.dir", "branch").ok().out
    assert out.count("replayed    exactly") == 1
    assert_same_weights(weights(cli.cwd / "branch"), weights(cli.cwd / "run"))
    assert torchrun(cli, "explain", "--config", "run", "--step", "3").ok().out.count("rank 1: batch 3") == 1


def test_a_run_of_several_nodes_is_replayed_on_one(cli):
    write_config(cli.cwd, trainer={"devices": 2})
    cli(*FIT, "run").ok()
    for path in (cli.cwd / "run/config.yaml", cli.cwd / "run/attempts/1.yaml"):
        path.write_text(path.read_text().replace("devices: 2", "devices: 1").replace("num_nodes: 1", "num_nodes: 2"))
    assert "rank 1: batch 3" in cli("explain", "--config", "run", "--step", 3).ok().out


@pytest.mark.parametrize("deterministic", [slow(True), None])
def test_where_kernels_are_not_deterministic_a_difference_is_measured(cli, deterministic):
    cli.add("fake_device")
    write_config(cli.cwd, trainer=ON_FAKE_DEVICE | {"deterministic": deterministic, "max_epochs": 1})
    cli(*FIT, "run").ok()
    assert "replayed    exactly" in cli("explain", "--config", "run", "--step", 5).ok().out
    metrics, loss = cli.cwd / "run/metrics.jsonl", rows(cli.cwd / "run")[1]["train_loss_step"]
    metrics.write_text(metrics.read_text().replace(repr(loss), repr(loss * 0.98)))
    result = cli("validate", "--config", "run", "--ckpt_path", "step:5")
    assert result.status == int(bool(deterministic)) and "at step 3 train_loss_step is" in result.out
    assert deterministic or "differ by up to 2%, as GPU kernels are not deterministic" in result.out


def test_a_projects_cli_is_replayed_and_branched(cli):
    cli.add("project")
    (cli.cwd / "config.yaml").write_text("trainer: {max_epochs: 2, log_every_n_steps: 2, accelerator: cpu}")
    cli("fit", "--cli", "project:Hooks", "--config", "config.yaml", "--run.dir", "run").ok()
    branch = ["fit", "--config", "run", "--ckpt_path", "step:3", "--run.dir", "branch"]
    assert "replayed    exactly" in cli(*branch, env={"KILL": "step:12"}).killed().out
    cli(*branch).ok()
    assert_same_weights(weights(cli.cwd / "branch"), weights(cli.cwd / "run"))


def test_a_run_of_the_first_format_keeps_its_config_when_it_is_extended(cli):
    shutil.copy(FORMAT_1 / "models.py", cli.cwd)
    run = shutil.copytree(FORMAT_1 / "plain", cli.cwd / "old", ignore=shutil.ignore_patterns("expected"))
    stored, trained = (run / "config.yaml").read_text(), weights(run)
    cli("export", "--config", "old", "--ckpt_path", "step:14", "--out", "out.safetensors").ok()
    assert_same_weights(load_file(cli.cwd / "out.safetensors"), trained)
    cli("fit", "--config", "old", "--trainer.max_epochs", 5).ok()
    first, second = summary(run)["attempts"]
    assert (run / first["config"]).read_text() == stored and second["from_step"] == 14
    assert "replayed    exactly" in cli("explain", "--config", "old", "--step", 45).ok().out
