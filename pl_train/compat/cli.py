"""Takes over a LightningCLI, a project's or our own, at the points where it parses, builds and runs."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import lightning.pytorch as pl
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from pl_train.compat.cli_parser import Parsed, Parser, automatic_keys, keeping_text
from pl_train.compat.patching import replaced
from pl_train.compat.trainer import TRAINER_DEFAULTS, Trainer
from pl_train.errors import ConfigError

T = TypeVar("T")
_STOCK_INIT = pl.Trainer.__init__
_capturing: list[list["Call"]] = []


class _Leave(BaseException):
    """Unwinds the project's code, past its `except Exception`."""


@dataclass
class Call:
    """A call of LightningCLI or of a subclass, which can be made any number of times."""

    cls: type[LightningCLI]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    frames: list[tuple[str, int]] = field(default_factory=list)  # the file and line of each caller
    given: list[list[str]] = field(default_factory=list)  # the flags that we put in sys.argv for the script to see
    taken: set[str] = field(default_factory=set)  # those of them that the script has read itself
    _unused: list[tuple[Any, dict[str, Any]]] | None = None

    def make(self, cli: LightningCLI) -> None:
        with _resolvers_replaceable(), keeping_text(), suppress(_Leave):
            cli.__init__(*self.args, **self.kwargs)  # type: ignore[misc]

    def renew(self, trainer_defaults: dict[str, Any]) -> None:
        """Undo what an earlier command did to these callbacks and loggers. The script may hold them too."""
        if self._unused is None:
            items = [each for one in trainer_defaults.values() for each in (one if isinstance(one, list) else [one])]
            objects = [each for each in items if hasattr(each, "__dict__") and not callable(each)]
            self._unused = [(each, _attributes(vars(each))) for each in objects]
        for each, attributes in self._unused:
            vars(each).clear()
            vars(each).update(_attributes(attributes))


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(each) if isinstance(each, list | dict | set) else each for name, each in attributes.items()}


@functools.wraps(LightningCLI.__init__)
def _new(cls: type[LightningCLI], /, *args: Any, **kwargs: Any) -> LightningCLI:
    if _capturing:
        frames = [(each.filename, each.lineno) for each in inspect.stack(0)]
        _capturing[-1].append(Call(cls, args, kwargs, frames))
        raise _Leave
    return object.__new__(cls)


def capture(program: Callable[[], Any]) -> Call | None:
    """Run `program` up to its first call of a LightningCLI, and return that call unmade."""
    # This stays: CPython cannot construct a class again once its `__new__` has been removed.
    LightningCLI.__new__ = staticmethod(_new)  # type: ignore[assignment]
    calls: list[Call] = []
    _capturing.append(calls)
    try:
        with _resolvers_replaceable(), suppress(_Leave):
            program()
    finally:
        _capturing.pop()
    return calls[0] if calls else None


@contextmanager
def _resolvers_replaceable() -> Iterator[None]:
    """Let code that expects to run once in a process register its OmegaConf resolvers again."""

    def replacing(register: Callable[..., None], name: str, *args: Any, **kwargs: Any) -> None:
        OmegaConf.clear_resolver(name)
        register(name, *args, **kwargs)

    with ExitStack() as stack:
        for name in ("register_new_resolver", "register_resolver"):
            stack.enter_context(replaced(OmegaConf, name, functools.partial(replacing, getattr(OmegaConf, name))))
        yield


