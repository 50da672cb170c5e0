import dataclasses
import subprocess
import sys

import pytest
import yaml
from helpers import write_config

import pl_train
from pl_train.cli import main
from pl_train.commands.help import COMMANDS
from pl_train.config import schema


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["fit", "--help"], ["init", "--help"]])
def test_help_and_version_import_nothing_heavy(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pl_train", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pl_train.cli" in imported and not imported & {"torch", "lightning", "jsonargparse", "numpy"}
    assert "pl-train" in result.stdout


def test_the_overview_lists_each_command(cli):
    out = cli().ok().out
    assert all(f"\n  {command} " in out for command in COMMANDS)
    assert cli("--version").ok().out == f"pl-train {pl_train.__version__}\n"
    cli("fti").refused("Did you mean 'fit'?")


@pytest.mark.parametrize("command", ["fit", "sweep", "export"])
def test_a_commands_help_fits_two_screens_and_names_every_key(cli, command):
    out = cli(command, "-h").ok().out
    assert len(out.splitlines()) <= 2 * 24 and max(map(len, out.splitlines())) <= 80
    listed = {name for line in out.splitlines() if line[:2] == "  " for name in line[2:].split("  ")[0].split(", ")}
    assert {*schema.LIGHTNING_KEYS, *(field.name for field in dataclasses.fields(schema.Settings))} <= listed
    assert "--KEY.help" in out and "quickstart" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--checkpoint.help"], ["--checkpoint.keep_best int  (default: 1)", "How many of the best"]),
        (["--params.help"], ["params.groups[].match str  (required)", "--params.layer_decay.rate"]),
        (["--trainer.help"], ["--trainer.max_steps int  (default: -1)", "bf16-mixed"]),
        (["--model.help", "toy.Net"], ["--model.width", "default: 16"]),
        (["--data.help", "--config", "config.yaml"], ["toy.Data", "--data.batch_size"]),
        (["--optimizer.help=SGD"], ["--optimizer.momentum"]),
        (["--lr_scheduler.help", "pl_train.WarmupCosine"], ["--lr_scheduler.warmup_steps", "--lr_scheduler.interval"]),
        (["--trainer.callbacks.help", "EarlyStopping"], ["--trainer.callbacks.patience"]),
    ],
)
def test_help_on_a_key(cli, arguments, words):
    write_config(cli.cwd)
    out = " ".join(cli("fit", *arguments).ok().out.split())
    assert [word for word in words if " ".join(word.split()) not in out] == []


def test_help_on_a_bare_name_means_torchs_class_beside_a_namesake(cli):
    def ask():
        import bitsandbytes  # noqa: F401

        return main(["fit", "--optimizer.help=SGD"])

    assert "--optimizer.fused" in cli.fork(ask).wait().ok().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--chekpoint.help"], "Did you mean 'checkpoint'?"),
        (["--model.help"], "needs a class"),
        (["--model.help", "toy.Nett"], "Did you mean 'Net'?"),
        (["--data.help", "toy.Net"], "not a subclass of LightningDataModule"),
        (["--optimizer.help", "Sgd"], "no class 'Sgd'"),
        (["--print_config=skip_all"], "not 'skip_all'"),
    ],
)
def test_wrong_requests_for_help(cli, arguments, words):
    cli("fit", *arguments).refused(words)


def test_each_printed_config_means_the_same_and_trains_nothing(cli):
    write_config(cli.cwd, checkpoint={"every_minutes": None}, ema=True)
    whole = cli("fit", "-c", "config.yaml", "--model.width=5", "--print_config").ok().out
    assert yaml.safe_load(whole)["model"]["init_args"]["width"] == 5
    printed = {}
    for flags in ("skip_null", "skip_default", "skip_null,skip_default"):
        out = cli("fit", "-c", "config.yaml", "--model.width=5", f"--print_config={flags}").ok().out
        (cli.cwd / "printed.yaml").write_text(out)
        assert cli("fit", "-c", "printed.yaml", "--print_config").ok().out == whole
        printed[flags] = yaml.safe_load(out)
    assert "max_time" not in printed["skip_null"]["trainer"] and "num_nodes" in printed["skip_null"]["trainer"]
    assert printed["skip_default"]["trainer"] == {"accelerator": "cpu", "max_epochs": 3, "log_every_n_steps": 2}
    assert "bad_steps" in printed["skip_default"]["model"]["init_args"]
    assert "bad_steps" not in printed["skip_null,skip_default"]["model"]["init_args"]
    assert not (cli.cwd / "runs").exists()


def test_completion_in_bash(cli):
    (cli.cwd / "completion.sh").write_text(cli("--print_completion", "bash").ok().out)
    write_config(cli.cwd)

    def offered(*words):
        script = """source completion.sh; COMP_WORDS=(pl-train "$@"); COMP_CWORD=$#
        $(complete -p pl-train | sed -E 's/.*-F ([^ ]+).*/\\1/'); printf '%s\\n' "${COMPREPLY[@]}" """
        done = subprocess.run(["bash", "-c", script, "bash", *words], cwd=cli.cwd, capture_output=True, text=True)
        return set(done.stdout.split())

    assert offered("s") == {"sweep"}
    assert offered("fit", "--checkpoint.every") == {"--checkpoint.every_steps", "--checkpoint.every_minutes"}
    assert offered("fit", "--trainer.precision", "bf16-") == {"bf16-mixed", "bf16-true"}
    assert offered("fit", "--wandb.mode", "o") == {"online", "offline"}
    assert offered("check", "--config", "conf") == {"config.yaml"}
    assert offered("sweep", "--gr") == {"--grid"}
    cli("--print_completion", "cmd").refused("bash")
