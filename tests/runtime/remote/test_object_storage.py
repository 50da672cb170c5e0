"""Runs in a real S3 server, from machines that share nothing else."""

import contextlib
import io
import itertools
import os
import random
import re
import shutil
import signal
import time
import uuid

import pytest
import s3
import safetensors.torch
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    free_port,
    matrix,
    remarks,
    slow,
    snapshot,
    summary,
    uninstall,
    weights,
    write_config,
)

import pl_train
from pl_train.cli import main
from pl_train.runtime.remote import claim, storage, uploader

GATED = {"class_path": "gated.Gated"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(s3.Server(tmp_path_factory.mktemp("s3"))) as running:
        yield running


class Bucket:
    def __init__(self, server, cli):
        self.server, self.cli, self.name, self.client = server, cli, uuid.uuid4().hex, server.client()
        self.client.create_bucket(Bucket=self.name)
        self.url, self._downloads = f"s3://{self.name}", itertools.count()
        self.fit = ["fit", "--config", "config.yaml", "--run.dir", f"{self.url}/run"]

    def names(self, under=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=under).get("Contents", [])
        return [each["Key"].removeprefix(under) for each in listed]

    def read(self, name):
        return self.client.get_object(Bucket=self.name, Key=name)["Body"].read()

    def put(self, name, content):
        self.client.put_object(Bucket=self.name, Key=name, Body=content)

    def step(self):
        """Of the run's last checkpoint."""
        has_one = "last.ckpt" in self.names("run/checkpoints/")
        return has_one and torch.load(io.BytesIO(self.read("run/checkpoints/last.ckpt")))["global_step"]

    def download(self, run="run"):
        """As `aws s3 sync` would."""
        folder = self.cli.cwd / f"download-{next(self._downloads)}"
        for name in self.names(f"{run}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{run}/{name}"))
        return folder

    def machine(self, lease=3.0, patience=600):
        return Machine(self, lease, patience)


class Machine:
    """Has a cache and a connection of its own. Its lease is seconds, not minutes."""

    def __init__(self, bucket, lease, patience):
        self.cli, self.server, self.key, self.lease = bucket.cli, bucket.server, uuid.uuid4().hex, lease
        self.patience, self.silence = patience, 600  # seconds, until a last upload fails and until it is mentioned
        self.cache = self.cli.cwd / f"cache-{self.key[:8]}"
        self.copy = self.cache / f"pl-train/remote/s3/{bucket.name}/run/@run"

    def fork(self, function, **env):
        def command():
            claim.LEASE_SECONDS, storage.BLOCK_BYTES = self.lease, 5 << 20
            uploader.SECONDS_BETWEEN_LOOKS = 0.1
            uploader.PATIENCE_SECONDS, uploader.SECONDS_IN_SILENCE = self.patience, self.silence
            return function()

        return self.cli.fork(command, env=self.server.environment(self.key) | {"XDG_CACHE_HOME": self.cache} | env)

    def start(self, *arguments, **env):
        return self.fork(lambda: main(list(map(str, arguments))), **env)

    def __call__(self, *arguments, **env):
        return self.start(*arguments, **env).wait()

    def set_rules(self, **rules):
        self.server.set_rules(self.key, **rules)

    def checkpoints(self, method):
        """The names of those that it has asked for with `method`."""
        requests = "\n".join(self.server.requests(self.key))
        return re.findall(rf"^{method} /\S*/([\w.-]+\.ckpt)", requests, re.MULTILINE)


@pytest.fixture
def bucket(server, cli):
    cli.add("gated")
    write_config(cli.cwd, model=GATED)
    return Bucket(server, cli)


def local_run(cli, *flags):
    cli("fit", "--config", "config.yaml", "--run.dir", "whole", *flags).ok()
    return cli.cwd / "whole"


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    return process.wait().killed()


