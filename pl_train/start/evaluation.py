"""Chooses the weights that an evaluation or an export uses."""

from contextlib import ExitStack, suppress

from pl_train.config import changes
from pl_train.config.checked import Config
from pl_train.errors import ConfigError
from pl_train.feature import Start
from pl_train.runtime import checkpoint_io
from pl_train.runtime.checkpoint_io import peek, step_of
from pl_train.runtime.files import is_same_file, write_text
from pl_train.runtime.remote import places
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.remote.writing import opened
from pl_train.runtime.run_dir import RunDir, is_relative_name
from pl_train.start.named import Origin, named_checkpoint, named_run, new_run, trace_back, written_config
from pl_train.start.seeds import choose_seed, parent_seed

EDITED = "the model object as it is, since it has been changed. ckpt_path: best loads the run's weights again"


def for_evaluation(
    config: Config, command: str, claims: ExitStack | None = None, is_edited: bool = False, origin: Origin | None = None
) -> Start:
    """Choose the weights to evaluate, and the folder for the results. Without `claims` no folder is made.

    A model object that `is_edited` keeps its weights, unless this call names others.
    """
    run_dir, source = named_run(config) or (origin.run_dir if origin else None), config.layers.run
    is_elsewhere = source and not (run_dir and run_dir.trained_weights())  # `run.dir` is only for the results
    holder = source if is_elsewhere and is_relative_name(config.settings.ckpt_path or "") else run_dir
    named = origin.path if origin else named_checkpoint(config, holder, ("ckpt_path",) in config.flags)
    if named and ("ckpt_path",) not in config.flags and config.asks_for("weights"):
        named = None
    keeps_weights = is_edited and not {"ckpt_path", "weights"} & config.keys_of_call
    ckpt_path = None if keeps_weights else named or (run_dir.trained_weights() if run_dir else None)
    checkpoint = peek(ckpt_path, config.settings.trusted) if ckpt_path else {}
    if ckpt_path:
        checkpoint_io.verify(ckpt_path)
    run_dir = run_dir or (RunDir.holding(ckpt_path) if ckpt_path else None) or new_run(config)
    earlier = None if run_dir.is_unnamed else written_config(run_dir)
    start = Start(
        run_dir, "", choose_seed(config, earlier), ckpt_path, bool(named and ckpt_path), keeps_weights=keeps_weights
    )
    saved, start.ckpt_step = checkpoint_io.entries(checkpoint), checkpoint_io.counted_step(checkpoint)
    origin = origin if origin and ckpt_path == origin.path else None
    trace_back(start, origin, saved)
    is_own = ckpt_path and ckpt_path.parent == run_dir.checkpoints
    if not (is_own and saved.get("config", {}).get("seed_everything") == start.seed):
        fetched(run_dir.last)
        with suppress(ConfigError):  # a branch has its own split, whatever weights it evaluates
            saved = checkpoint_io.entries(peek(run_dir.last, config.settings.trusted))
    if saved.get("config", {}).get("seed_everything") == start.seed:
        start.parent_seed = parent_seed(saved)
    if origin and origin.is_temporary:
        start.source = f"{origin.run_dir.name} as it was before step {origin.step:,}"
    elif ckpt_path:
        start.source = f"{shown(ckpt_path)}, of step {step_of(checkpoint):,}"
    else:
        start.source = EDITED if keeps_weights else "the model as built: there is no checkpoint, and no `weights`"
    for section in config.sections:
        section.check_start(config, command, start)
    default = None if run_dir.is_unnamed else run_dir.trained_weights()
    start.has_default_weights = bool(default and start.ckpt_path and is_same_file(start.ckpt_path, default))
    if earlier:
        now = config.masked | {"seed_everything": False if start.seed is None else start.seed}
        start.changes = changes.evaluation_changes(config.secrets.mask(earlier), now, config.given)
    if claims is None:
        places.fetch_for(command, run_dir.path)
    else:
        start.uploader = claims.enter_context(opened(run_dir, command))
        try:
            run_dir.eval.mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot write in {run_dir.path}: {error.strerror}. Set another run.dir.") from None
        if earlier is None:
            write_text(run_dir.config, config.to_yaml(config.for_run(start)))
    return start
