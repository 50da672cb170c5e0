"""docs/train.sbatch, on a real SLURM."""

import contextlib
import os
import pty
import shutil
from pathlib import Path

import pytest
import slurm
from helpers import assert_same_run, summary, write_config

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, slurm.PROGRAMS)), reason="needs SLURM's daemons, and root"
)
SCRIPT = Path(__file__).parents[2] / "docs/train.sbatch"
ONE_NODE = ["--nodes=1", "--gpus-per-node=2", "--cpus-per-task=1"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(slurm.Cluster(tmp_path_factory.mktemp("slurm"))) as started:
        yield started


class Job:
    """It trains slowly until `release`."""

    def __init__(self, cli, cluster, *options):
        self.cwd, self.cluster, self._options = cli.cwd, cluster, options
        cli.add("machines")
        write_config(cli.cwd, model={"class_path": "machines.Paced"}, data={"size": 240})
        (cli.cwd / "hold").touch()
        self.submit()

    def submit(self, *flags):
        options = ["--parsable", "--output=%x%a.out", *ONE_NODE, *self._options]
        self.id = self.cluster("sbatch", *options, SCRIPT, "--config", "config.yaml", *flags, cwd=self.cwd)

    @property
    def out(self):
        return "".join(path.read_text() for path in sorted(self.cwd.glob("*.out")))

    def until(self, condition):
        self.cluster.until(lambda: condition() or not self.cluster("squeue", "--noheader"))
        assert condition(), self.out

    def release(self):
        (self.cwd / "hold").unlink()
        self.cluster.wait_for_jobs()
        return sorted(self.cwd.glob("runs/*/*"))


def uninterrupted(cli, devices):
    cli("fit", "--config", "config.yaml", "--trainer.devices", devices, "--run.dir", "whole").ok()
    return cli.cwd / "whole"


def test_at_its_time_limit_a_job_saves_requeues_itself_and_resumes_exactly(cli, cluster):
    job = Job(cli, cluster, "--ntasks-per-node=2")
    job.until((cli.cwd / "training").exists)
    cluster("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")
    job.until(lambda: "saved at step" in job.out)
    cluster("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    (run,) = job.release()
    assert "2 x cpu" in job.out and job.out.count("resuming") == 1 and "Traceback" not in job.out, job.out
    assert_same_run(run, uninterrupted(cli, 2))


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(cli, cluster):
    job = Job(cli, cluster, "--ntasks-per-node=2")
    job.until((cli.cwd / "training").exists)
    cluster("scancel", job.id)
    (run,) = job.release()
    assert summary(run)["status"] == "interrupted" and "saved at step" in job.out and "resuming" not in job.out, job.out
    job.submit("--run.dir", run)
    cluster.wait_for_jobs()
    assert_same_run(run, uninterrupted(cli, 2))


@pytest.mark.slow
def test_a_warning_requeues_only_its_own_task_of_an_array(cli, cluster):
    job = Job(cli, cluster, "--ntasks-per-node=1", "--array=0-1")
    job.until(lambda: (cli.cwd / "training0").exists() and (cli.cwd / "training1").exists())
    cluster("scancel", "--signal=USR1", f"{job.id}_1")  # the last task, whose job id is the array's
    job.until(lambda: "resuming" in job.out)
    runs = job.release()
    assert "saved at step" not in (cli.cwd / "pl-train0.out").read_text() and len(runs) == 2, job.out
    whole = uninterrupted(cli, 1)
    for run in runs:
        assert_same_run(run, whole)


@pytest.mark.slow
def test_an_interactive_shell_is_one_process_unless_it_calls_srun(cli, cluster):
    write_config(cli.cwd, trainer={"max_steps": 1}, distributed={"timeout_minutes": 1})
    fit = "pl-train fit --config config.yaml"
    typed = f"{fit} > alone.txt 2>&1; srun --overlap {fit} > launched.txt 2>&1; exit\n"

    def terminal():
        os.environ.update(cluster.env)
        child, screen = pty.fork()
        if child == 0:
            os.execvp("srun", ["srun", "--ntasks=2", "--job-name=work", "--pty", "bash", "--norc"])
        shown = b""
        while b"# " not in shown:
            shown += os.read(screen, 1024)
        os.write(screen, typed.encode())
        with contextlib.suppress(OSError):
            while os.read(screen, 1024):
                pass

    cli.fork(terminal).wait().ok()
    for name, devices in (("alone", "1 x cpu"), ("launched", "2 x cpu")):
        out = (cli.cwd / f"{name}.txt").read_text()
        assert devices in out and "finished" in out, out
