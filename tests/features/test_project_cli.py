"""The key `cli`: a project's own LightningCLI gives the weights that it gives without pl-train."""

import csv
import json
import os
import pkgutil
import subprocess
import sys

import pytest
import torch
import yaml
from helpers import (
    PROGRAMS,
    assert_same_run,
    assert_same_weights,
    matrix,
    remarks,
    rows,
    slow,
    snapshot,
    summary,
    weights,
)

import pl_train

TRAINER = {"accelerator": "cpu", "max_epochs": 3, "log_every_n_steps": 2, "enable_progress_bar": False}
NET, DATA = {"class_path": "Net", "init_args": {"width": 8}}, {"class_path": "Data", "init_args": {"size": 32}}
ADAM = {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.05, "betas": [0.8, 0.9]}}  # ASGD takes its lr
# For each entry point in tests/models/project.py: its config, and its flags.
FORMS = {
    "fixed": ({"model": {"width": 8}, "data": {"batch_size": 5}}, "--model.lr 0.1"),
    "subclasses": ({"model": {"init_args": {"width": 8}}, "data": DATA, "optimizer": ADAM}, "--optimizer ASGD"),
    "defaults": ({"model": {"width": 8}}, "--trainer.callbacks+=Shrink --trainer.callbacks.factor 0.5"),
    "Linked": ({"data": {"batch_size": 8}}, "--clip 2"),
    "Added": ({"checkpoint": {"filename": "kept"}, "shrink": {"factor": 0.9}}, "--double-lr -r abc --scales 0.1 0.2"),
    "resolvers": ({"model": NET, "data": {"class_path": "Data", "init_args": {"size": "${half:64}"}}}, ""),
    "OwnOptimizers": ({"sgd": {"lr": 0.1}, "lr_scheduler": {"gamma": 0.9}}, ""),
    "LinkedOptimizer": ({"optimizer": {"lr": 0.003}}, ""),
    "Hooks": ({}, ""),
    "Tuned": ({}, ""),
    "trainer_subclass": ({}, "--trainer.clip 0.02"),
    "trainer_function": ({}, ""),
    "not_run": ({"model": {"width": 8}}, ""),
    "own_arguments": ({"model": {"lr": 0.05}}, ""),
    "own_flags": ({}, "--shrink 0.5"),
    "own_parser": ({"model": {"width": "$WIDTH"}}, ""),
}


@pytest.fixture
def project(cli):
    cli.add("project")
    (cli.cwd / "fit.yaml").write_text("model: {lr: 0.05}\ntrainer: {callbacks: [{class_path: project.Shrink}]}")
    write(cli)
    return cli


def write(cli, /, **values):
    (cli.cwd / "config.yaml").write_text(yaml.safe_dump(values | {"trainer": TRAINER | values.get("trainer", {})}))


def stock(cli, name, *arguments):
    """The weights that the project's own CLI trains. Its ranks are forked, which changes no arithmetic."""

    def fit():
        sys.path.insert(0, ".")
        sys.argv = ["project", "fit", *map(str, arguments), "--trainer.callbacks+=project.KeepWeights"]
        pkgutil.resolve_name(name)()

    cli.fork(fit, env={"GLOO_SOCKET_IFNAME": "lo"}).wait().ok()
    return torch.load(cli.cwd / "stock.pt")


def fit(cli, form, *flags, **options):
    entry = ["--cli", f"project:{form}", "--config", "config.yaml"]
    return cli("fit", *entry, "--pl_train.run.dir", "run", *flags, **options)


def stored(cli, run="run"):
    return yaml.safe_load((cli.cwd / run / "config.yaml").read_text())


