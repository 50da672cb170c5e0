"""A run directory on a shared file system that has no `flock`, such as Lustre without its mount option."""

import errno
import fcntl
import os
import signal
import socket

from helpers import assert_same_run, write_config

from pl_train.cli import main
from pl_train.runtime import locks

FIT = ["fit", "--config", "config.yaml", "--checkpoint.every_steps", "1", "--run.dir"]


def on_node(cli, name, *arguments, **env):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def command():
        fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = no_flock, lambda: name, 6.0
        return main(arguments or [*FIT, "run"])

    return cli.fork(command, env=env)


def test_a_live_run_is_refused_and_a_killed_one_resumes_on_another_node(cli):
    write_config(cli.cwd)
    first = on_node(cli, "node1", KILL="step:7", SIGNAL="hang")
    first.until((cli.cwd / "hanging").exists)
    on_node(cli, "node2").wait().refused("in use by a running process")
    assert "running" in on_node(cli, "node2", "report", "run").wait().ok().out
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    os.utime(cli.cwd / "run/.lock.lease", (0, 0))
    assert "running" not in on_node(cli, "node2", "report", "run").wait().ok().out
    assert "from step 6" in on_node(cli, "node2").wait().ok().out
    cli(*FIT, "whole").ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")


def test_a_suspended_run_that_another_has_taken_over_ends_as_it_wakes(cli):
    write_config(cli.cwd)
    first = on_node(cli, "node1", KILL="step:7", SIGNAL="hang")
    first.until((cli.cwd / "hanging").exists)
    os.kill(first.pid, signal.SIGSTOP)
    (cli.cwd / "hanging").unlink()
    on_node(cli, "node2", KILL="step:2", SIGNAL="hang").until((cli.cwd / "hanging").exists)
    os.kill(first.pid, signal.SIGCONT)
    woken = first.wait()
    assert woken.status == 1 and "another process has taken" in woken.out, woken.out
