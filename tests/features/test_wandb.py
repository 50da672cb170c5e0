"""With the real client: offline, or pointed at a port of this machine."""

import http.server
import json
import os
import socket
import struct
import subprocess
import sys

import pytest
from helpers import column, remarks, snapshot, summary, write_config
from wandb.proto.wandb_internal_pb2 import Record

from pl_train.cli import main

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
BLOCK = 32768


def records(path):
    """A .wandb file is a LevelDB log: blocks of fragments, each with a 7-byte header, after one of the file's own."""
    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def logged(run):
    """For each start of the run: its run record, and its rows."""
    starts = []
    for path in sorted(run.rglob("offline-run-*/*.wandb")):
        found = list(records(path))
        history = [each.history.item for each in found if each.HasField("history")]
        rows = [{".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in row} for row in history]
        starts.append((next(each.run for each in found if each.HasField("run")), rows))
    return starts


@pytest.fixture
def home(tmp_path_factory):
    return {"HOME": tmp_path_factory.mktemp("home"), "WANDB_MODE": "offline"}


def test_rank_zero_logs_everything_and_a_resume_continues_the_same_run(cli, home):
    wandb = {"mode": "offline", "project": "demo", "entity": "lab", "group": "g", "job_type": "j", "tags": ["b"]}
    write_config(cli.cwd, wandb=wandb, run={"name": "first", "tags": ["a"]}, optimizer="SGD", trainer={"devices": 2})
    assert cli(*FIT, env=home | {"KILL": "step:7", "SIGNAL": "SIGTERM", "KILL_ALONE": 1}).status == 143
    cli(*FIT, env=home).quiet()
    cli("validate", "--config", "run", env=home).ok()

    (first, early), (second, late) = logged(cli.cwd / "run")
    assert first.run_id == second.run_id == summary(cli.cwd / "run")["id"]
    assert second.resume  # or `wandb sync` replaces the first part with it
    described = (first.project, first.entity, first.display_name, first.run_group, first.job_type, list(first.tags))
    assert described == ("demo", "lab", "first", "g", "j", ["a", "b"])
    config = {item.key: json.loads(item.value_json) for item in first.config.update}
    assert (config["seed_everything"], config["optimizer"]["class_path"], config["trainer"]["devices"]) == (
        7,
        "torch.optim.SGD",
        2,
    )
    assert [row["val_loss"] for row in early + late if "val_loss" in row] == column(cli.cwd / "run", "val_loss")
    assert {path.name for path in cli.cwd.iterdir()} <= {"config.yaml", "toy.py", "run", "__pycache__"}

    cli("validate", "--config", "run", "--wandb.mode", "offline", env=home).ok()
    assert len(logged(cli.cwd / "run/eval")) == 1


def test_disabled_starts_nothing(cli):
    write_config(cli.cwd, wandb={"mode": "disabled"}, trainer={"max_steps": 1})
    cli(*FIT).ok()
    assert not (cli.cwd / "run/wandb").exists()


def test_without_a_key_or_a_terminal_it_does_not_wait_for_a_login(cli, home):
    write_config(cli.cwd, wandb={"mode": "online"})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cli(*FIT, env=home | {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}).refused("wandb login")
    assert not (cli.cwd / "run").exists()


def test_a_server_that_cannot_be_reached_leaves_the_run_offline(cli, home):
    write_config(cli.cwd, wandb={"mode": "online"}, trainer={"max_epochs": 1})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_INIT_TIMEOUT": 2}
        out = cli(*FIT, env=home | server | {"WANDB_API_KEY": "0" * 40}).ok().out
    assert "wandb cannot be reached" in out
    ((_, rows),) = logged(cli.cwd / "run")
    assert [row["val_loss"] for row in rows if "val_loss" in row] == column(cli.cwd / "run", "val_loss")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_commands_set_the_mode(cli, home, mode):
    def command():
        del os.environ["WANDB_MODE"]
        subprocess.run([sys.executable, "-m", "wandb", mode], check=True)
        return main(FIT)

    write_config(cli.cwd, wandb=True, trainer={"max_steps": 1})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        cli.fork(command, env=home | server).wait().ok()
    assert len(logged(cli.cwd / "run")) == (mode == "offline")


def test_what_wandb_would_refuse_is_named_before_the_run(cli, home):
    write_config(cli.cwd, wandb={"mode": "offline"})
    cli(*FIT, "--run.tags", f"[{'a' * 65}]", env=home).refused("run.tags", "64")
    assert "login" not in cli(*FIT, "--wandb.project", "a/b", env=home).refused("wandb.project", "cannot contain").out
    assert not (cli.cwd / "run").exists()


class ServerWithADeletedRun(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = json.loads(request).get("variables", {}).get("name") if b"upsertBucket" in request else None
        project = {"name": "demo", "entity": {"name": "lab"}}
        status, answer = 200, {"data": {"viewer": {"id": "1", "entity": "lab"}, "model": {"bucket": None}}}
        if name == "gone":
            status, answer = 409, {"errors": [{"message": "run gone was previously created and deleted; try a new id"}]}
        elif name:
            answer = {"data": {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}}}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_run_that_was_deleted_in_wandb_gets_a_successor(cli, home):
    write_config(cli.cwd, wandb={"mode": "online", "project": "demo"}, trainer={"max_steps": 1})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ServerWithADeletedRun) as server:
        cli.fork(server.serve_forever)
        url = f"http://127.0.0.1:{server.server_port}"
        given = {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "WANDB_RUN_ID": "gone", "WANDB_INIT_TIMEOUT": 15}
        out = cli(*FIT, env=home | given).ok().out
    assert "gone has been deleted, so gonex takes its place" in out and "/runs/gonex" in out, out


@pytest.mark.forked_ranks  # so that wandb's service is the only child
def test_a_failure_in_mid_run_costs_no_training(cli, home):
    cli.add("failing")
    write_config(
        cli.cwd, model={"class_path": "failing.KillsWandb"}, wandb={"mode": "offline"}, trainer={"max_epochs": 6}
    )
    out = cli(*FIT, env=home).ok().out
    assert summary(cli.cwd / "run")["step"] == 60 and len(column(cli.cwd / "run", "val_loss")) == 6
    (remark,) = remarks(out)
    assert "wandb failed" in remark


def test_a_secret_is_written_nowhere(cli, home):
    cli.add("reporting")
    arguments = {
        "token": "${oc.env:HF_TOKEN}",
        "url": "db://me:${model.init_args.token}",
        "plain": "${oc.env:MAX_TOKENS}",
    }
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "run/csv"}}
    write_config(
        cli.cwd,
        model={"class_path": "reporting.Secret", "init_args": arguments},
        wandb=True,
        trainer={"logger": logger, "max_epochs": 1},
    )
    env = home | {"HF_TOKEN": "hunter2-hunter2", "MAX_TOKENS": "512"}
    out = cli(*FIT, env=env).ok().out
    out += cli("fit", "--config", "run", "--trainer.max_epochs", 2, env=env).ok().out
    out += cli("fit", "--config", "run", "--print_config", env=env).ok().out

    assert "hunter2" not in out
    assert [path for path, content in snapshot(cli.cwd / "run").items() if b"hunter2" in content] == []
    written = (cli.cwd / "run/config.yaml").read_text()
    assert "token: ${oc.env:HF_TOKEN}" in written and "plain: '512'" in written
