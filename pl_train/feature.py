"""What a feature is made of: a `Section` of the config, and `Feature` callbacks. See docs/features.md."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from pl_train.hooks import Hooks
from pl_train.runtime import checkpoint_io
from pl_train.runtime.console import Console
from pl_train.runtime.layout import Layout
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.remote.uploader import Uploader
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.secrets import Secrets
from pl_train.runtime.signals import StopRequest

STAGES = ("fit", "validate", "test", "predict")
SHAPES_MODEL = (*STAGES, "export")  # the commands of a feature that changes the model's weights or keys
F = TypeVar("F", bound="Feature")


class Config(Protocol):
    """What a feature may read of the checked config."""

    values: dict[str, Any]  # all keys, as plain data
    objects: dict[str, Any]  # the `model` and the `data`, if they were given as objects
    secrets: Secrets
    name: str
    flags: list[tuple[str, ...]]  # the keys that the command line or `overrides` set
    files: list[Path]  # those that were named as the config
    project_keys: list[str]  # the top-level keys of the project's CLI, if there is one
    hidden_keys: list[str]  # those of them that are also ours
    names_run: bool  # whether a run directory was named as the config
    notes: list[str]

    @property
    def settings(self) -> Any:
        """Our keys, as objects."""

    @property
    def given(self) -> set[str]: ...

    def asks_for(self, key: str) -> bool: ...

    def turns_off(self, key: str) -> bool: ...

    def activate(self) -> None: ...

    def launch(self, command: str | None, seed: int | None, ckpt_path: str | None, driver: Any) -> None: ...

    def for_run(self, start: "Start") -> dict[str, Any]: ...

    def to_yaml(self, values: dict[str, Any]) -> str: ...


@dataclass
class Start:
    """Where a command starts from. Rank 0 decides it for all ranks."""

    run_dir: RunDir
    run_id: str
    seed: int | None
    ckpt_path: Path | None = None
    is_named: bool = False  # whether that is the config's ckpt_path, and not one that the run has chosen
    parent_seed: int | None = None  # of the run that this one descends from
    keeps_weights: bool = False  # whether the user's model object is evaluated as it is
    aside: Path | None = None  # where what this start supersedes has been put
    ckpt_step: int | None = None  # of that file when it was chosen, if another process may replace it
    checkpoints_run: RunDir | None = None  # the run that `ckpt_path` is of, if that is known
    is_replayed: bool = False
    is_temporary: bool = False  # whether that file ends with the command
    is_finished: bool = False
    runs_longer: bool = False
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # from the run's config, by dotted key
    source: str = ""  # where an evaluation's weights come from
    is_one_of_all: bool = False  # of the checkpoints that `ckpt_path: all` means
    has_default_weights: bool = False  # whether those are the run's own best, else its latest
    messages: list[str] = field(default_factory=list)
    uploader: Uploader | None = None  # on rank 0, for a run in object storage

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"uploader": None}

    @property
    def setup_seed(self) -> int | None:
        """The seed to build and set up with. A branch has its parent's, so that a random split stays the same."""
        return self.seed if self.seed is None or self.parent_seed is None else self.parent_seed


@dataclass
class ReplayJob:
    """What a `fit` that replays another run's steps is to do."""

    folder: Path
    run: tuple[str, str | None]  # that run's name and id
    step: int  # the one that it saves the state before
    until: int  # and stops before
    record: dict[int, dict[str, list[Any]]]  # what the run has logged, by step and name
    before_validation: bool = False  # whether it saves before a validation that precedes `step`
    saves: bool = True
    inspects: bool = False  # whether it reports on `step`
    is_eager: bool = False
    is_quiet: bool = False
    initial: Path | None = None  # the weights to start from, if a config cannot build them
    doubts: list[str] = field(default_factory=list)  # reasons why it may differ
    originals: dict[str, str] = field(default_factory=dict)  # the paths in the config, by those that replace them

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"step-{self.step}.ckpt"

    @property
    def findings(self) -> Path:
        return self.folder / "findings.json"

    @property
    def report(self) -> Path:
        return self.folder / "report.pickle"


@dataclass
class Section:
    """The settings under one top-level key. A subclass's docstring is their help."""

    is_optional: ClassVar[bool] = False  # if so, the key is null until it is set
    shorthand: ClassVar[str | None] = None  # the field that `key: TEXT` sets; without one, `key: true` switches it on
    free_on_resume: ClassVar[tuple[str, ...]] = ()  # fields that may change between starts of a run; "*" for all
    one_time: ClassVar[tuple[str, ...]] = ()  # permissions that hold for one command, and are stored as false
    paths: ClassVar[tuple[str, ...]] = ()  # fields that the shell completes as file names
    in_dry_run: ClassVar[dict[str, Any]] = {}  # what `check` sets, so that it writes only into its scratch folder

    def configure_ranks(self, layout: Layout) -> Layout:
        return layout

    def unusable_on_mps(self, command: str) -> list[str]:
        """The keys that are set, and cannot work on Apple's GPUs."""
        return []

    def validate(self, config: Config, command: str, ranks: int) -> None:
        """Refuse what does not combine, before anything is built."""

    def check_start(self, config: Config, command: str, start: Start) -> None:
        """Refuse `start`, or add to what it says. Called on rank 0."""

    def follow_up(self, run_dir: RunDir, has_trained: bool) -> tuple[str, dict[str, Any]] | None:
        """Return a command to run after `fit`, with its overrides."""
        return None

    def redirect(self, lacks_gpu: bool, notes: list[str]) -> dict[str, Any]:
        """Return the fields that `check` changes. `lacks_gpu` says that the config would use one, and there is none."""
        return self.in_dry_run


