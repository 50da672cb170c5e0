import importlib
import sys


def test_the_tasks_import_without_any_extra(monkeypatch):
    for name in list(sys.modules):
        if name.startswith("pl_train.tasks"):
            monkeypatch.delitem(sys.modules, name)
        elif name.partition(".")[0] in {"transformers", "peft", "PIL", "sklearn"}:
            monkeypatch.setitem(sys.modules, name, None)
    for name in ("transformers", "peft", "PIL", "sklearn"):
        monkeypatch.setitem(sys.modules, name, None)
    # Importing binds the new package on its parent; this puts back the one that other tests hold.
    monkeypatch.setattr(importlib.import_module("pl_train"), "tasks", None, raising=False)
    assert importlib.import_module("pl_train.tasks").CharGPT().context == 64
