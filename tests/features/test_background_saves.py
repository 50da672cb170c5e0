"""The run's own saves go on while it trains, and are as safe as those in place."""

import errno
import io
import os
import random
import signal
import time
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, checkpoint, remarks, slow, summary, write_config

from pl_train.cli import main
from pl_train.compat.archive import Archive
from pl_train.runtime import memory

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
# The first is written from its finished bytes, and the second from the buffer.
SMALL, LARGE = ({"class_path": "gated.Gated", "init_args": {"width": width}} for width in (16, 256))
TWO_RANKS = {"data": {"size": 80}, "trainer": {"devices": 2}}


@pytest.fixture(autouse=True)
def models(cli):
    cli.add("gated")


def with_disk(cli, before_write, *flags, **env):
    """Start a fit in which `before_write(n)` is called as the nth checkpoint's file is opened."""

    def fit():
        stock, opened = Path.open, []

        def open_file(path, mode="r", *args, **kwargs):
            if mode == "wb" and path.name.endswith(".ckpt.partial"):
                opened.append(path)
                before_write(len(opened))
            return stock(path, mode, *args, **kwargs)

        Path.open = open_file
        return main([*FIT, *flags])

    return cli.fork(fit, env=env)


def hold_the_second(number):
    """That is the save after the first validation."""
    while number == 2 and not Path("release").exists():
        time.sleep(0.01)


def in_place(cli):
    cli(*FIT, "--run.dir", "whole", "--checkpoint.background", "false").ok()
    return cli.cwd / "whole"


@pytest.mark.parametrize(
    "keys",
    [
        {"model": SMALL},
        {"model": LARGE, "data": {"workers": 2}},
        slow({"model": LARGE, **TWO_RANKS}),
        {"model": LARGE, "zero": {"stage": 2}, **TWO_RANKS},
        slow({"model": LARGE, "zero": {"stage": 3}, **TWO_RANKS}),
        slow({"model": LARGE, "bitsandbytes": True, "ema": True}),
    ],
)
def test_training_goes_on_during_a_write_which_holds_the_state_of_its_save(cli, keys):
    write_config(cli.cwd, **keys)
    run = with_disk(cli, hold_the_second, GATES="18")
    run.until((cli.cwd / "at-18").exists)
    assert not (cli.cwd / "run/checkpoints/best.ckpt").exists()
    (cli.cwd / "release").touch()
    run.until((cli.cwd / "run/checkpoints/best.ckpt").exists)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait().killed()
    assert checkpoint(cli.cwd / "run")["pl_train"]["position"] == "epoch"
    resumed = cli(*FIT).ok().out
    assert "from step 10" in resumed and "\nrestored" not in resumed
    assert_same_run(cli.cwd / "run", in_place(cli))


def test_a_kill_during_a_write_resumes_from_the_one_before_and_still_checks_itself(cli):
    write_config(cli.cwd, model=LARGE, checkpoint={"every_steps": 4})
    with_disk(cli, hold_the_second, KILL="step:10", KILL_AT_ONCE=1).wait().killed()
    out = cli(*FIT).ok().out
    assert "from step 4" in out and "steps 4 to 7 reproduced exactly" in out
    assert_same_run(cli.cwd / "run", in_place(cli))


@pytest.mark.parametrize("keys", [{}, slow(TWO_RANKS)])
def test_a_signal_and_the_end_wait_for_the_write(cli, keys):
    write_config(cli.cwd, model=LARGE, **keys)
    assert with_disk(cli, lambda _: time.sleep(0.4), KILL="step:12", SIGNAL="SIGTERM").wait().status == 143
    assert checkpoint(cli.cwd / "run")["global_step"] == 12
    with_disk(cli, lambda _: time.sleep(0.4)).wait().ok()
    assert_same_run(cli.cwd / "run", in_place(cli))


def test_an_error_in_the_users_code_does_not_cut_the_write_short(cli):
    write_config(cli.cwd, model=LARGE)
    assert with_disk(cli, lambda _: time.sleep(0.4), KILL="step:21", SIGNAL="raise").wait().status == 1
    assert checkpoint(cli.cwd / "run")["global_step"] == 20


@pytest.mark.parametrize(("failing", "keys"), [(2, {}), (5, {}), slow(2, TWO_RANKS)])
def test_a_failed_write_stops_the_run_with_its_error(cli, failing, keys):
    def fail(number):
        if number == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    write_config(cli.cwd, model=LARGE, checkpoint={"every_steps": 25}, **keys)
    result = with_disk(cli, fail).wait()
    assert result.status == 1 and result.out.count("Input/output error") == 1, result.out
    assert "Traceback" not in result.out and summary(cli.cwd / "run")["status"] == "failed"
    assert checkpoint(cli.cwd / "run")["global_step"] == {2: 10, 5: 25}[failing]