@pytest.mark.parametrize(
    "keys", [{}, {"trainer": {"devices": 2}}, slow({"trainer": {"devices": 2}, "zero": {"stage": 3}})]
)
def test_a_fresh_machine_resumes_exactly_from_the_one_checkpoint_that_it_downloads(cli, bucket, keys):
    write_config(cli.cwd, model=GATED, data={"size": 80 if keys else 40}, **keys)
    first, second = bucket.machine(), bucket.machine()
    lost = first.start(*bucket.fit, GATES="13 25")
    lost.until(lambda: bucket.step() == 10 and "best.ckpt" in bucket.names("run/checkpoints/"))
    (cli.cwd / "go-13").touch()
    lost.until(lambda: bucket.step() == 20)
    kill(lost)
    out = second(*bucket.fit).ok().out
    assert f"from step 20, {bucket.url}/run/checkpoints/last.ckpt" in out and "Waiting up to 3 s" in out
    assert set(second.checkpoints("GET")) == {"last.ckpt"}
    stored = bucket.download()
    assert_same_run(stored, whole := local_run(cli))
    assert {*snapshot(stored)} == {*snapshot(whole)} - {(whole / ".lock").relative_to(whole)}
    assert_same_weights(weights(stored, "previous"), weights(whole, "previous"))
    csv = "lightning_logs/version_0/metrics.csv"
    assert len((stored / csv).read_text().splitlines()) == len((whole / csv).read_text().splitlines())
    for content in (*snapshot(stored).values(), *snapshot(second.cache).values(), out.encode()):
        assert s3.SECRET.encode() not in content and second.key.encode() not in content


def test_each_command_takes_a_url(cli, bucket):
    whole, run, writer, reader = local_run(cli), f"{bucket.url}/run", bucket.machine(), bucket.machine()
    assert f"--config {run}" in writer(*bucket.fit, "--evaluation.test_after_fit", "true").ok().out
    assert "best.ckpt" not in writer.checkpoints("PUT") and not writer.checkpoints("GET")

    bucket.put("summary.json", b'{"of": "another program"}')
    out = reader("report", bucket.url, "--out", "page.html").ok().out
    assert f"1 run in {bucket.url}" in out and re.search(r"run +finished +30", out)
    assert "<svg" in (cli.cwd / "page.html").read_text() and not reader.checkpoints("GET")
    assert f"{run}/checkpoints/best.ckpt" in reader("validate", "--config", run).ok().out
    assert set(reader.checkpoints("GET")) == {"best.ckpt"}
    cli("validate", "--config", "whole").ok()
    assert bucket.read("run/eval/validate.json") == (whole / "eval/validate.json").read_bytes()
    reader("predict", "--config", run).ok()
    assert len(bucket.read("run/eval/predictions.jsonl").splitlines()) == 13
    assert "test.json" in bucket.names("run/eval/") and not bucket.names("run/eval/predictions.parts")

    reader("export", "--config", run, "--out", f"{bucket.url}/model.safetensors").ok()
    assert_same_weights(safetensors.torch.load(bucket.read("model.safetensors")), weights(whole, "best"))
    reader("export", "--config", run, "--out", f"{run}/config.yaml").refused("exists and is not a .safetensors")
    for source in (run, f"{bucket.url}/model.safetensors", f"{run}/checkpoints/best.ckpt"):
        reader("export", "--config", "config.yaml", "--weights.path", source, "--out", "a.safetensors").ok()
        assert_same_weights(safetensors.torch.load_file(cli.cwd / "a.safetensors"), weights(whole, "best"))
    branch = ["--run.dir", "branch", "--ckpt_path", f"{run}/checkpoints/previous.ckpt"]
    assert "from step 20" in reader("fit", "--config", "config.yaml", *branch).ok().out
    assert_same_weights(weights(cli.cwd / "branch"), weights(whole))