@pytest.mark.parametrize("form", matrix(FORMS, quick=["defaults", "Linked", "Added", "Hooks"]))
def test_a_killed_run_resumes_by_its_directory_to_the_projects_own_weights(project, form):
    write(project, **FORMS[form][0])
    flags = FORMS[form][1].split()
    kill = {"KILL": "step:27" if form == "Tuned" else "step:12"}
    fit(project, form, *flags, "--pl_train.checkpoint.every_steps", 3, env=kill).killed()
    assert "resuming" in project("fit", "--config", "run").ok().out
    assert_same_weights(weights(project.cwd / "run"), stock(project, f"project:{form}", "-c", "config.yaml", *flags))
    assert "is finished" in fit(project, form, *flags).ok().out
    project("validate", "--config", "run").ok()


@pytest.mark.parametrize("form", [form for form in FORMS if form != "Tuned"])
@pytest.mark.slow
def test_two_ranks_give_the_projects_own_weights_after_a_kill(project, form):
    write(project, **FORMS[form][0])
    flags = [*FORMS[form][1].split(), "--trainer.devices", 2]
    fit(project, form, *flags, "--pl_train.checkpoint.every_steps", 2, env={"KILL": "step:6"}).killed()
    project("fit", "--config", "run").ok()
    # Ranks that are forked anew for each call of the Trainer would not share what a hook does between the calls.
    program = f"import project; project.{form}()"
    (project.cwd / "main.py").write_text(program)
    run_script(project, "main.py", "-c", "config.yaml", *flags, "--trainer.callbacks+=project.KeepWeights")
    assert_same_weights(weights(project.cwd / "run"), torch.load(project.cwd / "stock.pt"))


def run_script(cli, script, *arguments):
    command = [sys.executable, script, "fit", *map(str, arguments)]
    env = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    cli.fork(lambda: os.execv(sys.executable, command), env=env).wait().ok()


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_script_runs_once_on_each_rank_as_main_and_only_up_to_the_call(project, devices):
    write(project, model="InScript", trainer={"devices": devices, "callbacks": ["KeepWeights"]})
    project.cold("fit", "--cli", "project.py", "-c", "config.yaml", "--run.dir=run", "--evaluation.test_after_fit").ok()
    assert (project.cwd / "script runs").read_text() == "." * (1 + 2 * (devices - 1))  # the test starts ranks again
    assert not (project.cwd / "after the call").exists()
    assert (stored(project)["cli"], stored(project)["seed_everything"]) == ("project.py", 9)
    run_script(project, "project.py", "-c", "config.yaml")
    assert_same_weights(weights(project.cwd / "run"), torch.load(project.cwd / "stock.pt"))


def test_run_leaves_the_process_as_it_was_and_repeats_itself(project):
    def notebook():
        before = dict(os.environ), sys.modules["__main__"], list(sys.argv)
        for name in "ab":
            pl_train.Run("config.yaml", {"cli": "project:defaults", "run.dir": name}).fit().validate()
        run = pl_train.Run("b")
        assert type(run.model).__name__ == "Net" and "project:defaults" in repr(run)
        (shrink, _) = (each for each in run.fit({"trainer.max_epochs": 4}).trainer.callbacks if hasattr(each, "factor"))
        assert shrink.epochs == 4
        assert before == (dict(os.environ), sys.modules["__main__"], sys.argv)
        with pytest.raises(pl_train.ConfigError, match="takes no model="):
            pl_train.Run("b", model=run.model)

    project.fork(notebook).wait().ok()
    assert rows(project.cwd / "a") == rows(project.cwd / "b")[: len(rows(project.cwd / "a"))]
    assert len(list((project.cwd / "logs").rglob("metrics.csv"))) == 4  # each run's, and each validation's


def test_a_linked_value_is_written_once_and_linked_again(project):
    write(project, model={"batch_size": 3}, data={"batch_size": 8})
    assert remarks(fit(project, "Linked").ok().out) == [
        "project:Linked links model.batch_size, so the config's value is not used."
    ]
    assert stored(project)["model"] == {"lr": 0.01} and "gradient_clip_val" not in stored(project)["trainer"]
    project("fit", "--config", "run", "--run.dir", "other", "--data.size", 20).ok()
    assert weights(project.cwd / "other")["head.weight"].shape == (4, 4)
    project("fit", "--config", "run", "--model.batch_size", 2).refused("must be given via", "data.batch_size")
    project("fit", "--config", "run", "--data.batch_size", 2).refused("data.batch_size: 8 -> 2")


