"""The rules of docs/architecture.md, read from the source. Each check is also shown a fault that it must find."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

from pl_train import features
from pl_train.config import schema
from pl_train.features.bitsandbytes import swaps

PACKAGE = Path(__file__).parents[1] / "pl_train"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if "starter" not in path.parts
}
LAYERS = [
    ("tasks",),
    ("data",),
    ("__init__", "__main__", "cli"),
    ("commands",),
    ("run", "runner", "start", "execute", "trainer", "export", "failures", "timeline", "replay", "explain"),
    ("config",),
    ("features",),
    ("feature",),
    ("runtime",),
    ("compat",),
    ("hooks", "errors"),
]
LEVEL = {name: number for number, layer in enumerate(LAYERS) for name in layer}
FEATURES = {name.split(".")[1] for name in SOURCES if name.startswith("features.")} - {"__init__"}
PUBLIC_DESPITE_UNDERSCORE = {"_asdict", "_exit", "_replace", "_repr_html_", "_repr_png_"}


def nodes(source, *kinds):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


def imports(source):
    """Each imported name, with the path of its module."""
    names = [alias.name for node in nodes(source, ast.Import) for alias in node.names]
    return names + [f"{node.module}.{alias.name}" for node in nodes(source, ast.ImportFrom) for alias in node.names]


def own_imports(source):
    return [name.split(".")[1:] for name in imports(source) if name.startswith("pl_train.")]


def wrong_imports(sources):
    declared = {(kind.__module__.split(".")[2], other) for kind in features.callbacks() for other in kind.requires}
    wrong = []
    for name, source in sources.items():
        layer, *inner = name.split(".")
        for target, *rest in own_imports(source):
            is_feature = target == "features" and rest and rest[0] in FEATURES
            if LEVEL[target] < LEVEL[layer]:
                wrong.append(f"{name} imports {target}, which is above it")
            elif is_feature and layer == "features" and rest[0] != inner[0] and (inner[0], rest[0]) not in declared:
                wrong.append(f"{name} imports the feature {rest[0]} without declaring it")
            elif is_feature and layer not in ("features", "commands", "__init__"):
                wrong.append(f"{name} names the feature {rest[0]}")
    return wrong + [f"{one} and {other} require each other" for one, other in declared if (other, one) in declared]


def test_imports_point_down_and_features_declare_each_other():
    assert wrong_imports(SOURCES) == []


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("features.ema", "from pl_train.features.wandb import Wandb", "wandb without declaring it"),
        ("features.ema", "def f():\n    from pl_train.features import zero", "zero without declaring it"),
        ("features.guard.on_device", "import pl_train.features.speed.graphs", "speed without declaring it"),
        ("features.ema", "from pl_train.config.checked import Config", "config, which is above it"),
        ("runtime.rng", "from pl_train import feature", "feature, which is above it"),
        ("execute", "from pl_train.features.ema import Ema", "names the feature ema"),
        ("cli", "from pl_train.tasks import CharGPT", "tasks, which is above it"),
    ],
)
def test_a_wrong_import_is_found(name, source, complaint):
    (found,) = wrong_imports({name: source})
    assert found.endswith(complaint)


@pytest.mark.parametrize(
    "name", [name for name in SOURCES if re.match(r"(run|runner|start|execute|trainer|export)\b", name)]
)
def test_the_code_that_runs_a_command_reads_no_features_settings_but_run_and_cli(name):
    read = set(re.findall(r"settings\.(\w+)", SOURCES[name]))
    assert read & FEATURES <= {"run", "cli"}


def broken_constraints(order):
    names = [entry.rpartition(":")[2] for entry in order]
    pairs = [(kind.__name__, later) for kind in features.callbacks() for later in kind.before]
    return [(first, later) for first, later in pairs if names.index(first) > names.index(later)]


def test_the_order_meets_each_constraint():
    assert broken_constraints(features.ORDER) == []


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("FinalWeights", features.USER_CALLBACKS),
        ("Ema", "TrainableOnly"),
        ("EmbeddingSwap", "StartingWeights"),
        ("StartingWeights", "TrainableOnly"),
        *(("Params", later) for later in ("TrainableOnly", "EightBit", "StartupSummary", "Speed")),
        ("TrainableOnly", "EightBit"),
        ("EightBit", "Speed"),
        ("ActivationCheckpointing", "Compiler"),
        ("Graphs", "Compiler"),
        ("Guard", "Checkpointer"),
        ("Resume", "RunRecord"),
    ],
)
def test_a_broken_constraint_is_found(first, later):
    moved_to_the_end = sorted(features.ORDER, key=lambda entry: entry.rpartition(":")[2] == first)
    assert (first, later) in broken_constraints(moved_to_the_end)


def test_each_feature_is_listed_and_each_checkpoint_entry_has_one_owner():
    listed = features.callbacks()
    defined = [cls for cls in our_classes() if issubclass(cls, listed[0].__base__) and ".features." in cls.__module__]
    assert set(defined) == set(listed)
    entries = [entry for kind in listed for entry in kind.saves]
    assert len(entries) == len(set(entries))


def test_each_key_is_a_module_of_its_name():
    with_settings = {
        name for name in FEATURES if hasattr(importlib.import_module(f"pl_train.features.{name}"), "Settings")
    }
    assert with_settings == set(features.keys()) >= set(schema.SECTIONS)


def writes_to_other_features(source):
    """Assignments to a field of what `find` returns, directly or through a name that holds it."""
    assigned = [(node.targets[0], node.value) for node in nodes(source, ast.Assign)]
    pairs = [
        pair
        for target, value in assigned
        for pair in zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False)
    ]
    holders = {ast.unparse(target) for target, value in pairs if ast.unparse(value).startswith("self.find(")}
    stores = [node for node in nodes(source, ast.Attribute, ast.Subscript) if isinstance(node.ctx, ast.Store)]
    owners = [ast.unparse(node.value) for node in stores]
    return [owner for owner in owners if "self.find(" in owner or owner in holders]


def test_no_feature_writes_anothers_fields():
    assert {name: found for name, source in SOURCES.items() if (found := writes_to_other_features(source))} == {}
    assert writes_to_other_features("self.find(Guard).may_defer = True")
    assert writes_to_other_features("self._guard = self.find(Guard)\nself._guard.skipped += 1")


def is_private(name):
    return bool(re.match(r"_[A-Za-z]", name)) and name not in PUBLIC_DESPITE_UNDERSCORE


def private_uses(source, own_names=()):
    """Private names that `source` takes from elsewhere. `own_names` are those that its package defines."""
    found = [
        name for name in imports(source) if not name.startswith("pl_train.") and any(map(is_private, name.split(".")))
    ]
    for node in nodes(source, ast.Attribute):
        is_own = node.attr in own_names and ast.unparse(node.value) in ("self", "super()", *own_names)
        found += [ast.unparse(node)] if is_private(node.attr) and not is_own else []
    for call in nodes(source, ast.Call):
        if (
            ast.unparse(call.func) in ("getattr", "hasattr", "setattr", "replaced")
            and ast.unparse(call.args[0]) != "self"
        ):
            found += [ast.unparse(call)] if is_private(str(getattr(call.args[1], "value", ""))) else []
    return found


def defined_names(source):
    names = {node.name for node in nodes(source, ast.FunctionDef, ast.ClassDef)}
    stores = [node for node in nodes(source, ast.Name, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    return names | {getattr(node, "id", None) or node.attr for node in stores}


def our_classes():
    swaps()  # imports bitsandbytes without letting it contact the Hugging Face hub
    modules = [importlib.import_module(f"pl_train.{name}".removesuffix(".__init__")) for name in SOURCES]
    classes = [(module, each) for module in modules for each in vars(module).values() if inspect.isclass(each)]
    return [each for module, each in classes if each.__module__ == module.__name__]


def test_private_apis_are_used_only_in_compat():
    found = {}
    for name, source in SOURCES.items():
        if not name.startswith("compat."):
            family = [each for other, each in SOURCES.items() if other == name or other[:6] == name[:6] == "tasks."]
            found[name] = private_uses(source, set().union(*map(defined_names, family)))
    for cls in our_classes():
        upstream = [base for base in cls.__mro__ if not base.__module__.startswith(("pl_train", "abc", "typing"))]
        overridden = [name for name in vars(cls) if is_private(name) and any(name in vars(base) for base in upstream)]
        if ".compat." not in cls.__module__:
            found[cls.__name__] = [name for name in overridden if inspect.isfunction(vars(cls)[name])]
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "trainer._results",
        "torch._foreach_norm(tensors)",
        "self._layer_sync",
        "from lightning.pytorch.loops import _FitLoop",
        "import torch._dynamo",
        "getattr(scheduler, '_schedulers', ())",
    ],
)
def test_a_private_use_is_found(source):
    assert len(private_uses(source, defined_names(source))) == 1


def test_each_module_and_class_has_a_docstring():
    owners = [(name, node) for name, source in SOURCES.items() for node in nodes(source, ast.Module, ast.ClassDef)]
    lacking = [f"{name} {getattr(node, 'name', '')}" for name, node in owners if not ast.get_docstring(node)]
    assert lacking == []
