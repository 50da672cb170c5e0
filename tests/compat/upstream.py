"""Fingerprints of the upstream functions that pl-train overrides, patches or copies.

After reading what has changed in one, and adapting to it: python tests/compat/upstream.py
"""

import ast
import hashlib
import inspect
import json
import pkgutil
import textwrap
from importlib import import_module
from pathlib import Path

import pl_train
from pl_train.features.bitsandbytes import swaps

RECORD = Path(__file__).with_suffix(".json")
LIBRARIES = ("lightning.", "torch.", "bitsandbytes.", "deepspeed.")
# Hooks that are meant to be overridden, and do nothing upstream.
HOOK_MODULES = ("lightning.pytorch.callbacks.callback", "lightning.pytorch.core.hooks")
LIGHTNING = "lightning.pytorch"
CONNECTORS = f"{LIGHTNING}.trainer.connectors"
# What is patched or copied without subclassing, by the module of ours that does it.
PATCHED_OR_COPIED = {
    "fast_step": [
        *(f"{LIGHTNING}.trainer.call:_call_{name}" for name in ("lightning_module_hook", "strategy_hook")),
        f"{LIGHTNING}.trainer.call:_call_callback_hooks",
        *(f"{LIGHTNING}:LightningModule.{name}" for name in ("log", "clip_gradients")),
        f"{LIGHTNING}:Trainer._results",
        f"{LIGHTNING}.profilers:PassThroughProfiler.profile",
        f"{LIGHTNING}.utilities.signature_utils:is_param_in_hook_signature",
        f"{CONNECTORS}.data_connector:_DataHookSelector.get_instance",
        f"{CONNECTORS}.data_connector:_DataLoaderSource.is_defined",
        f"{CONNECTORS}.logger_connector:_LoggerConnector.progress_bar_metrics",
        *(f"{CONNECTORS}.logger_connector.result:_ResultCollection.{name}" for name in ("log", "metrics")),
        f"{CONNECTORS}.logger_connector.result:_ResultMetric.to",
    ],
    "archive": ["torch.serialization:_save", "torch.serialization:_open_zipfile_writer"],
    "callbacks": [
        *(f"{LIGHTNING}.callbacks:StochasticWeightAveraging.on_train_{name}" for name in ("epoch_start", "end")),
        *(f"{LIGHTNING}.callbacks:ModelPruning.{name}" for name in ("setup", "apply_lottery_ticket_hypothesis")),
        *(f"{LIGHTNING}.callbacks:{name}.setup" for name in ("StochasticWeightAveraging", "WeightAveraging")),
        f"{LIGHTNING}.callbacks:SpikeDetection.load_state_dict",
    ],
    "results": [f"{CONNECTORS}.logger_connector.result:{name}" for name in ("_Metadata", "_Sync", "_ResultMetric")],
    "sync_dist": [f"{CONNECTORS}.logger_connector:_LoggerConnector.on_{name}_end" for name in ("batch", "epoch")],
    "ddp": [
        "torch.nn.parallel:DistributedDataParallel.__setstate__",
        f"{LIGHTNING}.overrides.distributed:prepare_for_backward",
    ],
    "step": [
        *(f"{LIGHTNING}.loops:_AutomaticOptimization.{name}" for name in ("run", "_optimizer_step")),
        f"{LIGHTNING}.loops:_AutomaticOptimization._optimizer_zero_grad",
        *(f"{LIGHTNING}.loops:_TrainingEpochLoop.{name}" for name in ("advance", "_on_before_fetch")),
    ],
    "trainer": [
        f"{LIGHTNING}:Trainer._run",
        *(f"{LIGHTNING}.plugins:Precision.{name}" for name in ("pre_backward", "_after_closure")),
    ],
    "optimizers": [f"{LIGHTNING}.plugins:Precision._wrap_closure"],
    "strategies": [f"{LIGHTNING}.strategies:DDPStrategy._configure_launcher"],
    "attributes": [f"{LIGHTNING}.loggers.utilities:_log_hyperparams"],
    "cli": [
        *(f"{LIGHTNING}.cli:LightningCLI.{name}" for name in ("__init__", "parse_arguments", "instantiate_classes")),
        *(f"{LIGHTNING}.cli:LightningCLI.{name}" for name in ("_run_subcommand", "_prepare_subcommand_kwargs")),
        f"{LIGHTNING}.cli:LightningCLI._add_configure_optimizers_method_to_model",
        f"{LIGHTNING}.cli:LightningCLI._parse_ckpt_path",
    ],
    "loggers": [
        f"lightning.fabric.loggers.csv_logs:_ExperimentWriter.{name}"
        for name in ("save", "_check_log_dir_exists", "_rewrite_with_new_header")
    ],
    "loop_state": [
        f"{LIGHTNING}.loops.fetchers:_PrefetchDataFetcher",
        f"{LIGHTNING}.loops:_PredictionLoop._predict_step",
        f"{LIGHTNING}.utilities.combined_loader:_MaxSizeCycle",
    ],
    "torch": [
        "torch.nn.parallel:DistributedDataParallel._pre_forward",
        "torch.nn:RNNBase._update_flat_weights",
    ],
    "replicas": ["torch.nn.parallel:DistributedDataParallel._post_forward"],
    "compiler": [
        "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
        "torch._dynamo.side_effects:SideEffects.is_modified",
        "torch.autograd.graph:_engine_run_backward",
    ],
    "bitsandbytes": ["bitsandbytes.utils:sync_gpu", "bitsandbytes.optim.optimizer:Optimizer8bit.step"],
    "deepspeed": [
        "deepspeed.comm.torch:build_shm_op",
        "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload._register_deepspeed_module",
    ],
}