def test_a_key_that_the_project_defines_is_the_projects(project):
    write(project, checkpoint={"filename": "kept"}, run="ab", pl_train={"checkpoint": {"keep_best": 2}})
    assert "checkpoint, run: its own" in fit(project, "Added").ok().out
    config = stored(project)
    assert (config["run"], config["checkpoint"]["filename"], config["pl_train"]["run"]["dir"]) == ("ab", "kept", "run")
    assert len(list((project.cwd / "run/checkpoints").glob("step-*"))) == 2
    assert len(list((project.cwd / "x").rglob("kept.ckpt"))) == 1
    project("fit", "-c", "run", "--pl_train.checkpoint.every_steps", 9, "--trainer.max_epochs", 4).quiet()
    project("fit", "-c", "run", "--run", "abc").refused("run: ab -> abc")
    project("fit", "-c", "run", "--checkpoint.every_steps", 9).refused("unknown key checkpoint.every_steps")
    project("fit", "-c", "run", "--pl_train.checkpoint.every_step", 9).refused("'every_steps'")
    project("fit", "-c", "run", "--pl_train.model.width", 9).refused("unknown key pl_train.model")


@pytest.mark.slow
def test_every_command_knows_the_runs_cli(project):
    fit(project, "Added").ok()
    for command in (["test"], ["predict"], ["export", "--out", "model.safetensors"], ["fit", "--print_config"]):
        project(*command, "--config", "run").ok()
    assert len((project.cwd / "run/eval/predictions.jsonl").read_text().splitlines()) == 13
    swept = project("sweep", "--config", "run", "--pl_train.run.dir", "grid", "--grid", "double_lr=true,false").ok()
    project("sweep", "--config", "run", "--pl_train.run.dir", "names", "--grid", "run=ab").ok()
    assert stored(project, "names/run=ab")["run"] == "ab"
    assert "double_lr" in swept.out.splitlines()[-3]
    assert_same_run(project.cwd / "grid/double_lr=false", project.cwd / "run")


@pytest.mark.slow
def test_check_redirects_what_the_cli_has_made_in_code(project):
    before = snapshot(project.cwd)
    result = project("check", "--cli", "project:writing", "--config", "config.yaml").ok()
    assert "exact" in result.out and snapshot(project.cwd) == before


def test_the_hook_after_fit_runs_again_if_it_was_cut_short(project):
    fit(project, "Hooks", env={"KILL": "after_fit:1"}).killed()
    assert sum(line.startswith("tested") for line in fit(project, "Hooks").ok().out.splitlines()) == 1
    assert (summary(project.cwd / "run")["status"], summary(project.cwd / "run")["step"]) == ("finished", 20)


def test_training_longer_keeps_the_row_of_a_test_after_fit(project):
    for epochs in (1, 2):
        fit(project, "Hooks", "--trainer.max_epochs", epochs).ok()
    with (project.cwd / "lightning_logs/version_0/metrics.csv").open() as file:
        assert sum(bool(row["test_loss"]) for row in csv.DictReader(file)) == 2


def test_a_hook_may_choose_the_checkpoint(project):
    stock(project, "project:fixed", "-c", "config.yaml", "--trainer.max_epochs", 1)
    (chosen,) = project.cwd.glob("lightning_logs/*/checkpoints/*")
    assert f"Add `--ckpt_path {chosen}`" in fit(project, "ChoosesLate", env={"CHOSEN": chosen}).out
    assert "from step 10," in fit(project, "ChoosesCheckpoint", env={"CHOSEN": chosen}).ok().out
    assert "from step 30," in project("fit", "-c", "run", "--trainer.max_epochs=4", env={"CHOSEN": chosen}).ok().out


