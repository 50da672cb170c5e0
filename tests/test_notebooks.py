"""In one real kernel, since starting it and importing Lightning takes most of the time."""

import ast
import os
import re
import shutil
import signal
from pathlib import Path

import nbformat
import pytest
from helpers import PROGRAMS, assert_same_run, summary, weights
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


class Kernel:
    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def run(self, source):
        """The outputs of one more cell."""
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def cell(self, name):
        return self.run((PROGRAMS / f"cell_{name}.py").read_text())

    def text(self, source):
        return "".join(each.get("text", "") for each in self.run(source))

    def value(self, expression):
        return ast.literal_eval(self.text(f"print(repr({expression}))"))

    def notebook(self, name, **replacements):
        outputs = []
        for cell in nbformat.read(ROOT / "notebooks" / name, 4).cells:
            source = cell.source
            for variable, value in replacements.items():
                source = re.sub(rf"^{variable} = .*", f"{variable} = {value}", source, flags=re.MULTILINE)
            outputs += self.run(source) if cell.cell_type == "code" else []
        # Importing Lightning makes tqdm ask for ipywidgets.
        assert [each.text for each in outputs if each.get("name") == "stderr" and "IProgress" not in each.text] == []
        return outputs


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    # With no folders to search, the only kernel is ipykernel's own, which runs sys.executable.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(nbformat.v4.new_notebook(), manager, timeout=600, startup_timeout=600)
    client.reset_execution_trackers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        with client.setup_kernel(cwd=str(folder), cleanup_kc=True):
            yield Kernel(client, folder)


@pytest.fixture
def kernel(started):
    started.run("%reset -f")
    shutil.rmtree(started.folder / "runs", ignore_errors=True)
    return started


@pytest.fixture
def toy(kernel):
    """A kernel in whose cells tests/toy.py's classes were defined."""
    kernel.run((ROOT / "tests" / "toy.py").read_text())
    kernel.cell("config")
    return kernel


def shown(outputs, kind):
    return [each.data[kind] for each in outputs if kind in each.get("data", {})]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_quickstart(kernel):
    outputs = kernel.notebook("quickstart.ipynb")
    (run,) = (kernel.folder / "runs" / "wave").iterdir()
    losses = kernel.value("run.metrics.val_loss.dropna().tolist()")
    assert len(losses) == 12 and summary(run)["status"] == "finished"
    assert min(losses) < min(0.1, losses[3] / 2)
    assert kernel.value("run.validate({'run.quiet': True})")["val_loss"] == pytest.approx(min(losses))
    assert len(shown(outputs, "image/png")) == 3
    assert any("finished" in each and "val_loss" in each for each in shown(outputs, "text/html"))


@pytest.mark.slow
def test_eight_bit(kernel):
    outputs = kernel.notebook("eight_bit.ipynb", STEPS=15)
    full, small = kernel.value("comparison.to_dict()").values()
    assert small["optimizer state, MB"] < 0.35 * full["optimizer state, MB"]
    assert small["best val_loss"] == pytest.approx(full["best val_loss"], abs=0.05)
    assert small["best val_loss"] != full["best val_loss"]
    assert len(shown(outputs, "image/png")) == 3


def test_curves_are_redrawn_in_place_while_it_trains(toy, monkeypatch):
    messages, process = [], toy.client.process_message
    monkeypatch.setattr(
        toy.client, "process_message", lambda each, *rest: (messages.append(each), process(each, *rest))
    )
    outputs = toy.cell("redraw_always")
    pictures = [each["content"]["data"]["image/png"] for each in messages if each["msg_type"].startswith("update")]
    assert len(set(pictures)) > 1
    assert shown(outputs, "image/png") == pictures[-1:]


def test_a_cell_run_again_starts_a_new_run_unless_it_names_its_directory(toy):
    for _ in range(2):
        toy.run("run = pl_train.Run(config).fit()")
    assert_same_run(*(toy.folder / "runs" / "run").iterdir())
    assert "is finished" in toy.text("run.fit()")

    cell = "model = Net(); run = pl_train.Run(config, {'run.dir': 'runs/named'}, model=model).fit()"
    first, second = toy.text(cell), toy.text(cell)
    assert ["finished    20 steps" in text for text in (first, second)] == [True, False]
    assert ["is finished" in text for text in (first, second)] == [False, True]
    # The cell has made a new model, which must not be left untrained.
    assert toy.value("model.head.bias.tolist()") == weights(toy.folder / "runs" / "named")["head.bias"].tolist()


def test_a_class_that_is_defined_again_is_the_one_that_trains(toy):
    toy.run("pl_train.Run(config, {'trainer.max_steps': 1}).fit()")
    toy.cell("redefine")
    toy.run("run = pl_train.Run(config, {'trainer.max_steps': 1, 'model.depth': 5}).fit()")
    assert toy.value("run.model.head.in_features") == 5


def test_two_ranks_with_an_object_and_a_class_path_from_a_cell(toy):
    # One run for both, as each new rank takes seconds to import Lightning.
    toy.run("model, two = Net(), {'trainer.devices': 2, 'data': '__main__.Data', 'run.dir': 'runs/two'}")
    assert "2 x cpu" in toy.text("pl_train.Run(config, two, model=model).fit()")
    run = toy.folder / "runs" / "two"
    assert summary(run)["step"] == 10  # one rank alone takes 20
    assert toy.value("model.head.bias.tolist()") == weights(run)["head.bias"].tolist()


def test_an_interrupt_saves_and_returns_and_fit_goes_on_to_the_same_weights(toy, monkeypatch):
    toy.cell("waits")
    process = toy.client.process_message

    def interrupt_when_told(message, *rest):
        if "waiting for the interrupt" in message["content"].get("text", ""):
            os.killpg(toy.client.km.provisioner.pgid, signal.SIGINT)  # what Jupyter's stop button does
            (toy.folder / "wait").unlink()
        return process(message, *rest)

    monkeypatch.setattr(toy.client, "process_message", interrupt_when_told)
    (toy.folder / "wait").touch()
    text = toy.text("run.fit(); print('back in the cell')")
    assert "saved at step 13" in text and "back in the cell" in text
    assert summary(toy.folder / "runs" / "parts")["status"] == "interrupted"
    toy.run("run.fit()")
    assert_same_run(toy.folder / "runs" / "whole", toy.folder / "runs" / "parts")