def overridden():
    """Each upstream function that a class of ours overrides."""
    swaps()  # imports bitsandbytes without letting it contact the Hugging Face hub
    names = [each.name for each in pkgutil.walk_packages(pl_train.__path__, "pl_train.")]
    modules = [import_module(name) for name in names if not name.startswith(("pl_train.tasks", "pl_train.data"))]
    for cls in {each for module in modules for each in vars(module).values() if inspect.isclass(each)}:
        own = [base for base in cls.__mro__ if base.__module__.startswith("pl_train.")]
        upstream = [base for base in cls.__mro__ if base.__module__.startswith(LIBRARIES)]
        for name in {name for base in own for name, each in vars(base).items() if inspect.isfunction(_plain(each))}:
            base = next((base for base in upstream if name in vars(base)), None)
            if base and base.__module__ not in HOOK_MODULES and inspect.isfunction(_plain(vars(base)[name])):
                yield f"{base.__module__}:{base.__qualname__}.{name}"


def _plain(member):
    return inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))


def fingerprint(source):
    """A checksum of the code alone, without comments, docstrings or layout."""
    tree = ast.parse(textwrap.dedent(source))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body[0] = ast.Pass()
    # Versions of Python differ in the quotes and parentheses that they print.
    return hashlib.sha256(ast.unparse(tree).translate(str.maketrans("", "", "\"'()")).encode()).hexdigest()[:12]


def current():
    found = {}
    for name in sorted({*overridden(), *(name for names in PATCHED_OR_COPIED.values() for name in names)}):
        try:
            found[name] = fingerprint(inspect.getsource(_plain(pkgutil.resolve_name(name))))
        except (ImportError, AttributeError):
            found[name] = None
    return found


def changed():
    """The functions that differ from the record, are gone, or are new to it."""
    recorded, now = json.loads(RECORD.read_text()), current()
    return sorted(name for name in recorded | now if not now.get(name) or recorded.get(name) != now[name])


if __name__ == "__main__":
    RECORD.write_text(json.dumps(current(), indent=1) + "\n")
