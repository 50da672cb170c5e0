"""`report --metrics --over`: its figures are those that pandas computes from the runs' files."""

import csv
import itertools
import json
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas
import pytest
import yaml
from helpers import rows, summary, write_config

import pl_train
from pl_train.runtime import curves

OVER = ["--over", "seed_everything,data.size"]


@pytest.fixture(scope="module")
def swept(shared_cli):
    write_config(shared_cli.cwd, model={"lr": 0.2}, trainer={"max_epochs": 4}, data={"size": 12})
    grid = ["--grid", "seed_everything=range(2)", "--grid", "data.size=12,16", "--grid", "model.width=4,8"]
    shared_cli("sweep", "--config", "config.yaml", *grid, "--run.dir", "runs").ok()
    assert "Evaluated 8 of 8 runs." in shared_cli("test", "--config", "runs").ok().out
    return shared_cli.cwd


@pytest.fixture
def folder(cli, swept):
    return shutil.copytree(swept / "runs", cli.cwd / "runs")


def by_pandas(runs):
    records = []
    for run in runs:
        config, logged = yaml.safe_load((run / "config.yaml").read_text()), pandas.DataFrame(rows(run))
        best = logged.loc[logged["val_loss"].idxmin(), ["val_loss", "val_accuracy"]].to_dict()
        records.append(
            {"width": config["model"]["init_args"]["width"]} | best | json.loads((run / "eval/test.json").read_text())
        )
    table = pandas.DataFrame(records).groupby("width").agg(["mean", "std", "count"])
    return table.set_axis(["_".join(each) for each in table.columns], axis=1).reset_index(drop=True)


def test_the_figures_are_those_of_pandas_in_the_csv_and_the_frame(cli, folder):
    assert any(summary(run)["best"]["step"] < summary(run)["step"] for run in folder.iterdir())
    metrics, expected = "test_loss,val_loss,val_accuracy", by_pandas(folder.iterdir())
    for _ in range(2):  # it replaces its own file
        out = cli("report", "runs", "--metrics", metrics, *OVER, "--out", "r.csv").ok().out
    assert re.search(r"^width +test_loss +val_loss +val_accuracy +n\n +4 +(\S+ ± \S+ +){3}4\n +8 ", out, re.MULTILINE)
    frame = pl_train.report(folder, metrics.split(","), ["seed_everything", "data.init_args.size"])
    pandas.testing.assert_frame_equal(pandas.read_csv(cli.cwd / "r.csv"), frame)
    pandas.testing.assert_frame_equal(frame[expected.columns], expected, rtol=1e-12)
    assert list(frame["model.width"]) == [4, 8] and not frame[["failed", "unfinished", "unevaluated"]].any(axis=None)
    assert sorted(pl_train.report(folder)["best_value"]) == sorted(
        summary(run)["best"]["value"] for run in folder.iterdir()
    )


def test_failed_unfinished_and_unevaluated_runs_are_counted_apart(cli, folder):
    failed, killed, stale, good = sorted(folder.glob("*width=4"))
    for run, status in ((failed, "failed"), (killed, "running")):
        (run / "summary.json").write_text(json.dumps(summary(run) | {"status": status}))
    (stale / "eval/history.jsonl").unlink()
    cli("test", "--config", stale, "--weights.path", good).ok()
    # These leave the figure of the best checkpoint, on the run's own data, in the table.
    expected = json.loads((good / "eval/test.json").read_text())["test_loss"]
    cli("test", "--config", good, "--ckpt_path", "step:1").ok()
    cli("test", "--config", good, "--data.val_size", 3).ok()
    row = pl_train.report(folder, "test_loss,val_loss", "seed_everything,size").iloc[0]
    assert [*row[["failed", "unfinished", "unevaluated", "test_loss_count", "val_loss_count"]]] == [1, 1, 1, 1, 2]
    assert row["test_loss_mean"] == expected and np.isnan(row["test_loss_std"])
    out = cli("report", "runs", "--metrics", "test_loss", *OVER).ok().out
    assert f"{killed.name}: unfinished: its status is killed" in out
    assert f"{stale.name}: was tested only with other weights than its best" in out