def test_a_config_at_a_url_finds_its_base_and_its_sections_and_is_read_anew(cli, bucket):
    machine, printing = bucket.machine(), ["fit", "--config", f"{bucket.url}/configs/a/config.yaml", "--print_config"]
    bucket.put("configs/base.yaml", (cli.cwd / "config.yaml").read_bytes())
    bucket.put("configs/a/config.yaml", b"base: ../base.yaml\nmodel: net.yaml\n")
    for width in (12, 24):
        bucket.put("configs/a/net.yaml", f"class_path: toy.Net\ninit_args: {{width: {width}}}\n".encode())
        out = machine(*printing).ok().out
        assert f"width: {width}" in out and "seed_everything: 7" in out
    machine("fit", "--config", f"{bucket.url}/absent.yaml").refused(f"no file or run at {bucket.url}/absent.yaml")


@pytest.mark.slow
def test_timestamped_runs_and_a_sweep_go_under_the_default_root_dir(cli, bucket):
    machine, flags = (
        bucket.machine(),
        ["--config", "config.yaml", "--trainer.default_root_dir", bucket.url, "--run.name=config"],
    )
    for each in [bucket.machine().start("fit", *flags, "--trainer.max_epochs=1") for _ in range(2)]:
        assert f"--config {bucket.url}/runs/config/20" in each.wait().ok().out
    assert sum(name.endswith("/last.ckpt") for name in bucket.names("runs/config/")) == 2
    out = machine("sweep", *flags, "--trainer.max_epochs=1", "--grid", "model.width=4,8").ok().out
    assert f"2 runs in {bucket.url}/runs/config-sweep" in out and out.count(" finished ") == 2
    assert not list(cli.cwd.glob("s3*")) and not (cli.cwd / "runs").exists()


def test_from_python_a_run_is_known_by_its_url(cli, bucket):
    def script():
        run = pl_train.Run("config.yaml", {"run.dir": f"{bucket.url}/run"}).fit()
        assert run.dir == f"{bucket.url}/run" and "finished" in repr(run)
        assert run.fit({"trainer.max_epochs": 4}).metrics["step"].max() == 39
        assert run.validate()["val_loss"] == pytest.approx(summary(machine.copy)["best"]["value"])

    machine = bucket.machine()
    machine.fork(script).wait().ok()
    assert bucket.step() == 40 and not bucket.names("run/.claims")


def test_training_goes_on_during_an_upload_and_a_kill_in_it_leaves_the_older_checkpoint(cli, bucket):
    write_config(cli.cwd, model=GATED | {"init_args": {"width": 600}})  # of two parts
    first = bucket.machine()
    killed = first.start(*bucket.fit, GATES="13 25")
    killed.until(lambda: bucket.step() == 10 and "best.ckpt" in bucket.names("run/checkpoints/"))
    older = bucket.read("run/checkpoints/last.ckpt")
    first.set_rules(hold="partNumber=2")
    before = len(first.server.requests(first.key))
    (cli.cwd / "go-13").touch()
    killed.until(lambda: any("partNumber=2" in each for each in first.server.requests(first.key)[before:]))
    killed.until((cli.cwd / "at-25").exists)
    kill(killed)
    first.set_rules()
    assert bucket.read("run/checkpoints/last.ckpt") == older
    assert "from step 10" in bucket.machine()(*bucket.fit).ok().out
    assert_same_run(bucket.download(), local_run(cli))


@pytest.mark.parametrize("writes", matrix(random.Random(0).sample(range(14), 14), quick=[5]))
def test_wherever_the_uploads_break_off_a_fresh_machine_ends_with_the_same_run(cli, bucket, writes):
    first = bucket.machine(patience=1)
    cut_off = first.start(*bucket.fit, GATES="13")
    cut_off.until(lambda: bucket.step() == 10 and "best.ckpt" in bucket.names("run/checkpoints/"))
    first.set_rules(writes_left=writes)
    (cli.cwd / "go-13").touch()
    assert cut_off.wait().status in (0, 1)
    bucket.machine(lease=0.6)(*bucket.fit).ok()
    assert_same_run(bucket.download(), local_run(cli))


