import os

import pytest

from pl_train.runtime import files


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_text(tmp_path / "summary.json", "old")
    with pytest.raises(ZeroDivisionError), files.atomic_path(tmp_path / "summary.json") as partial:
        partial.write_text("half")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"summary.json": "old"}


def test_a_link_that_a_kill_has_left_is_not_written_through(tmp_path):
    (tmp_path / "last").write_text("kept")
    (tmp_path / "best.partial").hardlink_to(tmp_path / "last")
    files.write_text(tmp_path / "best", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"last": "kept", "best": "new"}


def test_the_file_is_on_disk_before_it_has_its_name_and_the_name_after(tmp_path, monkeypatch):
    synced, target = [], tmp_path / "last.ckpt"
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, target.exists())))
    files.write_text(target, "weights")
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
