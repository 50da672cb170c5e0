"""Each launcher, with real processes that meet on 127.0.0.1."""

import os
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    column,
    free_port,
    remarks,
    slow,
    summary,
    weights,
    write_config,
)

import pl_train
from pl_train.cli import main
from pl_train.runtime import layout, rank_group

FIT = ["fit", "--config", "config.yaml"]
DATA = {"size": 80}


@pytest.fixture(scope="module")
def self_launched(shared_cli):
    write_config(shared_cli.cwd, data=DATA)
    out = shared_cli(*FIT, "--trainer.devices", 2, "--run.dir", "run").ok().out
    assert out.count("finished") == 1 and "2 x cpu, DDP" in out
    return shared_cli.cwd / "run"


def the_only_run(cli):
    (run,) = cli.cwd.glob("runs/*/*")
    return run


def launcher(cli, module, *options):
    """torch's launcher in a fork, so that only its ranks pay for imports."""

    def main():
        sys.argv[:] = [module, *map(str, options), "-m", "pl_train", *FIT]
        __import__(module, fromlist=["main"]).main()

    return cli.fork(main, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_two_torchrun_agents_as_two_nodes(cli, self_launched):
    write_config(cli.cwd, data=DATA)
    options = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    apart = ["--redirects", 3, "--log-dir", "logs"]  # from what torch's agent may say as it leaves
    agents = [launcher(cli, "torch.distributed.run", *options, "--node-rank", n, *apart * n) for n in (0, 1)]
    first, _ = (agent.wait().ok().out for agent in agents)
    assert "2 x cpu on 2 nodes" in first
    assert [each.read_text() for each in (cli.cwd / "logs").rglob("std*.log")] == ["", ""]
    assert_same_run(the_only_run(cli), self_launched)


@pytest.mark.slow
def test_the_older_launcher_on_one_node(cli, self_launched):
    write_config(cli.cwd, data=DATA, evaluation={"test_after_fit": True})
    launcher(cli, "torch.distributed.launch", "--nproc-per-node", 2, "--master-port", free_port()).wait().ok()
    assert_same_run(the_only_run(cli), self_launched)
    assert (the_only_run(cli) / "eval/test.json").exists()


def srun(cli, *flags, nodes=1, tasks=2, **more):
    """Starts the tasks with the variables that srun(1) lists under OUTPUT ENVIRONMENT VARIABLES."""
    job = {"SLURM_JOB_ID": 4242, "SLURM_JOB_NAME": "train", "SLURM_STEP_ID": 0, "MASTER_PORT": free_port()}
    job |= {
        "SLURM_NTASKS": tasks,
        "SLURM_STEP_NUM_TASKS": tasks,
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NODELIST": "127.0.0.[1-2]",
    }
    each = tasks // nodes
    started = [
        cli.start(
            *FIT, *flags, env=job | more | {"SLURM_PROCID": n, "SLURM_LOCALID": n % each, "SLURM_NODEID": n // each}
        )
        for n in range(tasks)
    ]
    return [task.wait() for task in started]


@pytest.mark.parametrize("nodes", [slow(1), 2])
def test_a_slurm_job_is_warned_requeued_and_finds_its_own_run(cli, self_launched, nodes):
    write_config(cli.cwd, data=DATA)
    scontrol = cli.cwd / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued')
    scontrol.chmod(0o755)
    common = {"nodes": nodes, "PATH": f"{cli.cwd}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    assert [task.status for task in srun(cli, KILL="step:14", SIGNAL="SIGUSR1", **common)] == [143, 143]
    assert (cli.cwd / "requeued").read_text() == "requeue 4242\n"
    first, second = srun(cli, SLURM_RESTART_COUNT=1, **common)
    assert "from step 14" in first.ok().out and second.ok().out == ""
    assert_same_run(the_only_run(cli), self_launched)

    srun(cli, "--trainer.max_steps", 1, SLURM_JOB_ID=4243, **common)[0].ok()
    assert len(list(cli.cwd.glob("runs/*/*"))) == 2


def test_a_task_keeps_its_own_cores(cli):
    def command():
        del os.environ["OMP_NUM_THREADS"]
        os.sched_getaffinity = lambda _: set(range(8))
        assert layout.threads_per_rank(layout.Layout(None, per_node=4, launcher="srun")) == 8

    cli.fork(command, env={"SLURM_CPUS_PER_TASK": 8}).wait().ok()


@pytest.mark.parametrize("devices", ["auto", "1"])
def test_tasks_that_see_one_gpu_each_are_told_what_to_ask_slurm_for(cli, devices):
    def command():
        torch.cuda.device_count, torch.cuda.is_available = lambda: 1, lambda: True
        return main([*FIT, "--trainer.accelerator=cuda", f"--trainer.devices={devices}"])

    write_config(cli.cwd)
    task = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_STEP_ID": 0}
    cli.fork(command, env=task).wait().refused("started 4 ranks a node, but this one sees 1 GPU", "--gpus-per-node")


@pytest.mark.forked_ranks
def test_forked_ranks_give_the_same(cli, self_launched):
    write_config(cli.cwd, data=DATA, trainer={"devices": 2})
    cli(*FIT).ok()
    assert_same_run(the_only_run(cli), self_launched)


def test_a_rank_that_waits_on_its_gpu_is_released_and_raises_the_others_error(cli):
    def notebook():
        sys.path.insert(0, ".")
        import machines

        rank_group.abort_process_groups, torch.distributed.get_backend = machines.RELEASED.set, lambda *_: "nccl"
        with pytest.raises(pl_train.TrainingError, match="the user's own bug"):
            pl_train.Run("config.yaml", {"run.dir": "run"}).fit()

    cli.add("machines")
    write_config(cli.cwd, model={"class_path": "machines.WaitsOnDevice"}, trainer={"devices": 2})
    cli.fork(notebook).wait().ok()
    assert summary(cli.cwd / "run")["status"] == "failed"
    assert "ZeroDivisionError: the user's own bug" in (cli.cwd / "run/train.log").read_text()


def test_a_config_that_contradicts_the_launcher_is_refused_with_both_numbers(cli):
    write_config(cli.cwd)
    for task in srun(cli, "--trainer.devices", 3):
        task.refused("asks for 3", "srun started 2")
    torchrun = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    cli(*FIT, "--trainer.num_nodes", 3, env=torchrun).refused("num_nodes is 3", "torchrun runs on 2")
    for task in srun(cli, "--run.dir", "."):
        task.refused("holds other files")


@pytest.mark.parametrize("strategy", ["ddp_spawn", slow("ddp_notebook")])
def test_lightnings_other_ways_to_start_ranks(cli, self_launched, strategy):
    write_config(cli.cwd, data=DATA, trainer={"devices": 2, "strategy": strategy})
    cli(*FIT).ok()
    assert_same_run(the_only_run(cli), self_launched)


def test_nodes_that_start_their_own_ranks(cli, self_launched):
    write_config(cli.cwd, data=DATA, trainer={"num_nodes": 2})
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    for node in [cli.start(*FIT, env=meeting | {"NODE_RANK": n}) for n in (0, 1)]:
        node.wait().ok()
    assert_same_run(the_only_run(cli), self_launched)


@pytest.mark.slow
@pytest.mark.forked_ranks  # so nothing stands in for the new interpreters
def test_ranks_in_new_interpreters_as_on_gpus(cli, self_launched):
    def script():
        import threading

        threading.Thread(target=threading.Event().wait, daemon=True).start()  # a process with threads is not forked
        pl_train.Run("config.yaml", {"trainer.devices": 2}).fit()

    write_config(cli.cwd, data=DATA)
    cli.fork(script).wait().ok()
    assert_same_run(the_only_run(cli), self_launched)


def is_gone(group):
    states = subprocess.run(["ps", "-e", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return not [line for line in states.splitlines() if line.split()[0] == str(group) and "Z" not in line]


@pytest.mark.parametrize(
    ("how", "rank", "said"),
    [
        slow("raise", 0, "the user's own bug"),
        ("raise", 2, "the user's own bug"),
        ("SIGKILL", 1, "Rank 1 was killed by SIGKILL"),
        slow("SIGKILL", 0, ""),
    ],
)
def test_when_a_rank_dies_its_error_is_shown_and_nothing_is_left(cli, how, rank, said):
    write_config(cli.cwd, data={"workers": 1}, trainer={"devices": 3})
    job = cli.start(*FIT, env={"KILL": "step:2", "SIGNAL": how, "KILL_RANK": rank, "KILL_ALONE": 1})
    result = job.wait()
    assert result.status == (1 if said else -9) and said in result.out, result.out
    assert result.out.count("Traceback") == (how == "raise"), result.out
    # The other ranks do not add that they have lost their peer.
    *before, last = remarks(result.out) or [""]
    unindented = [line for line in before if not line.startswith(" ")]
    assert said in last and len(unindented) == (how == "raise") * (1 + bool(rank)), result.out  # "Traceback", the rank
    assert said in (the_only_run(cli) / "train.log").read_text()
    assert "peer" not in result.out and bool(last) == bool(said), result.out
    deadline = time.monotonic() + 60
    while not is_gone(job.pid):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_rank_that_hangs_times_the_others_out(cli):
    write_config(cli.cwd, trainer={"devices": 2}, distributed={"timeout_minutes": 0.25})
    result = cli(*FIT, env={"KILL": "step:2", "SIGNAL": "hang", "KILL_RANK": 1})
    assert result.status == 1 and "15000ms" in result.out, result.out


def test_a_seed_for_each_rank(cli):
    cli.add("reporting")
    write_config(
        cli.cwd,
        model={"class_path": "reporting.Seeds"},
        trainer={"devices": 2, "max_epochs": 1, "limit_val_batches": 0},
    )
    cli(*FIT, "--distributed.seed_per_rank", env={"LOADS": "loads"}).ok()
    first, second = ((cli.cwd / f"rank{n}").read_text().split() for n in (0, 1))
    assert first[0] == second[0] and (first[1], second[1]) == ("7", "8") and first[2] != second[2]
    assert sorted(map(int, (cli.cwd / "loads").read_text().split())) == list(range(40))


def test_the_launchers_variables_last_until_teardown(cli):
    cli.add("reporting")
    write_config(cli.cwd, model={"class_path": "reporting.Environment"}, trainer={"devices": 2, "max_steps": 1})
    assert "rank 0 of 2" in cli(*FIT).ok().out


def test_a_global_batch_size_sets_the_accumulation(cli):
    write_config(cli.cwd, data={"size": 48}, trainer={"devices": 2}, lr_scheduler="pl_train.WarmupLinear")
    assert (
        "24 (4 x 2 ranks x 3 accumulated)"
        in cli(*FIT, "--run.dir", "run", "--distributed.global_batch_size", 24).ok().out
    )
    cli(*FIT, "--run.dir", "explicit", "--trainer.accumulate_grad_batches", 3).ok()
    assert_same_weights(weights(cli.cwd / "run"), weights(cli.cwd / "explicit"))
    assert column(cli.cwd / "run", "lr") == column(cli.cwd / "explicit", "lr")
    assert (
        "effective batch stays 24"
        in cli("fit", "--config", "run", "--trainer.devices", 3, "--trainer.max_epochs", 4).ok().out
    )
    cli(*FIT, "--distributed.global_batch_size", 20).refused("16 and 24")
    cli(*FIT, "--distributed.global_batch_size", 24, "--trainer.accumulate_grad_batches", 3).refused("only one")