def test_runs_that_are_not_what_their_config_says_are_kept_apart(cli):
    cli.add("tabled")
    write_config(cli.cwd, model={"class_path": "tabled.Fragile"}, trainer={"max_epochs": 2})

    def fit(seed, *flags, **env):
        return cli(
            "fit", "--config=config.yaml", f"--run.dir=runs/{seed}", f"--seed_everything={seed}", *flags, env=env
        )

    fit(0).ok()
    fit(1, "--run.debug=true").ok()
    assert fit(2, BREAKS=1).status == 1
    fit(3, "--model.lr=0.5", "--trainer.max_epochs=1").ok()
    fit(3, "--run.accept_changes=true").ok()
    table = (
        pl_train.report(cli.cwd / "runs", "val_loss", "seed_everything").fillna({"earlier": ""}).set_index("earlier")
    )
    assert table[["val_loss_count", "failed", "unfinished"]].T.to_dict("list") == {
        "": [1, 1, 1],
        "model.lr=0.5 until step 10": [1, 0, 0],
    }
    assert table["val_loss_mean"][""] == summary(cli.cwd / "runs/0")["best"]["value"]


def test_model_objects_whose_settings_are_unknown_are_named(cli):
    cli.add("tabled")
    write_config(cli.cwd, trainer={"max_epochs": 1})

    def fit():
        sys.path.insert(0, ".")
        import tabled
        import toy

        for name, model in {"silent": tabled.Silent(), "telling": toy.Net()}.items():
            pl_train.Run("config.yaml", {"run.dir": f"runs/{name}"}, model=model).fit()

    cli.fork(fit).wait().ok()
    (note,) = [line for line in cli("report", "runs", "--metrics=val_loss").ok().out.splitlines() if "object" in line]
    assert note.startswith("silent: only the class of its model object is known")


def test_a_shortened_test_does_not_count_and_nor_does_that_of_a_run_that_was_replaced(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1, "limit_test_batches": 1.0})
    fit = ["fit", "--config", "config.yaml", "--run.dir", "run"]
    cli(*fit).ok()
    cli("test", "--config", "run").ok()
    whole = json.loads((cli.cwd / "run/eval/test.json").read_text())["test_loss"]
    for flag in ("--run.debug=true", "--trainer.limit_test_batches=1"):
        cli("test", "--config", "run", flag).ok()
        assert pl_train.report(cli.cwd / "run", "test_loss")["test_loss_mean"][0] == whole
    shutil.rmtree(cli.cwd / "run/checkpoints")
    (cli.cwd / "run/summary.json").unlink()
    cli(*fit, "--model.lr=0.1").ok()
    assert pl_train.report(cli.cwd / "run", "test_loss")["unevaluated"][0] == 1


@pytest.mark.parametrize("kill", [None, "step:14"])
def test_the_figures_are_the_best_checkpoints_however_they_are_logged(cli, kill):
    cli.add("tabled")
    write_config(
        cli.cwd, model={"class_path": "tabled.ByEpoch"}, trainer={"max_epochs": 4}, checkpoint={"every_steps": 3}
    )
    fit = ["fit", "--config", "config.yaml", "--run.dir", "run"]
    if kill:
        cli(*fit, env={"KILL": kill}).killed()
    cli(*fit).ok()
    row = pl_train.report(cli.cwd / "run", "val_loss,val_epoch,train_epoch").iloc[0]
    assert [row[f"{name}_mean"] for name in ("val_loss", "val_epoch", "train_epoch")] == [0.5, 1, 1]
    assert "rare" not in summary(cli.cwd / "run")["metrics_at_best"]  # which is of other weights


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--metrics test_los", "Did you mean 'test_loss'"),
        ("--over seed", "no run's config sets seed"),
        ("--over class_path", "may be data.class_path or model.class_path"),
        ("--over seed_everything --out toy.py", "not a pl-train report"),
    ],
)
def test_what_is_refused(cli, folder, flags, words):
    cli("report", "runs", *flags.split()).refused(words)