def test_training_goes_on_through_an_outage(cli, bucket):
    machine = bucket.machine()
    run = machine.start(*bucket.fit, GATES="3 25")
    run.until((cli.cwd / "at-3").exists)
    machine.set_rules(down=True)
    (cli.cwd / "go-3").touch()
    run.until(lambda: (cli.cwd / "at-25").exists() and "the upload is retried" in run.output.read_text())
    assert not bucket.step()
    machine.set_rules()
    run.until(lambda: bucket.step() == 20 and "work again" in run.output.read_text())
    (cli.cwd / "go-25").touch()
    assert len(remarks(run.wait().ok().out)) == 3
    assert_same_run(bucket.download(), local_run(cli))


@pytest.mark.parametrize("rules", [{"down": True}, slow({"hold": "."}), slow({"read_only": True})], ids=str)
def test_a_failed_last_upload_is_no_success_and_the_same_command_completes_it(cli, bucket, rules):
    machine = bucket.machine(patience=1)
    run = machine.start(*bucket.fit, GATES="25")
    run.until(lambda: bucket.step() == 20)
    machine.set_rules(**rules)
    (cli.cwd / "go-25").touch()
    failed = run.wait()
    assert failed.status == 1 and f"local copy is in {machine.copy}." in failed.out and "Traceback" not in failed.out
    assert bucket.step() == 20 and summary(bucket.download())["status"] == "running"
    machine.set_rules(down=True)  # for the requests that were held
    machine(*bucket.fit).refused("Cannot read")
    machine.set_rules()
    machine.patience = 600
    out = machine(*bucket.fit).ok().out
    assert "is finished" in out and "Waiting" not in out
    assert_same_run(stored := bucket.download(), local_run(cli))
    assert summary(stored)["status"] == "finished" and not (stored / "checkpoints/step-20.ckpt").exists()


@pytest.mark.slow
def test_commands_that_change_nothing_leave_a_failed_upload_to_be_completed(cli, bucket):
    machine = bucket.machine(patience=1)
    run = machine.start(*bucket.fit, GATES="25")
    run.until(lambda: bucket.step() == 20 and "step-10.ckpt" not in bucket.names("run/checkpoints/"))
    machine.set_rules(down=True)
    (cli.cwd / "go-25").touch()
    assert run.wait().status == 1
    machine.set_rules()
    machine.patience = 600
    assert bucket.machine()(*bucket.fit, "--model.lr=0.5").status == 2
    assert "its newest checkpoints are only in" in machine("report", bucket.url).ok().out
    assert "is finished" in machine(*bucket.fit).ok().out and bucket.step() == 30


@pytest.mark.parametrize(("number", "status", "step"), [(signal.SIGTERM, 143, 30), slow(signal.SIGINT, 130, 20)])
def test_only_ctrl_c_cuts_the_last_upload_short(cli, bucket, number, status, step):
    machine = bucket.machine()
    machine.silence = 0
    run = machine.start(*bucket.fit, GATES="25")
    run.until(lambda: bucket.step() == 20)
    machine.set_rules(hold="step-30")
    (cli.cwd / "go-25").touch()
    run.until(lambda: "Waiting for the upload" in run.output.read_text().partition("next  ")[2])
    os.kill(run.pid, number)
    if number == signal.SIGINT:
        run.wait()
    time.sleep(0.5)  # in which SIGTERM must not end it
    machine.set_rules()
    assert run.wait().status == status and bucket.step() == step
    assert ("The upload is not complete" in run.output.read_text()) == (step == 20)


def test_the_users_checkpoints_and_files_go_on_with_another_cache(cli, bucket):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "error"}}
    write_config(cli.cwd, model={"class_path": "gated.Worsening"}, trainer={"callbacks": [saver]})
    assert bucket.machine()(*bucket.fit, KILL="step:14", SIGNAL="SIGTERM").status == 143
    bucket.machine()(*bucket.fit).quiet()
    assert bucket.names("run/lightning_logs/version_0/checkpoints/") == ["epoch=0-step=10.ckpt"]

    write_config(cli.cwd, model={"class_path": "gated.KeepsNotes"})
    fit = [*bucket.fit[:-1], url := f"{bucket.url}/pl-train/remote/a b=[1]"]
    assert bucket.machine()(*fit, KILL="step:14", SIGNAL="SIGTERM").status == 143
    bucket.machine()(*fit).quiet()
    assert "Epochs: 0 1 2" in bucket.machine()("test", "--config", url).ok().out