def test_what_stock_saved_runs_with_its_checkpoint(project):
    stock(project, "project:Linked", "-c", "config.yaml", "--model.lr", 0.08, "--trainer.max_epochs", 1)
    saved = project.cwd / "lightning_logs/version_0"
    flags = ["--cli", "project:Linked", "--ckpt_path", next(saved.glob("checkpoints/*"))]
    project("fit", *flags, "-c", saved / "config.yaml", "--trainer.max_epochs", 2, "--run.dir", "run").ok()
    assert summary(project.cwd / "run")["step"] == 20
    # Without a config the checkpoint's hyperparameters count, and with one the config's.
    for more, rate in ([], 0.08), (["--model.lr", 0.3], 0.3):
        assert yaml.safe_load(project("test", *flags, *more, "--print_config").ok().out)["model"]["lr"] == rate


def test_the_config_is_saved_as_the_project_does_without_secrets_or_loss(project):
    write(project, note="${oc.env:MY_TOKEN}")
    secret, text = {"MY_TOKEN": "s3cr3t-value"}, (project.cwd / "config.yaml").read_text()
    assert "uploads ${oc.env:MY_TOKEN}" in fit(project, "Noted", env=secret).ok().out
    assert "MY_TOKEN" in (project.cwd / "lightning_logs/version_0/config.yaml").read_text()
    assert [path for path, content in snapshot(project.cwd).items() if b"s3cr3t" in content] == []
    fit(project, "Noted", "--trainer.logger=false", "--trainer.max_epochs=4", env=secret).ok()
    assert (project.cwd / "config.yaml").read_text() == text
    assert "predicted 4" in project("predict", "--config", "run", env=secret).ok().out


@pytest.mark.parametrize(("mode", "note"), [("yaml", "${.seed_everything}"), ("omegaconf+", "5")])
def test_the_parsers_mode_holds(project, mode, note):
    write(project, note="${.seed_everything}", seed_everything=5)
    flags = ["--run.name", "seed ${seed_everything}"]
    assert f"uploads {note}\n" in fit(project, "Noted", *flags, env={"MODE": mode}).ok().out
    assert stored(project)["run"]["name"] == "seed 5"
    assert f"uploads {note}\n" in project("test", "--config", "run", env={"MODE": mode}).ok().out


def test_another_file_format_is_read_by_the_parsers_loader(project):
    (project.cwd / "config.toml").write_text("[model]\nwidth = 6\n[trainer]\nmax_steps = 1")
    printed = project("fit", "--cli", "project:toml", "--config", "config.toml", "--print_config").ok().out
    assert yaml.safe_load(printed)["model"]["width"] == 6


def test_the_cli_may_be_named_in_the_config_and_is_found_from_the_run(project):
    write(project, cli="project.py:fixed")
    project("fit", "--config", "config.yaml", "--run.dir", "runs/a").quiet()
    project("validate", "--config", "a", cwd=project.cwd / "runs").ok()
    assert "val_loss" in json.loads((project.cwd / "runs/a/eval/validate.json").read_text())


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("toy.py", ["toy.py never calls LightningCLI"]),
        ("project:no_cli", ["never calls LightningCLI"]),
        ("project:exits", ["exits (3)"]),
        ("project:fixd", ["'fixed'?"]),
        ("project:Shrink", ["neither a function nor a class"]),
        ("nothing.py", ["no script nothing.py"]),
        ("no.thing", ["no script or module"]),
        ("project:own_loop", ["trainer_class", "OwnLoop"]),
        ("project:bypassing", ["trainer_class", "super()"]),
        ("project:TwoDevices", ["--trainer.devices 2"]),
        ("project:moves", ["working directory"]),
    ],
)
def test_what_cannot_be_carried_is_refused_with_the_reason(project, entry, words):
    project("fit", "--cli", entry, "--config", "config.yaml").refused(*words)
    assert not (project.cwd / "runs").exists()


