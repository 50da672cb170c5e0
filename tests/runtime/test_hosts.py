"""Two hosts, as network namespaces joined by a cable. Each one's own name resolves to loopback, as on Debian."""

import ctypes
import os
import signal
import subprocess

import pytest
from helpers import assert_same_run, slow, summary, write_config

from pl_train.cli import main

ADDRESSES = {"first": "10.77.0.1", "second": "10.77.0.2"}
UNSHARE = ["unshare", "--net", "--uts", "--mount"]


class Host:
    def __init__(self, name, folder):
        self.name = name
        self._holder = subprocess.Popen([*UNSHARE, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._holder.stdin.write(b"\n")
        self._holder.stdout.read(1)  # so the namespaces exist
        self.pid = self._holder.pid
        names = {"127.0.0.1": "localhost"} | {
            "127.0.1.1" if each == name else at: each for each, at in ADDRESSES.items()
        }
        (folder / name).write_text("".join(f"{address} {each}\n" for address, each in names.items()))
        self.run("hostname", name)
        self.run("mount", "--bind", folder / name, "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *command):
        subprocess.run(["nsenter", f"--target={self.pid}", *UNSHARE[1:], *map(str, command)], check=True)

    def start(self, cli, *arguments, **env):
        def command():
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
            for each in [os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "mnt")]:
                assert ctypes.CDLL(None).setns(each, 0) == 0
            os.chdir(cli.cwd)
            return main(arguments)

        meeting = {"MASTER_ADDR": "first", "MASTER_PORT": 29500, "NODE_RANK": list(ADDRESSES).index(self.name)}
        return cli.fork(command, env=meeting | env)

    def close(self):
        self._holder.communicate()


@pytest.fixture
def hosts(tmp_path_factory):
    probe = f"{' '.join(UNSHARE)} ip link add one type veth peer name two"
    if subprocess.run(probe, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    first, second = (Host(name, tmp_path_factory.mktemp("hosts")) for name in ADDRESSES)
    first.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", second.pid)
    for host in (first, second):
        host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "cable")
        host.run("ip", "link", "set", "cable", "up")
    yield first, second
    first.close()
    second.close()


@pytest.mark.parametrize("keys", [{}, slow({"zero": {"stage": 3}})], ids=["ddp", "zero"])
def test_a_run_loses_a_host_and_resumes_exactly(cli, hosts, keys):
    write_config(cli.cwd, data={"size": 80}, checkpoint={"every_steps": 3}, **keys)
    cli("fit", "--config", "config.yaml", "--trainer.devices=2", "--run.dir=whole").ok()
    fit = ["fit", "--config", "config.yaml", "--trainer.num_nodes=2", "--run.dir=run"]

    hang = {"KILL": "step:14", "SIGNAL": "hang", "KILL_RANK": 1}
    survivor, lost = (host.start(cli, *fit, "--distributed.timeout_minutes=0.25", **hang) for host in hosts)
    survivor.until((cli.cwd / "hanging").exists)
    hosts[1].run("ip", "link", "set", "cable", "down")  # first, so that no closed connection tells of its end
    os.killpg(lost.pid, signal.SIGKILL)
    assert survivor.wait().status == 1 and summary(cli.cwd / "run")["status"] == "failed"

    hosts[1].run("ip", "link", "set", "cable", "up")
    first, _ = [each.wait().ok().out for each in [host.start(cli, *fit) for host in hosts]]
    assert "from step 12" in first and "on 2 nodes" in first
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