@pytest.mark.parametrize("writes", [None, *map(slow, range(5))])
def test_old_predictions_never_pass_for_those_of_other_weights(cli, bucket, writes):
    machine, run = bucket.machine(), f"{bucket.url}/run"
    machine(*bucket.fit).ok()
    machine("predict", "--config", run).ok()
    again = ["predict", "--config", run, "--ckpt_path", f"{run}/checkpoints/previous.ckpt"]
    old = {name: bucket.read(f"run/eval/predictions.{name}") for name in ("jsonl", "source.json")}
    if writes is None:
        machine(*again, "--prediction.overwrite=true", KILL="predict:3").killed()
        machine(*again).ok()
    else:
        machine.set_rules(writes_left=writes)
        machine.patience = 1
        machine(*again, "--prediction.overwrite=true")
    if "predictions.jsonl" in bucket.names("run/eval/") or writes is None:
        assert len({bucket.read(f"run/eval/predictions.{name}") == was for name, was in old.items()}) == 1


def test_a_second_writer_is_refused_and_a_reader_is_not(cli, bucket):
    first, second = bucket.machine(lease=12), bucket.machine(lease=12)
    run = first.start(*bucket.fit, GATES="13")
    run.until(lambda: bucket.step() == 10 and "best.ckpt" in bucket.names("run/checkpoints/"))
    for machine in (first, second):
        machine(*bucket.fit).refused(f"{bucket.url}/run is in use")
        assert "of step 10" in machine("validate", "--config", f"{bucket.url}/run").ok().out
    assert " running " in second("report", f"{bucket.url}/run").ok().out
    (cli.cwd / "go-13").touch()
    run.wait().quiet()
    assert_same_run(bucket.download(), local_run(cli))


@pytest.mark.slow
def test_of_writers_that_start_together_one_gets_the_run(cli, bucket):
    runs = [bucket.machine(lease=12).start(*bucket.fit, GATES="1") for _ in range(4)]
    while sum(each.poll() is None for each in runs) > 1:
        pass
    (cli.cwd / "go-1").touch()
    assert sorted(each.wait().status for each in runs) == [0, 2, 2, 2]


def test_a_writer_that_has_lost_its_claim_in_an_outage_uploads_nothing_and_keeps_its_copy(cli, bucket):
    first, second = bucket.machine(), bucket.machine()
    old = first.start(*bucket.fit, GATES="13 25")
    old.until(lambda: bucket.step() == 10)
    first.set_rules(down=True)
    (cli.cwd / "go-13").touch()
    second(*bucket.fit, "--model.lr", 0.02, "--run.accept_changes").ok()
    theirs = snapshot(bucket.download())
    first.set_rules()
    (cli.cwd / "go-25").touch()
    lost = old.wait()
    assert lost.status == 1 and "has taken over" in lost.out and f"is in {first.copy}." in lost.out, lost.out
    assert snapshot(bucket.download()) == theirs
    mine = weights(first.copy)
    out = first("validate", "--config", f"{bucket.url}/run").ok().out
    (aside,) = first.copy.parent.glob("@unsent-*")
    assert f"never uploaded is in {aside}" in out
    assert_same_weights(weights(aside), mine)
    assert_same_weights(weights(first.copy, "best"), weights(bucket.download(), "best"))