def _around(cli: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(method, ...)` called in place of the method, whichever class defines it."""
    setattr(cli, name, functools.partial(wrapper, getattr(cli, name)))


def _on_parse(cli: Any, parse: Callable[[Any], Namespace]) -> None:
    """Hook the parser itself, since a subclass may edit the arguments before they reach it."""

    def setup_parser(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)

        def once(args: Any = None, *_: Any, **__: Any) -> Namespace:
            del cli.parser.parse_args, cli.parser.parse_object
            return parse(args)

        cli.parser.parse_args = cli.parser.parse_object = once

    _around(cli, "setup_parser", setup_parser)


def read(call: Call, command: str, reader: Callable[[Parser], T]) -> T:
    """Make `call` as far as its parser, and return what `reader` makes of that."""
    cli: Any = object.__new__(call.cls)
    results: list[T] = []

    def parse(arguments: Any) -> Namespace:
        results.append(reader(Parser(cli, command, arguments, call.given)))
        raise _Leave

    def leave(*_: Any) -> None:
        raise _Leave

    _on_parse(cli, parse)
    cli.before_instantiate_classes = cli.instantiate_classes = leave
    call.make(cli)
    if not results:
        raise ConfigError(f"cli: {call.cls.__name__} does not read its arguments with LightningCLI's parser.")
    return results[0]


class Driver(Protocol):
    """Our side of a CLI that runs. Its methods are called in this order."""

    def before_build(self, ckpt_path: Any) -> None:
        """Called before the objects are built, with the `ckpt_path` that the CLI's hooks have left."""

    def make_trainer(self, built: dict[str, Any], arguments: dict[str, Any], construct: Callable[..., Trainer]) -> None:
        """Call `construct` with the Trainer's final arguments."""

    def begin(self, keeps_predictions: bool) -> None:
        """Called when the hooks before the command have run."""


def run(call: Call, parsed: Parsed, command: str | None, driver: Driver) -> None:
    """Make `call`, with `parsed` as what its parser returns. Without a `command`, only build the objects."""
    cli: Any = object.__new__(call.cls)
    trainers: list[Trainer] = []
    has_begun = False

    def parse(_: Any) -> Namespace:
        call.renew(cli.trainer_defaults)
        return parsed.whole

    def instantiate_classes(method: Callable[[], None]) -> None:
        del cli.instantiate_classes
        driver.before_build(cli._get(cli.config, "ckpt_path") if cli.subcommand else parsed.ckpt_path)
        _with_plain_errors(method)
        require_our_trainer()

    def instantiate_trainer(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        del cli.instantiate_trainer  # a later one, as for a test after fit, is the project's own affair
        with replaced(pl.Trainer, "__init__", init):
            trainer = method(*args, **kwargs)
        for each in trainers:
            each.take_over()  # again, for the loops that a subclass has replaced
        return trainer

    @functools.wraps(_STOCK_INIT)
    def init(trainer: Any, **arguments: Any) -> None:
        pl.Trainer.__init__ = _STOCK_INIT  # type: ignore[method-assign]
        driver.make_trainer(_built(cli), TRAINER_DEFAULTS | arguments, functools.partial(Trainer.adopt, trainer))
        trainers.append(trainer)

    def require_our_trainer() -> None:
        if getattr(cli, "trainer", None) not in trainers:
            raise ConfigError(
                f"cli: pl-train cannot carry the trainer of {call.cls.__name__}. It must be the one Lightning Trainer "
                "that `instantiate_trainer` makes: its trainer_class, a subclass or a function that returns one."
            )

    def begin() -> None:
        nonlocal has_begun
        require_our_trainer()
        if command is None:
            raise _Leave
        if not has_begun:
            has_begun = True
            driver.begin(keeps_predictions=hasattr(cli, "predict") or hasattr(cli, "after_predict"))

    def after_instantiate_classes(method: Callable[[], None]) -> None:
        method()
        if command is None or cli.subcommand is None:
            begin()

    def prepare_kwargs(method: Callable[[str], dict[str, Any]], subcommand: str) -> dict[str, Any]:
        begin()
        return method(subcommand)

    _on_parse(cli, parse)
    cli._parse_ckpt_path = lambda: None  # the config has those hyperparameters of the checkpoint that apply
    if not _overrides(cli, "_add_configure_optimizers_method_to_model"):
        cli._add_configure_optimizers_method_to_model = lambda subcommand: None
    _around(cli, "instantiate_classes", instantiate_classes)
    _around(cli, "instantiate_trainer", instantiate_trainer)
    _around(cli, "after_instantiate_classes", after_instantiate_classes)
    _around(cli, "_prepare_subcommand_kwargs", prepare_kwargs)
    call.make(cli)
    if command and cli.subcommand is None and not trainers[0].has_run_command:  # made with run=False
        begin()
        getattr(cli.trainer, command)(cli.model, datamodule=cli.datamodule, ckpt_path=parsed.ckpt_path)


def _overrides(cli: LightningCLI, name: str) -> bool:
    return inspect.getattr_static(type(cli), name) is not vars(LightningCLI)[name]


def _with_plain_errors(instantiate: Callable[[], None]) -> None:
    """The parser wraps what a constructor raises, wherever the key may also be null."""
    try:
        return instantiate()
    except ValueError as error:
        raised: BaseException = error
    while str(raised).startswith("Does not validate against any of the Union") and raised.__cause__:
        raised = raised.__cause__
    raise raised


def _built(cli: Any) -> dict[str, Any]:
    """The CLI's objects, and what it would have made the module's `configure_optimizers` from."""
    built = {"model": getattr(cli, "model", None), "data": getattr(cli, "datamodule", None)}
    if _overrides(cli, "_add_configure_optimizers_method_to_model"):
        return built
    for name, (key, cls) in automatic_keys(cli, cli._parser(cli.subcommand)).items():
        given = cli._get(cli.config_init, key)
        if isinstance(cls, tuple):
            spec = dict(vars(given)) | {"init_args": vars(given.get("init_args") or Namespace())} if given else None
        elif name == "optimizer" or built.get("optimizer"):  # a fixed scheduler is there even if nobody wants it
            spec = {"class_path": f"{cls.__module__}.{cls.__name__}", "init_args": given.as_dict() if given else {}}
        else:
            spec = None
        built[name] = spec
    return built | {"configure_optimizers": _overrides(cli, "configure_optimizers") and cli.configure_optimizers}