def test_a_scripts_own_flags_are_part_of_the_config(project):
    fit(project, "own_flags", "--shrink", 0.5).ok()
    assert stored(project)["cli"] == "project:own_flags --shrink 0.5"
    project("fit", "--config", "run", "--shrink", 0.7).refused("--shrink 0.5 -> project:own_flags --shrink 0.7")
    project("fit", "--config", "run", "--shrunk", 0.7).refused("unknown key shrunk")


def test_folders_named_by_the_time_stay_those_of_the_first_start(project):
    write(project, trainer={"default_root_dir": "out/${now:}"})
    fit(project, "stamped", env={"NOW": "monday", "KILL": "step:15"}).killed()
    fit(project, "stamped", env={"NOW": "tuesday"}).ok()
    assert [path.name for path in (project.cwd / "out").iterdir()] == ["monday"]


def test_an_appended_item_leaves_the_earlier_ones_as_they_were(project):
    (project.cwd / "conf").mkdir()
    (project.cwd / "conf/shrink.yaml").write_text("class_path: project.Shrink")
    (project.cwd / "conf/more.yaml").write_text("trainer: {callbacks: [shrink.yaml]}")
    flags = ["--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks.log_momentum=true"]
    flags += ["--trainer.logger+=CSVLogger", "--trainer.logger.save_dir=z"]
    (project.cwd / "fit.yaml").write_text(
        "trainer: {logger: {class_path: CSVLogger, init_args: {save_dir: y, name: a}}}"
    )
    printed = fit(project, "defaults", "-c", "conf/more.yaml", *flags, "--print_config").ok().out
    trainer = yaml.safe_load(printed)["trainer"]
    assert trainer["callbacks"][0]["class_path"] == "project.Shrink"
    assert [each["init_args"]["name"] for each in trainer["logger"]] == ["a", "lightning_logs"]


def test_a_second_fit_is_refused(project):
    result = fit(project, "TwoFits")
    assert result.status == 2 and "calls trainer.fit twice" in result.out, result.out


def test_a_with_block_around_the_call_is_pointed_out(project):
    (note,) = remarks(fit(project, "in_a_block").ok().out)
    assert note.startswith("The `with` block at project.py:")


@pytest.mark.parametrize(
    "values",
    [
        {"model": {"width": 8}},
        {"model": "InScript"},
        {"model": "project.Sized"},
        {"model": "toy.Net", "shrink": {}},
        {"model": "toy.Net", "seed_everything": "${half:4}"},
        {},
    ],
    ids=str,
)
def test_a_config_that_needs_a_cli_is_told_the_command(project, values):
    write(project, **values)
    project("test", "--config", "config.yaml").refused("pl-train test --cli project.py --config config.yaml")


def test_the_old_package_works_alone_and_mixed(cli):
    cli.add("old_package")
    write(cli, trainer={"callbacks": [{"class_path": "pytorch_lightning.callbacks.LearningRateMonitor"}]})
    run_script(cli, "old_package.py", "-c", "config.yaml")
    expected = torch.load(cli.cwd / "final.pt")
    (checkpoint,) = cli.cwd.glob("lightning_logs/*/checkpoints/*")
    for name, flags in {"a": ["--cli", "old_package.py"], "b": ["--model", "old_package.Net"]}.items():
        result = cli("fit", "-c", "config.yaml", *flags, "--run.dir", name, "--trainer.callbacks+=old_package.New")
        assert "mixed True" in result.ok().out
        assert_same_weights(weights(cli.cwd / name), expected)
    load = "import old_package; old_package.Net.load_from_checkpoint('a/checkpoints/last.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", load], cwd=cli.cwd, check=True)
    cli("export", "--cli", "old_package.py", "--ckpt_path", checkpoint, "--out", "model.safetensors").ok()


@pytest.mark.slow
def test_after_the_real_old_package_only_its_objects_are_refused(cli):
    cli.add("old_package")
    result = subprocess.run([sys.executable, PROGRAMS / "old_package_first.py"], cwd=cli.cwd, capture_output=True)
    assert result.returncode == 0 and b"put `import pl_train` first" in result.stdout, result.stderr
    assert summary(cli.cwd / "run")["status"] == "finished"
