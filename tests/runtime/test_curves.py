import io
import json
import math
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from helpers import PROGRAMS

from pl_train.errors import ConfigError
from pl_train.runtime.curves import curves_of, plot, sample_lines
from pl_train.runtime.run_dir import RunDir, parse_rows


def sampled(rows):
    return list(parse_rows(sample_lines(io.BytesIO("".join(json.dumps(row) + "\n" for row in rows).encode()))))


def panels(figure):
    figure.savefig(io.BytesIO(), format="png")
    return {axes.get_title("left"): axes for axes in figure.axes}


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def test_reading_passes_over_damage(tmp_path):
    assert RunDir(tmp_path).read_metrics() == []
    lines = [b'\xef\xbb\xbf{"step": 0}\r', b"", b"\0\0\xff", b"[1]", b"[" * 5000, b'{"step": 1, "a": null}', b'{"ste']
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    assert RunDir(tmp_path).read_metrics() == [{"step": 0}, {"step": 1, "a": None}]


def test_odd_rows_become_curves():
    rows = [
        {"step": 5, "epoch": 0, "a": 1},
        {"a": None, "note": "text"},
        {"step": 2, "a": 3},
        {"step": 7, "a": 10**400},
    ]
    curves = curves_of(rows)
    assert list(curves) == ["a"]
    np.testing.assert_equal(curves["a"], ([2, 5, 5, 7], [3, 1, math.nan, math.nan]))


def test_sampling_keeps_a_short_file_whole():
    rows = [{"step": step, "loss": step} for step in range(1000)]
    assert sampled(rows) == rows


def test_sampling_keeps_rare_rows_whatever_their_names():
    rows, rare = [], []
    for step in range(50_000):
        rows.append({"step": step, "loss": None if step == 31_234 else 1 / (step + 1)})
        if step % 997 == 0:
            rare += [{"step": step, "top1": 0.5}, {"step": step, "top5": 0.7}]
            rows += rare[-2:]
    sample = sampled(rows)
    assert [row for row in sample if "loss" not in row] == rare
    assert {"step": 31_234, "loss": None} in sample
    assert (sample[0], sample[-1]) == (rows[0], rows[-1])
    assert len(sample) < 1000
    assert np.diff(curves_of(sample)["loss"][0]).max() < 150


def test_sampling_does_not_alias_rows_that_alternate():
    curves = curves_of(sampled({"step": step, name: 0.5} for step in range(10_000, 30_000) for name in "ab"))
    assert 450 < len(curves["a"][0]) < 550
    assert 450 < len(curves["b"][0]) < 550


def test_related_metrics_share_a_panel_and_timings_are_left_out():
    names = ["lr/head", "lr/body", "time/step", "val_acc", "train_loss_step", "val_loss/dataloader_idx_1"]
    rows = [{"step": step, "epoch": 0} | dict.fromkeys(names, step + 1) for step in range(3)]
    drawn = panels(plot(rows))
    assert list(drawn) == ["loss", "val_acc", "lr"]
    assert legend(drawn["loss"]) == ["train_loss_step", "val_loss/dataloader_idx_1"]
    assert list(panels(plot(rows, ["time/step"]))) == ["time/step"]
    with pytest.raises(ConfigError, match="Did you mean 'val_acc'"):
        plot(rows, ["val_ac"])


def test_thinning_keeps_spikes_gaps_and_ends():
    values = {40_001: 9.0, 40_002: None, 70_003: -9.0}
    rows = [{"step": step, "loss": values.get(step, math.sin(step))} for step in range(100_003)]
    points = dict(plot(rows).axes[0].lines[0].get_xydata())
    assert len(points) < 1600
    assert (points[40_001], points[70_003], min(points), max(points)) == (9, -9, 0, 100_002)
    assert math.isnan(points[40_002])


def test_a_point_without_neighbours_gets_a_dot():
    rows = [{"step": step, "a": value} for step, value in enumerate([1, 2, None, 3, None])]
    line = plot(rows).axes[0].lines[0]
    assert (line.get_marker(), list(line.get_markevery())) == ("o", [False, False, False, True, False])


def test_a_wide_range_gets_a_log_axis_unless_it_would_lose_points():
    rows = [{"step": 0, "a": 1e6, "b": 1e6, "lr": 1e-9, "c": None}, {"step": 1, "a": 1, "b": 0, "lr": 1, "c": 1e308}]
    scales = {title: axes.get_yscale() for title, axes in panels(plot(rows)).items()}
    assert scales == {"a": "log", "b": "linear", "c": "linear", "lr": "linear"}


def test_names_stay_text():
    drawn = panels(plot([{"step": 0, r"_a$\oops$": 1, r"val__a$\oops$": 2, "\x1b[31m": 3}]))
    assert list(drawn) == [r"_a$\oops$", r"\x1b[31m"]
    assert legend(drawn[r"_a$\oops$"]) == [r"_a$\oops$", r"val__a$\oops$"]


def test_the_figure_says_what_it_does_not_show():
    assert [text.get_text() for text in plot([]).texts] == ["No metrics logged yet"]
    row = {f"layer_{number}": 1 for number in range(14)}
    figure = plot([row])
    assert len(figure.axes) == 12
    assert figure.get_supxlabel().startswith("2 more not shown")
    assert len(plot([row], list(row)).axes) == 14


def test_a_notebook_shows_the_figure_without_pyplot():
    script = PROGRAMS / "plot_without_pyplot.py"
    subprocess.run([sys.executable, script], check=True)


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, matplotlib.__name__, None)
    with pytest.raises(ConfigError, match=r"\[notebook\]"):
        plot([])
