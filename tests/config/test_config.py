import random

import pytest
import yaml
from helpers import remarks, snapshot, write_config

from pl_train import ConfigError
from pl_train.run import CommandRun


@pytest.fixture
def values(cli, tmp_path, monkeypatch):
    """The resolved config of some files, given as text, and flags."""
    from pl_train.config import flags

    cli.add("shapes")
    monkeypatch.chdir(tmp_path)

    def resolve(*texts, line="", **named):
        for name, text in named.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        configs, overrides = flags.split(line.split())
        return CommandRun([*(f"{number}.yaml" for number in range(len(texts))), *configs], overrides).config.values

    return resolve


def test_mappings_merge_and_lists_replace(values):
    merged = values(
        "model: {class_path: shapes.A, init_args: {options: {a: 1, b: {c: 2}}, sizes: [1, 2]}}",
        "model: {init_args: {options: {b: {d: 3}}, sizes: [3]}}",
    )["model"]["init_args"]
    assert (merged["options"], merged["sizes"]) == ({"a": 1, "b": {"c": 2, "d": 3}}, [3])


def test_a_changed_class_drops_the_old_arguments(values):
    first = "model: {class_path: shapes.A, init_args: {width: 9}}\n"
    first += "optimizer: {class_path: torch.optim.SGD, init_args: {lr: 3}}"
    merged = values(first, "model: shapes.B\noptimizer: SGD")
    assert merged["model"]["init_args"] == {"width": 2, "depth": 3}
    assert merged["optimizer"]["init_args"]["lr"] == 3


def test_flags_win_wherever_they_stand_and_interpolation_comes_last(values):
    first = 'model: {class_path: shapes.A, init_args: {width: 4}}\nrun: {dir: "runs/w${model.init_args.width}"}'
    merged = values(first, line="--model.width 6 --config later.yaml", later="model: {width: 5}")
    assert (merged["model"]["init_args"]["width"], merged["run"]["dir"]) == (6, "runs/w6")