@dataclass
class Context:
    """One command on one rank, as its features see it."""

    command: str
    config: Config
    start: Start
    ranks: RankGroup
    command_line: str | None  # None when called from Python
    # Edits the Trainer's arguments before any feature sees them, as `check` does.
    adjust: Callable[[dict[str, Any]], None] | None = None
    edited: LightningModule | None = None  # the model to run in place of the config's
    replay: ReplayJob | None = None
    console: Console = field(init=False)
    stop: StopRequest = field(init=False)
    trainer: Trainer | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed when the command ends
    features: list["Feature"] = field(default_factory=list)  # the enabled ones, in order
    saved: dict[str, Any] = field(default_factory=dict)  # our entries in the checkpoint that the command starts from
    first_step: int = 0  # that checkpoint's `global_step`
    start_step: int = 0  # and the step of metrics.jsonl that it is the state before
    # The config's objects, once they are built. "trainer" holds the Trainer's arguments.
    built: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> LightningModule:
        return self.built["model"]

    @property
    def data(self) -> LightningDataModule | None:
        return self.built.get("data")

    @property
    def folder(self) -> Path:
        """Where the command writes."""
        return self.start.run_dir.path if self.command == "fit" else self.start.run_dir.eval

    @property
    def saved_by_this_run(self) -> dict[str, Any]:
        """`saved`, unless the run branches off another run's checkpoint."""
        return self.saved if self.saved.get("run_id") == self.start.run_id else {}

    def command_for(self, name: str) -> str:
        return f"pl-train {name} --config {shlex.quote(self.start.run_dir.name)}"


class Feature(Hooks):
    """A callback that is listed in `features.ORDER`. Its methods here are called in the order in which they stand.

    It is constructed even if its key is off, and before the user's objects are built.
    """

    commands: ClassVar[tuple[str, ...]] = ("fit",)
    before: ClassVar[dict[str, str]] = {}  # the callbacks that must come later in the list, each with the reason
    requires: ClassVar[tuple[str, ...]] = ()  # the other features that its package imports
    saves: ClassVar[dict[str, str]] = {}  # its entries under checkpoint["pl_train"], with what each holds

    def __init__(self, context: Context) -> None:
        self.context, self.ranks = context, context.ranks
        # Those of its key. A feature without a key has True, and so is on by default.
        self.settings: Any = getattr(context.config.settings, type(self).__module__.split(".")[2], True)
        self.lines: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A module may refer to a feature, and must stay copyable. Open files and sockets are not.
        return {name: value for name, value in vars(self).items() if name not in ("context", "ranks")}

    def is_enabled(self) -> bool:
        """Whether it takes part, asked once the user's objects are built. By default, if its key is set."""
        return bool(self.settings)

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        """Called with the Trainer's arguments, which may be edited."""

    def after_trainer(self, trainer: Trainer) -> None:
        """Called before the ranks form their process group."""

    def before_run(self, trainer: Trainer) -> None:
        """Called when the CLI's hooks, which may replace the model, first run a command with it."""

    def describe(self) -> dict[str, str]:
        """Return its lines in the start-up summary, by label."""
        return self.lines

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return its entries for `checkpoint`, as plain data. A resume finds them in `context.saved`."""
        return {}

    def summary(self) -> dict[str, Any]:
        """Return its fields in summary.json."""
        return {}

    def describe_result(self) -> dict[str, str]:
        """Return its lines in the summary that ends a fit, by label."""
        return {}

    def finish(self, trainer: Trainer, result: Any) -> Any:
        """Called when the command has succeeded. Return the command's result."""
        return result

    def on_failure(self, error: BaseException) -> None:
        """Called when the command has failed or was stopped, inside or outside Lightning's loop."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if entries := self.save(trainer, checkpoint):
            assert entries.keys() <= self.saves.keys(), f"{type(self).__name__}.saves lacks one of {[*entries]}"
            checkpoint.setdefault(checkpoint_io.KEY, {}).update(entries)

    def find(self, kind: type[F]) -> F:
        """Return another enabled feature."""
        return next(each for each in self.context.features if isinstance(each, kind))
