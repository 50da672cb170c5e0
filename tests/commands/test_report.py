import html
import json
import os
import re
import shutil
import subprocess
import sys

import matplotlib
import pytest
import yaml
from filelock import FileLock
from helpers import PROGRAMS

from pl_train.commands.report import report
from pl_train.errors import ConfigError
from pl_train.runtime.run_dir import RunDir

AWKWARD = r"""$\a$ [red]:smile: "'></script><img src=x>""" + "\x1b[2J\n"
AWKWARD_SHOWN = r"""$\a$ [red]:smile: "'></script><img src=x>\x1b[2J\n"""


@pytest.fixture(autouse=True)
def plain_pipe(monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def make_run(folder, config=None, rows=None, value=1.0, metric="val_loss", mode="min", **summary):
    folder.mkdir(parents=True)
    config = {"seed_everything": 1} | (config or {})
    config["run"] = config.get("run", {}) | {"dir": str(folder)}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if rows is None:
        rows = [{"step": step, "train_loss": 1 / step, metric: value + 1 / step} for step in (10, 20)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    best = {"metric": metric, "mode": mode, "value": value, "step": 20}
    usual = {"format": 1, "status": "finished", "step": 20, "best": best, "timings": {"steps_per_second": 12.345}}
    (folder / "summary.json").write_text(json.dumps(usual | summary))
    return folder


def table(capsys, *folders, out=None):
    """The first table's rows, by run name."""
    report(folders, out)
    header, *rows = (re.split(r" {2,}", line.strip()) for line in capsys.readouterr().out.split("\n\n")[1].splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def of_class(path, /, **init_args):
    return {"class_path": path, "init_args": init_args}


def test_the_table_shows_results_and_only_the_settings_that_differ(tmp_path, capsys):
    for name, width, optimizer, lr, value in [("a", 64, "Adam", 10**-3.5, 0.5), ("b", 128, "SGD", 0.1, 0.25)]:
        config = {
            "model": of_class("model.Net", width=width, depth=2, lr=1, fill=float("nan")),
            "data": of_class("model.Data", path=f"${{oc.env:{name}}}"),
            "optimizer": of_class(f"torch.optim.{optimizer}", lr=lr),
            "trainer": {"callbacks": [of_class("EarlyStopping", patience=width)]},
            "zero": {"stage": 2} if name == "a" else None,
        }
        make_run(tmp_path / name, config, value=value)
    rows = table(capsys, tmp_path)
    assert list(rows) == ["b", "a"]
    assert rows["a"] == {
        **{"status": "finished", "step": "20", "best val_loss": "0.5", "steps/s": "12.3"},
        **{"width": "64", "data.path": "${oc.env:a}", "optimizer": "Adam", "optimizer.lr": "0.0003162"},
        **{"patience": "64", "zero.stage": "2"},
    }
    assert rows["b"]["zero.stage"] == "-"


def test_shortening_hides_no_difference(tmp_path, capsys):
    make_run(tmp_path / "a", {"model": of_class("old.Net", beta=0.99999, size=1)})
    make_run(tmp_path / "b", {"model": of_class("new.Net", beta=0.999999, size="1")})
    rows = table(capsys, tmp_path)
    assert [rows["b"][name] for name in ("model", "beta", "size")] == ["new.Net", "0.999999", "'1'"]


def test_runs_are_ranked_only_on_a_shared_monitor(tmp_path, capsys):
    make_run(tmp_path / "run-1", best=None)
    make_run(tmp_path / "run-2", value=0.5, metric="acc", mode="max")
    make_run(tmp_path / "run-10", value=0.9, metric="acc", mode="max")
    assert list(table(capsys, tmp_path)) == ["run-10", "run-2", "run-1"]
    make_run(tmp_path / "run-3", value=2)
    ranked = [(name, row["best"]) for name, row in table(capsys, tmp_path).items()]
    assert ranked == [("run-1", "-"), ("run-2", "acc 0.5"), ("run-3", "val_loss 2"), ("run-10", "acc 0.9")]


def test_each_run_is_found_once(tmp_path, capsys):
    run = make_run(tmp_path / "sweep" / "z")
    make_run(run / "inside")
    make_run(tmp_path / ".venv" / "fixture")
    make_run(tmp_path / "other")
    (tmp_path / "sweep" / "latest").symlink_to(run)
    (tmp_path / "sweep" / "loop").symlink_to(tmp_path)
    (tmp_path / "config.yaml").write_text("a: 1")
    (tmp_path / "train.log").write_text("a project's own")
    (tmp_path / "sweep" / "summary.json").write_text('{"format": "csv"}')
    assert list(table(capsys, tmp_path, run)) == ["other", "sweep/z"]
    assert list(table(capsys, run)) == ["z"]


def test_live_and_killed_runs_are_told_apart_and_left_untouched(tmp_path, capsys):
    runs = tmp_path / "runs"
    for name in ("live", "killed", "copied"):
        make_run(runs / name, status="running", step=10)
    (runs / "killed" / ".lock").write_text("123")
    with (runs / "killed" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 30, "train_lo')

    def state():
        return {path: (path.stat().st_size, path.stat().st_ctime_ns) for path in runs.rglob("*")}

    with FileLock(runs / "live" / ".lock"):
        before = state()
        rows = table(capsys, runs, out=tmp_path / "page.html")
        assert state() == before
    assert {name: row["status"] for name, row in rows.items()} == {
        "live": "running",
        "killed": "killed",
        "copied": "killed",
    }
    assert rows["killed"]["step"] == "20"
    with FileLock(runs / "killed" / ".lock", timeout=0):  # the report holds it no longer
        assert table(capsys, runs)["killed"]["status"] == "running"


def test_a_run_that_ends_while_it_is_read_is_not_called_killed(tmp_path, capsys, monkeypatch):
    run = make_run(tmp_path / "a", status="running")

    def finish(folder):
        folder.update_summary(status="finished")
        return False

    monkeypatch.setattr(RunDir, "may_be_running", finish)
    assert table(capsys, run)["a"]["status"] == "finished"


def test_damaged_runs_are_shown_as_such(tmp_path, capsys):
    make_run(tmp_path / "sound")
    (make_run(tmp_path / "torn", {"seed_everything": 2}) / "summary.json").write_text('{"format": 1, "sta')
    (make_run(tmp_path / "bad-yaml") / "config.yaml").write_text("a: [")
    (make_run(tmp_path / "cyclic") / "config.yaml").write_text("a: &a {b: *a}")
    (make_run(tmp_path / "odd", step="x", best={"value": "x"}, timings=[]) / "metrics.jsonl").write_bytes(b"\xff\0")
    make_run(tmp_path / "newer", format=2, metric="from_the_future")
    (make_run(tmp_path / "early") / "metrics.jsonl").unlink()
    (tmp_path / "early" / "summary.json").rename(tmp_path / "early" / ".lock")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "summary.json").write_text('{"format": 1, "status": "untrained"}')

    rows = table(capsys, tmp_path, out=tmp_path / "page.html")
    assert {name: list(row.values()) for name, row in rows.items()} == {
        "sound": ["finished", "20", "1", "12.3", "1"],
        "torn": ["damaged", "20", "-", "-", "2"],
        "early": ["damaged", "-", "-", "-", "1"],
        "bad-yaml": ["finished", "20", "1", "12.3", "?"],
        "cyclic": ["finished", "20", "1", "12.3", "?"],
        "odd": ["finished", "-", "-", "-", "1"],
        "newer": ["newer format", "-", "-", "-", "?"],
        "bare": ["untrained", "-", "-", "-", "?"],
    }
    page = (tmp_path / "page.html").read_text()
    assert "from_the_future" not in page
    report([tmp_path])
    printed = capsys.readouterr().out
    for note in ("torn: summary.json is missing", "bad-yaml: config.yaml is missing", "newer: it has format 2"):
        assert note in printed
        assert note in page


@pytest.mark.parametrize(("count", "tables"), [(1, 1), (4, 2), (30, 2)])
def test_many_settings_fit_80_columns_with_nothing_cut(tmp_path, capsys, monkeypatch, count, tables):
    monkeypatch.setenv("COLUMNS", "80")
    for name in "ab":
        make_run(tmp_path / name, {f"setting_{index}": f"{name}{index}_value" for index in range(count)})
    report([tmp_path])
    printed = capsys.readouterr().out
    assert printed.count("\n\n") == tables
    assert max(map(len, printed.splitlines()[1:])) <= 80
    assert all(f"{name}{index}_value" in printed for name in "ab" for index in range(count))


def test_users_text_stays_text_in_the_terminal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    make_run(tmp_path / "[red]\x1b[2J", {AWKWARD: 1, "run": {"tags": [AWKWARD]}}, metric=AWKWARD)
    make_run(tmp_path / "plain", metric=AWKWARD)
    row = table(capsys, tmp_path)[r"[red]\x1b[2J"]
    assert (row[f"best {AWKWARD_SHOWN}"], row[AWKWARD_SHOWN], row["tags"]) == ("1", "1", f"[{AWKWARD_SHOWN}]")


def test_it_needs_neither_torch_nor_a_unicode_terminal(tmp_path):
    make_run(tmp_path / "caf\xe9")
    script = PROGRAMS / "report_without_torch.py"
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert r"caf\xe9" in subprocess.check_output([sys.executable, script, tmp_path], env=env, text=True)


def test_bad_input_is_refused_and_nothing_is_written(tmp_path, capsys, monkeypatch):
    run = make_run(tmp_path / "a")
    (tmp_path / "empty").mkdir()
    mine = tmp_path / "index.html"
    mine.write_text("<!doctype html>mine")
    for folders, out, message in [
        ([run, tmp_path / "typo"], None, "typo is not a folder"),
        ([tmp_path / "empty"], None, "No runs found"),
        ([run], tmp_path / "typo" / "page.html", "Cannot write"),
        ([run], mine, "not a pl-train report"),
        ([run], tmp_path / "empty", "not a pl-train report"),
    ]:
        with pytest.raises(ConfigError, match=message):
            report(folders, out)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match=r"\[notebook\]"):
        report([run], tmp_path / "page.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "empty", "index.html"]
    assert mine.read_text() == "<!doctype html>mine"
    assert capsys.readouterr().out == ""


def test_a_page_is_replaced_and_the_users_plot_style_is_neither_used_nor_changed(tmp_path):
    out = tmp_path / "page.html"
    report([make_run(tmp_path / "first")], out)
    with matplotlib.rc_context({"axes.facecolor": "#123456"}):
        before = dict(matplotlib.rcParams.items())
        report([make_run(tmp_path / "second")], out)
        assert dict(matplotlib.rcParams.items()) == before
    assert ">second<" in out.read_text()
    assert "#123456" not in out.read_text()


def test_the_page_names_the_metrics_that_it_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr("pl_train.commands.report.page.MAX_PANELS", 2)
    run = make_run(tmp_path / "a", rows=[{"time/step": 1, "lr": 1, "train_loss": 1, "acc": 1}], metric="acc")
    report([run], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert re.findall("<figcaption>(.*?)<", page) == ["acc", "train_loss"]
    assert "Not drawn: lr, time/step." in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_works_in_a_browser(tmp_path):
    odd = "\"'><img src=x>"
    make_run(tmp_path / "best", {AWKWARD: AWKWARD}, value=0.1, metric=AWKWARD, step=1000)
    make_run(tmp_path / odd, value=0.2, metric=AWKWARD, step=900, status=odd)
    make_run(tmp_path / "worst", value=0.3, metric=AWKWARD, step=20_000)
    report([tmp_path], tmp_path / "page.html")
    shutil.copy(PROGRAMS / "report_driver.html", tmp_path / "driver.html")

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --enable-logging=stderr --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *flags.split(), offline, f"--user-data-dir={tmp_path / 'profile'}", tmp_path / "driver.html"]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    # Any other line is a script's error, or a request that the page's policy refused.
    (logged,) = (line for line in browser.stderr.splitlines() if ":CONSOLE" in line)
    assert "the driver has run" in logged
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", browser.stdout, re.S)[1]))

    assert seen["headings"] == ["run", "status", "step", f"best {AWKWARD_SHOWN}", "steps/s", AWKWARD_SHOWN]
    assert seen["cells"][:8] == ["best", "finished", "1,000", "0.1", "12.3", AWKWARD_SHOWN, odd, odd]
    assert seen["captions"] == [AWKWARD_SHOWN, "train_loss"]
    assert seen["foreign"] == 0
    assert seen["drawn"] == [odd, "best", "worst"]
    assert seen["picked"] == ["best"]
    assert seen["sorted"] == ["900", "1,000", "20,000"]
    assert seen["unticked"] == ["best", "worst"]
    assert seen["cleared"] == []