def test_a_signal_waits_for_the_upload_and_frees_the_run_and_an_older_copy_catches_up(cli, bucket):
    first, second = bucket.machine(), bucket.machine()
    for machine, step in ((first, 14), (second, 23)):
        stopped = machine(*bucket.fit, KILL=f"step:{14 if machine is first else 9}", SIGNAL="SIGTERM")
        assert stopped.status == 143 and bucket.step() == step and "Waiting" not in stopped.out, stopped.out
        assert summary(bucket.download())["status"] == "interrupted"
    assert "from step 23" in first(*bucket.fit).quiet().out
    assert_same_run(bucket.download(), local_run(cli))


def test_a_kill_on_a_machine_that_stays_loses_nothing_that_was_saved_there(cli, bucket):
    machine = bucket.machine()
    machine.set_rules(hold="ckpt")
    machine(*bucket.fit, KILL="step:25").killed()
    machine.set_rules(down=True)
    machine(*bucket.fit).refused("Cannot read")
    machine.set_rules()
    assert "from step 20" in machine(*bucket.fit).quiet().out
    assert_same_run(bucket.download(), local_run(cli))


@pytest.mark.slow
def test_a_best_checkpoint_that_is_still_in_the_storage_is_there_when_the_module_asks(cli, bucket):
    write_config(cli.cwd, model={"class_path": "gated.ReadsBest"})
    assert bucket.machine()(*bucket.fit, KILL="step:14", SIGNAL="SIGTERM").status == 143
    (cli.cwd / "best-0.txt").unlink()
    bucket.machine()(*bucket.fit).ok()
    assert (cli.cwd / "best-0.txt").read_text().split() == ["10", "20", "30"]


@pytest.mark.slow
def test_nodes_that_share_no_disk_resume_and_end_with_the_same_best(cli, bucket):
    def on_two_nodes(**env):
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        flags = ["--trainer.num_nodes=2", "--evaluation.test_after_fit=true"]
        nodes = [bucket.machine().start(*bucket.fit, *flags, NODE_RANK=n, **meeting, **env) for n in (0, 1)]
        return [each.wait() for each in nodes]

    write_config(cli.cwd, model={"class_path": "gated.ReadsBest"}, data={"size": 80})
    assert [each.status for each in on_two_nodes(KILL="step:14", SIGNAL="SIGTERM")] == [143, 143]
    first, second = on_two_nodes()
    assert "from step 14" in first.ok().out and second.ok()
    assert [(cli.cwd / f"best-{rank}.txt").read_text().split()[-1] for rank in (0, 1)] == ["30", "30"]
    whole = local_run(cli, "--trainer.devices=2", "--evaluation.test_after_fit=true")
    assert_same_run(bucket.download(), whole)
    assert bucket.read("run/eval/test.json") == (whole / "eval/test.json").read_bytes()


def test_going_back_keeps_the_later_work_in_the_storage_without_downloading_it(cli, bucket):
    bucket.machine()(*bucket.fit, "--evaluation.test_after_fit=true").ok()
    before, machine = bucket.download(), bucket.machine()
    back = ["--ckpt_path", f"{bucket.url}/run/checkpoints/previous.ckpt", "--model.lr=0.02", "--run.accept_changes"]
    assert "goes back to step 20" in machine(*bucket.fit, *back).ok().out
    after = bucket.download()
    (aside,) = (after / "superseded").iterdir()
    assert snapshot(aside / "checkpoints") == snapshot(before / "checkpoints")
    assert snapshot(aside / "eval") == snapshot(before / "eval") and not (after / "eval").exists()
    assert set(machine.checkpoints("GET")) == {"last.ckpt", "previous.ckpt"}
    assert not torch.equal(weights(after)["head.bias"], weights(before)["head.bias"])


def test_a_cleaned_cache_deletes_nothing_and_a_deleted_run_starts_over(cli, bucket):
    machine = bucket.machine()
    machine(*bucket.fit).ok()
    before = snapshot(bucket.download())
    shutil.rmtree(machine.copy / "checkpoints")
    assert "is finished" in machine(*bucket.fit).ok().out
    assert snapshot(bucket.download()) == before
    for name in bucket.names():
        bucket.client.delete_object(Bucket=bucket.name, Key=name)
    assert "resuming" not in machine(*bucket.fit, "--trainer.max_epochs=1").quiet().out and bucket.step() == 10


