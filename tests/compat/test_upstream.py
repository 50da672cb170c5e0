"""An upgrade of a library names each function that we depend on the inside of, and that it has changed."""

from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.trainer import call

from tests.compat import upstream


def test_no_function_that_we_override_or_copy_has_changed():
    assert upstream.changed() == [], upstream.__doc__


def test_a_changed_or_missing_function_is_named(monkeypatch):
    before = set(upstream.changed())
    monkeypatch.setattr(_FitLoop, "on_advance_end", _FitLoop.on_advance_start)
    monkeypatch.delattr(call, "_call_strategy_hook")
    assert set(upstream.changed()) - before == {
        "lightning.pytorch.loops.fit_loop:_FitLoop.on_advance_end",
        "lightning.pytorch.trainer.call:_call_strategy_hook",
    }


def test_comments_and_docstrings_are_no_change():
    source = 'def step(loss):\n    """Old."""\n    return loss * 2'
    assert upstream.fingerprint(source) == upstream.fingerprint(source.replace("Old", "New") + "  # twice")
    assert upstream.fingerprint(source) != upstream.fingerprint(source.replace("2", "3"))