def test_a_name_that_both_stages_log_must_be_told_apart(cli, folder):
    for path in folder.glob("*/eval/history.jsonl"):
        path.write_text(path.read_text().replace("test_loss", "val_loss"))
    cli("report", "runs", "--metrics", "val_loss").refused("val:val_loss or test:val_loss")
    frame, expected = pl_train.report(folder, "test:val_loss", OVER[1]), by_pandas(folder.iterdir())
    assert list(frame["test:val_loss_mean"]) == pytest.approx(list(expected["test_loss_mean"]))


def test_it_needs_no_torch(cli, folder):
    code = "import sys, pl_train; pl_train.report('runs', 'val_loss', 'seed_everything', 'r.html')"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=cli.cwd, text=True) == "False\n"
    assert (cli.cwd / "r.html").read_text().count('<g data-run="3"') >= 2  # a line and its band


def with_texts(folder, texts):
    for run, text in zip(sorted(folder.iterdir()), texts, strict=True):
        config = yaml.safe_load((run / "config.yaml").read_text())
        config["model"]["init_args"] |= {"=note_1": text, "shift": -len(text)}
        (run / "config.yaml").write_text(yaml.safe_dump(config))


TEXTS = ["=cmd|' /C calc'!A0", "-1+2", "@SUM(A1)", 'a,b\n"c"']
TEXTS += [r"\input{/etc/hostname} 50% $x_1^2$ #&~", "[1]--*x*", "<b>|`é中😀", "\t+1"]


def test_users_text_stays_text_in_a_spreadsheet_and_in_markdown(cli, folder):
    with_texts(folder, TEXTS)
    for name in ("r.csv", "r.md", "r.md"):
        cli("report", "runs", *OVER, "--out", name).ok()
    with (cli.cwd / "r.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert {row["model.=note_1"] for row in table} >= {f"'{text}" for text in TEXTS[:3]} | {'a,b\\n"c"', "\\t+1"}
    assert sorted(int(row["model.shift"]) for row in table) == sorted(-len(text) for text in TEXTS)

    from markdown_it import MarkdownIt

    tokens = MarkdownIt().enable("table").parse((cli.cwd / "r.md").read_text())
    cells = [token.children for before, token in itertools.pairwise(tokens) if before.type == "td_open"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert {"".join(child.content for child in cell) for cell in cells} >= set(map(curves.printable, TEXTS))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("seed", range(2))
def test_the_tex_compiles_alone_and_inside_a_paper(cli, folder, seed):
    draw, alphabet = random.Random(seed), [*map(chr, range(32, 127)), "é", "ř", "中", "\n", "^^", "--"]
    with_texts(folder, ["".join(draw.choices(alphabet, k=40)) for _ in TEXTS] if seed else TEXTS)
    cli("report", "runs", *(OVER if seed else []), "--out", "table.tex").ok()
    (cli.cwd / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\typeout{AFTER}\end{document}"
    )
    for name in ("table", "paper"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", f"{name}.tex"]
        done = subprocess.run(command, cwd=cli.cwd, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0 and (cli.cwd / f"{name}.pdf").exists(), done.stdout
        assert ("AFTER" in done.stdout) == (name == "paper") and "(/etc/hostname" not in done.stdout


def test_a_band_covers_only_the_steps_that_all_runs_have():
    first, second = (np.array([0.0, 2, 4]), np.array([1.0, 3, 5])), (np.array([1.0, 2, 3]), np.array([4.0, 5, 8]))
    steps, mean, deviation = curves.mean_and_deviation([first, second])
    assert (list(steps), list(mean)) == ([1, 2, 3], [3, 4, 6])
    assert deviation == pytest.approx(np.array([2, 2, 4]) / 2**0.5)