def test_a_run_that_was_copied_to_the_storage_resumes_there_past_a_damaged_checkpoint(cli, bucket):
    for name, content in snapshot(whole := local_run(cli)).items():
        bucket.put(f"run/{name}", content[:1000] if name.name == "last.ckpt" else content)
    bucket.put("run/../../outside.txt", b"text")
    assert "from step 20" in bucket.machine()(*bucket.fit).ok().out
    assert not list(cli.cwd.rglob("outside.txt"))
    bucket.client.delete_object(Bucket=bucket.name, Key="run/../../outside.txt")
    assert_same_run(bucket.download(), whole)


def test_what_keeps_a_run_from_the_storage_is_said_before_training(cli, bucket):
    def without_credentials():
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        return main(bucket.fit)

    def without_s3fs():
        uninstall("s3fs")
        return main(bucket.fit)

    machine, fit = bucket.machine(), bucket.fit[:-1]
    machine.fork(without_credentials, HOME=cli.cwd).wait().refused("no credentials were found")
    machine.fork(without_s3fs).wait().refused("pip install '.[s3]'")
    machine(*fit, "s3://absent/run").refused("s3://absent/run", "bucket does not exist")
    machine(*fit, "gs://bucket/run").refused("gcsfs")
    machine(*fit, "absent://bucket/run").refused("absent")
    machine(*fit, f"{bucket.url}/../run").refused("`..`")
    assert "hunter2" not in machine(*fit, f"s3://me:hunter2@{bucket.name}/run").refused("password").out
    machine(*bucket.fit, "--checkpoint.monitor", "val_loss", "--params.freeze", "[absent]").refused("absent")
    assert bucket.names() == []
    bucket.put("other/data.csv", b"1")
    machine(*fit, f"{bucket.url}/other").refused(f"{bucket.url}/other is not a pl-train run", "data.csv")
    machine.set_rules(read_only=True)
    machine(*bucket.fit).refused(f"Cannot write to {bucket.url}/run: Access Denied")
    assert bucket.names() == ["other/data.csv"]


def test_other_file_systems_work_alike(cli):
    def script():
        run = pl_train.Run(write_config(cli.cwd), {"run.dir": "memory://bucket/run"}).fit()
        os.environ["XDG_CACHE_HOME"] = "elsewhere"
        run = pl_train.Run(run.dir).fit({"trainer.max_epochs": 4})
        torch.save(run.model.state_dict(), "weights.pt")

    cli.fork(script).wait().ok()
    cli("fit", "--config", "config.yaml", "--trainer.max_epochs=4", "--run.dir", f"file://{cli.cwd}/whole").ok()
    assert_same_weights(torch.load(cli.cwd / "weights.pt"), weights(cli.cwd / "whole"))


def test_a_fresh_machine_replays_and_branches_from_one_checkpoint_and_the_saved_source(cli, bucket):
    write_config(cli.cwd, checkpoint={"keep_every": 4})
    bucket.machine()(*bucket.fit).ok()
    before, machine = {name: bucket.read(name) for name in bucket.names()}, bucket.machine()
    (cli.cwd / "toy.py").unlink()
    branch = ["--ckpt_path", "step:14", "--run.dir", f"{bucket.url}/branch", "--run.use_saved_source", "true"]
    assert "from step 12 to step 14" in machine("fit", "--config", f"{bucket.url}/run", *branch).quiet().out
    assert machine.checkpoints("GET") == ["history-12.ckpt"]
    assert {name: bucket.read(name) for name in before} == before
    found = bucket.download("branch")
    assert_same_weights(weights(found), weights(bucket.download()))
    assert summary(found)["parent"]["dir"] == f"{bucket.url}/run" and (found / "source/1/toy.py").exists()