def test_bases_are_weaker_and_relative_to_their_file(values, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/one.yaml").write_text("base: ../root.yaml\ntrainer: {max_steps: 2, max_epochs: 2}")
    text = "base: [deep/one.yaml, two.yaml]\ntrainer: {max_steps: 4}"
    trainer = values(text, root="trainer: {min_steps: 1, max_epochs: 1}", two="trainer: {max_steps: 3}")["trainer"]
    assert (trainer["min_steps"], trainer["max_epochs"], trainer["max_steps"]) == (1, 2, 4)


def test_a_recipe_is_a_base(values):
    assert values("base: gpt_small\ndata: {path: x.txt}")["trainer"]["max_steps"] == 2000


def test_flags_as_lightning_cli_takes_them(values):
    line = (
        "--model=shapes.A --model.name 007 --model.rate=1e-3 --model.options.k 2 --model.sizes [4,5] --run.name 1e3 "
        "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor loss --trainer.callbacks+=LearningRateMonitor "
        "--trainer.callbacks.log_momentum true --trainer.max_epochs null --bitsandbytes --bitsandbytes.linear=true"
    )
    merged = values("trainer: {max_epochs: 3}", line=line)
    assert merged["model"]["init_args"] == {
        "width": 1,
        "rate": 0.001,
        "name": "007",
        "options": {"k": 2},
        "sizes": [4, 5],
    }
    early, monitor = merged["trainer"]["callbacks"]
    assert (early["init_args"]["monitor"], monitor["init_args"]["log_momentum"]) == ("loss", True)
    assert (merged["run"]["name"], merged["trainer"]["max_epochs"]) == ("1e3", None)
    assert merged["bitsandbytes"] == {"optimizer": None, "embedding": None, "linear": True}


CLEAN = """# déjà vu
model:
  class_path: shapes.A
  init_args:
    rate: 0.001
    name: '2026-01-02'
    options: {eps: 0.00001}
"""


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3").replace("0.00001", "1E-5").replace("'", "").encode(),
        f"---\n{CLEAN}\n\ntrainer:\n...\n".encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "exponents and dates", "markers and an empty heading"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(values, saved):
    assert values(saved) == values(CLEAN)


def test_spaces_and_accents_in_a_name(cli):
    write_config(cli.cwd, "mon modèle.yml", trainer={"max_steps": 1})
    assert "pl-train fit --config 'runs/mon modèle/" in cli("fit", "--config", "mon modèle.yml").ok().out


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DOUBLING = "a0: xx\n" + "".join(f'a{n}: "${{a{n - 1}}}${{a{n - 1}}}"\n' for n in range(1, 60))
WRONG = {
    "trainer:\n  max_step: 3": ["0.yaml:2", "trainer.max_step", "'max_steps'"],
    "trianer: {}": ["0.yaml:1", "'trainer'"],
    "checkpoint: {keep_bets: 2}": ["0.yaml:1", "checkpoint.keep_bets", "'keep_best'"],
    "bitsandbytes: {optimiser: true}": ["bitsandbytes.optimiser", "'optimizer'"],
    "params: {groups: [{match: a, lrr: 1}]}": ["params.groups.0.lrr", "'lr'"],
    "model:\n  class_path: shapes.A\n  init_args: {widht: 3}": ["0.yaml:3", "model.init_args.widht", "'width'"],
    "trainer:\n  callbacks:\n  - class_path: EarlyStopping\n    init_args: {monitor: a, patince: 1}": [
        "0.yaml:4",
        "'patience'",
    ],
    "trainer: {callbacks: [EarlyStopping]}": ["trainer.callbacks", "monitor"],
    "optimizer: {class_path: AdamW, init_args: {lr: fast}}": ["optimizer.init_args.lr", "'fast'"],
    "trainer:\n  max_steps: 1\n  max_steps: 2": ["0.yaml:3", "trainer.max_steps is repeated", "0.yaml:2"],
    "trainer: {max_steps: many}": ["0.yaml:1", "trainer.max_steps", "expected int", "'many'"],
    "trainer: {precision: bf16-mix}": ["'bf16-mixed'?"],
    "trainer: 3": ["0.yaml:1", "trainer"],
    "ema: {decay: 2}": ["ema.decay must be"],
    "checkpoint: {every_steps: 0}": ["checkpoint.every_steps must be"],
    "checkpoint: {mode: lowest}": ["checkpoint.mode", "'min'"],
    "model: shapes.AA": ["0.yaml:1", "model.class_path", "'A'"],
    "model: shape.A": ["no module 'shape'", "'shapes'"],
    "model: torch.nn.Linear": ["0.yaml:1", "LightningModule"],
    "optimizer: Adamw": ["optimizer", "Adamw"],
    "base: 1.yml": ["0.yaml:1", "base", "'1.yml'"],
    "base: gpt_smal": ["'gpt_small'?"],
    "base: 0.yaml": ["cycle", "0.yaml -> 0.yaml"],
    'run: {name: "${trainer.max_step}"}\ntrainer: {max_steps: 1}': ["0.yaml:1", "run.name", "'trainer.max_steps'"],
    'run: {name: "${oc.env:NOT_SET_ANYWHERE}"}': ["run.name", "NOT_SET_ANYWHERE"],
    'run: {name: "${run.dir}", dir: "${run.name}"}': ["leads back to itself"],
    'run: {name: "${oops"}': ["run.name"],
    "trainer:\n\tmax_steps: 1": ["0.yaml:2", "not tabs"],
    "seed_everything:\N{NO-BREAK SPACE}1\n\ntrainer:": ["non-breaking space"],
    "```yaml\ntrainer:\n```": ["Remove the ```"],
    "- a\n- b": ["mapping"],
    "a: !!python/object/apply:os.getcwd []": ["not valid YAML"],
    "# é".encode("latin-1") + b"\na: 1": ["UTF-8"],
    "a: &a [*a]": ["its own anchor"],
    BOMB: ["limit of 50,000"],
    DOUBLING: ["limit of 1,000,000"],
    "[" * 100_000: ["limit of 50 levels"],
    "#" * 1_000_001: ["limit of 1,000,000 bytes"],
}


@pytest.mark.parametrize("text", WRONG, ids=lambda text: str(text)[:40])
def test_a_mistake_is_named_in_a_few_lines(values, text):
    with pytest.raises(ConfigError) as caught:
        values(text)
    message = str(caught.value)
    assert len(message.splitlines()) <= 12 and len(message) < 600, message
    assert [word for word in WRONG[text] if word not in message] == [], message


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--trainer.max_step", 1], "'max_steps'"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--model", "null"], "names no model"),
        (["--trainer.accelerator", "tpu"], "no such device"),
        (["--trainer.devices", "[0, 2]"], "no GPU here"),
        (["--trainer.num_nodes", 2], "torchrun"),
        (["--trainer.strategy", "dpp"], "'ddp'"),
        (["--trainer.val_check_interval", 99], "val_check_interval"),
        (["--ckpt_path", "nowhere.ckpt"], "nowhere.ckpt"),
        (["--optimizer", "Adam", "--optimizer.lr", -1], "Invalid learning rate"),
    ],
    ids=str,
)
def test_a_refused_command_writes_nothing(cli, flags, word):
    config = write_config(cli.cwd)
    before = snapshot(cli.cwd)
    cli("fit", "--config", config, *flags, env={"PYTHONDONTWRITEBYTECODE": 1}).refused(word)
    assert {path for path in snapshot(cli.cwd) if "__pycache__" not in path.parts} == set(before)
    assert not (cli.cwd / "runs").exists()


@pytest.mark.parametrize(("module", "name"), [("missing_import", "Net"), ("failing", "BadInit")])
def test_an_exception_in_the_users_code_keeps_its_traceback(cli, module, name):
    cli.add(module)
    result = cli("fit", "--model", f"{module}.{name}")
    assert result.status == 1 and f'{module}.py", line' in result.out, result.out


def test_text_for_an_argument_that_also_takes_a_function_is_kept(values):
    pruning = "{class_path: ModelPruning, init_args: {pruning_fn: l1_unstructured}}"
    (stored,) = values(f"trainer: {{callbacks: [{pruning}]}}")["trainer"]["callbacks"]
    assert stored["init_args"]["pruning_fn"] == "l1_unstructured"


def test_any_text_survives_config_yaml(values):
    draw = random.Random(0)
    pieces = ["${", "}", "\\", "1e3", "null", ": ", "#", "é", "'", '"', "\n", "a", "2026-01-02", " ", "true"]
    texts = ["".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(200)]
    config = CommandRun({"model": "shapes.A"}, ()).config
    written = config.to_yaml(config.values | {"run": config.values["run"] | {"tags": texts}})
    assert isinstance(yaml.safe_load(written), dict)
    assert values(written)["run"]["tags"] == texts


@pytest.mark.parametrize(("raised", "status"), [("KeyError", 1), ("ConfigError", 2)])
def test_what_a_data_modules_constructor_raises_comes_through(cli, raised, status):
    cli.add("failing")
    result = cli("fit", "--model", "toy.Net", "--data", f"failing.{raised}Data")
    assert result.status == status, result.out
    # Besides the frames of one traceback there is the message alone, with none of the parser's around it.
    said = [line for line in remarks(result.out) if not line.startswith(" ")]
    assert said == (
        ["Traceback (most recent call last):", "KeyError: 'no corpus'"] if status == 1 else ["pl-train: no corpus"]
    )
