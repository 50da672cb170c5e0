"""State in plain attributes resumes exactly, or the resume names it."""

import re

import pytest
from helpers import assert_same_run, checkpoint, matrix, remarks, slow, write_config


def own(name, **arguments):
    return {"class_path": f"keeping_state.{name}", "init_args": arguments}


CURRICULUM = {"callbacks": ["keeping_state.Curriculum"]}
CASES = {
    "the module": {"model": own("Everything")},
    "optimizers, hooks and settings of its own": {"model": own("ByItself")},
    "a callback": {"trainer": {"callbacks": ["keeping_state.Scaling"]}},
    "a dataset and a collate object": {"data": own("Data"), "trainer": CURRICULUM},
    "the same in workers": {"data": own("Data", workers=2), "trainer": CURRICULUM},
    "the same in persistent workers": {"data": own("Data", workers=2, persistent=True), "trainer": CURRICULUM},
    "the same beside a stream": {"data": own("Data", kind="beside a stream")},
    "a sampler's inner lists": {"data": own("Data", kind="buckets", workers=1)},
    "a sampler's long lists": {"data": own("Data", kind="buckets", total=5000)},
    "a stream's files": {"data": own("Data", kind="shards")},
    "a stream's many files": {"data": own("Data", kind="shards", total=5000)},
    "what the loaders are made from": {
        "data": own("Data", kind="growing"),
        "trainer": CURRICULUM | {"reload_dataloaders_every_n_epochs": 1},
    },
    "two ranks": {
        "model": own("Everything", learns=False),
        "data": own("Data"),
        "trainer": {"devices": 2, "max_epochs": 6},
    },
}
QUICK = [
    "the module",
    "optimizers, hooks and settings of its own",
    "a callback",
    "the same in workers",
    "a sampler's inner lists",
]


def fit_arguments(cli, **config):
    cli.add("keeping_state")
    return ["fit", "--config", write_config(cli.cwd, **config), "--checkpoint.every_steps", 1, "--run.dir"]


def resumed(cli, *arguments, kill="step:6", env=(), **config):
    fit = [*fit_arguments(cli, **config), "run"]
    cli(*fit, env={"KILL": kill, **dict(env)}).killed()
    return cli(*fit, *arguments, env=dict(env)).ok().out


def restored(out):
    return re.search(r"^restored +(.*)", out, re.MULTILINE)[1].split(", ")


@pytest.mark.parametrize("case", matrix(CASES, QUICK))
def test_state_is_restored_wherever_it_lives(cli, case):
    fit = fit_arguments(cli, **CASES[case])
    whole = cli(*fit, "whole").ok()
    kills = ("step:6", "epoch_end:1", "step:4", "step:9", "validation:2")
    outs = [cli(*fit, "killed", env={"KILL": kill}).killed().out for kill in kills]
    outs.append(cli(*fit, "killed").ok().out)
    assert {line for out in outs for line in remarks(out)} <= set(remarks(whole.out))
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


def test_what_configure_optimizers_sets_follows_a_longer_run(cli):
    assert remarks(resumed(cli, "--trainer.max_epochs", 4, model=own("Planning"))) == ["40 of 40"]


@pytest.mark.slow
def test_a_learned_tensor_that_ddp_does_not_average_is_pointed_out(cli):
    out = resumed(cli, model=own("Everything"), trainer={"devices": 2})
    assert "not be bit-exact: all ranks now have rank 0's optimizer state, also for tensors" in out


@pytest.mark.parametrize("files", [40, slow(5000)])
def test_a_checkpoint_does_not_grow_with_the_epochs(cli, files):
    fit = fit_arguments(cli, data=own("Data", kind="shards", total=files))
    for epochs in (2, 8):
        cli(*fit, epochs, "--trainer.max_epochs", epochs, "--checkpoint.every_steps", "null").ok()
    short, long = ((cli.cwd / f"{epochs}/checkpoints/last.ckpt").stat().st_size for epochs in (2, 8))
    assert long < 1.02 * short


@pytest.mark.parametrize(("kill", "seen"), [("step:14", 13), ("step:11", 10)])
def test_what_start_hooks_and_load_hooks_set_is_left_alone(cli, kill, seen):
    out = resumed(cli, kill=kill, model=own("Harmed"), env={"FROM_A_FILE": "nekot-a-si-siht"})
    assert remarks(out) == [f"found {seen} {seen} 2 {0.5**seen:.3g}"]
    assert {"self.rate", "self.seen", "self.progress"} <= {*restored(out)}
    assert b"this-is-a-token" not in (cli.cwd / "run/checkpoints/last.ckpt").read_bytes()


def test_a_changed_config_wins(cli):
    out = resumed(cli, "--model.rate", 3, "--run.accept_changes", "true", model=own("Harmed"))
    assert "found 5 5 2 3" in remarks(out)


def test_an_object_with_something_unsavable_is_left_alone_and_named(cli):
    out = resumed(cli, model=own("Unsavable"))
    unsaved, left, iterator = remarks(out)
    assert "self.reader.is_open" in left
    assert "bit-exact: self.reader.file, self.growing cannot be saved" in unsaved
    assert "bit-exact: self.numbers is an iterator" in iterator
    assert restored(out) == ["self.helper.count"]


@pytest.mark.slow
def test_large_buffers_and_caches_are_named_and_their_counters_left(cli):
    out = resumed(cli, model=own("Replaying"))
    unsaved, left = remarks(out)
    assert "bit-exact: self.rows, self.recent, self.points.cache cannot be saved" in unsaved
    assert left.endswith("left too: self.filled.")
    assert (cli.cwd / "run/checkpoints/last.ckpt").stat().st_size < 200_000


@pytest.mark.slow
def test_what_was_set_on_first_use_follows_a_longer_run_in_another_folder_or_is_named(cli):
    fit = fit_arguments(cli, model=own("Lazy"))
    cli(*fit, "run", "--trainer.max_epochs", 1).ok()
    (cli.cwd / "run").rename(cli.cwd / "moved")
    moved, derived, found = remarks(cli(*fit, "moved", "--trainer.max_epochs", 2).ok().out)
    assert "moved, so the path in self.folder is left" in moved
    assert "training set self.half before the config or the run's length changed" in derived
    assert found == "20 steps in moved, timed from this start"


def test_a_secret_is_not_saved(cli):
    out = resumed(cli, model=own("Confiding"), env={"API_TOKEN": "hunter2-hunter2"})
    assert [line for line in remarks(out) if "self.headers cannot be saved" in line]
    assert b"hunter2" not in (cli.cwd / "run/checkpoints/last.ckpt").read_bytes()


def test_a_branch_takes_over_numbers_and_no_text(cli):
    fit = fit_arguments(cli, model=own("Naming"))
    cli(*fit, "parent", env={"KILL": "step:6"}).killed()
    warning, found = remarks(cli(*fit, "branch", "--ckpt_path", "parent/checkpoints/last.ckpt").ok().out)
    assert "self.last_plot is left" in warning
    assert found == "found 5 ''"


@pytest.mark.parametrize("was_on", [False, slow(True)])
def test_with_attributes_off_they_are_only_named(cli, was_on):
    out = resumed(cli, "--checkpoint.attributes", "false", model=own("Naming"), checkpoint={"attributes": was_on})
    warning, found = remarks(out)
    assert "training changed self.seen, self.last_plot, and checkpoint.attributes is false" in warning
    assert found == "found 0 ''"
    assert ".png" not in repr(checkpoint(cli.cwd / "run")["pl_train"])
