"""A private SLURM cluster of one node, on 127.0.0.1."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from helpers import free_port

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
DEADLINE_SECONDS = 300


def _settings(folder):
    host, controller, node = socket.gethostname().partition(".")[0], free_port(), free_port()
    return {
        "ClusterName": "tests",
        "SlurmUser": "root",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller,
        "SlurmdPort": node,
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits for its credential to expire
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",  # so the node may have more than the machine does
        "GresTypes": "gpu",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }


class Cluster:
    def __init__(self, folder):
        (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in _settings(folder).items()))
        for number in range(4):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(256))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
        self.log, self._daemons = folder / "daemons.log", []
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        self._start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        self.until((folder / "munge").exists)
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D")

    def _start(self, *command):
        with self.log.open("a") as log:
            self._daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def __call__(self, *command, **options):
        ended = subprocess.run(
            list(map(str, command)), env=self.env, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr + self.log.read_text()[-2000:]
        return ended.stdout.strip()

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert time.monotonic() < deadline and all(each.poll() is None for each in self._daemons), (
                self.log.read_text()
            )
            time.sleep(0.3)

    def wait_for_jobs(self):
        self.until(lambda: not self("squeue", "--noheader"))

    def close(self):
        try:
            self("scancel", "--me")
            self.wait_for_jobs()
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                daemon.wait()