def test_a_hook_may_change_directory_during_a_write(cli):
    write_config(cli.cwd, model={"class_path": "gated.Wandering"})
    with_disk(cli, lambda _: time.sleep(0.1)).wait().quiet()
    assert checkpoint(cli.cwd / "run", "previous")["global_step"] == 20


def test_a_new_best_is_written_once(cli):
    def count(number):
        Path("writes").write_text(str(number))

    write_config(cli.cwd, model=SMALL)
    with_disk(cli, count).wait().ok()
    folder = cli.cwd / "run/checkpoints"
    assert (cli.cwd / "writes").read_text() == "4"  # before the first validation, and after each of three
    assert (folder / "last.ckpt").samefile(folder / "best.ckpt")


def test_the_best_model_path_is_a_finished_file_on_each_rank(cli):
    write_config(cli.cwd, model={"class_path": "gated.ReadsBest"}, **TWO_RANKS)
    with_disk(cli, lambda _: time.sleep(0.3)).wait().ok()
    assert [(cli.cwd / f"best-{rank}.txt").read_text().split() for rank in (0, 1)] == [["10", "20", "30"]] * 2


CGROUPS = {
    "v2": ("0::/job/step", "job", {"memory.max": 10**7, "memory.current": 9 * 10**6}, "inactive_file"),
    "v1 in a container": (
        "4:memory:/docker/a\n0::/",
        "memory",
        {"memory.limit_in_bytes": 10**7, "memory.usage_in_bytes": 9 * 10**6},
        "total_inactive_file",
    ),
}


def limit_memory(monkeypatch, folder, kind):
    membership, group, numbers, cache = CGROUPS[kind]
    (folder / "job/step").mkdir(parents=True)
    (folder / "job/step/memory.max").write_text("max\n")
    (folder / group).mkdir(exist_ok=True)
    (folder / "cgroup").write_text(f"{membership}\n")
    for name, text in (numbers | {"memory.stat": f"anon 5\n{cache} 500000"}).items():
        (folder / group / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", folder / "cgroup")
    monkeypatch.setattr(memory, "MOUNT", folder)


@pytest.mark.parametrize("kind", CGROUPS)
def test_a_cgroups_limit_counts_and_its_page_cache_does_not(monkeypatch, tmp_path, kind):
    assert memory.available_memory() > 10**8
    limit_memory(monkeypatch, tmp_path, kind)
    assert memory.available_memory() == 1_500_000


@pytest.mark.parametrize("is_short", [True, False])
def test_with_little_memory_or_if_asked_training_waits_for_the_write(cli, monkeypatch, is_short):
    def look(number):
        time.sleep(0.3)
        assert number != 2 or not Path("at-10").exists()

    write_config(cli.cwd, model=LARGE, checkpoint={"background": is_short})
    (cli.cwd / "go-10").touch()
    if is_short:
        limit_memory(monkeypatch, cli.cwd / "cgroups", "v2")
    notice = ["Memory is too short for a copy of the checkpoint (2 MB), so saves pause training."]
    assert remarks(with_disk(cli, look, GATES="10").wait().ok().out) == notice * is_short


@pytest.mark.parametrize("seed", range(20))
def test_an_archive_is_the_file_that_torch_would_have_saved_at_its_copy(seed):
    def records(content):
        with zipfile.ZipFile(io.BytesIO(content)) as file:
            return [(name, file.read(name)) for name in file.namelist()]

    draw = random.Random(seed)
    kinds = [torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.complex64, torch.int64]
    tensors = [torch.ones(draw.choice([0, 1, 7, 1000]), 3, dtype=draw.choice(kinds)) for _ in range(5)]
    views = [each.T if draw.random() < 0.5 else each[1:] for each in tensors]
    history = [draw.random()]
    value = {"tensors": tensors, "views": views, "sparse": torch.eye(3).to_sparse(), "history": history}
    torch.save(value, expected := io.BytesIO())
    archive = Archive(value)
    archive.copy_into(torch.UntypedStorage(archive.tensor_bytes + draw.randrange(100)))
    for each in tensors:
        each.zero_()
    history.clear()
    assert records(archive.to_bytes()) == records(expected.getvalue())
