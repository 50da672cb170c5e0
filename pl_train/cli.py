"""Arguments in, exit status out. torch is imported only by the commands that need it."""

import os
import shlex
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pl_train
from pl_train.commands import help
from pl_train.commands.help import COMMANDS
from pl_train.errors import ConfigError, Stopped, TrainingError, refuse_windows, suggest
from pl_train.runtime.console import unless_closed
from pl_train.runtime.files import local_path
from pl_train.runtime.remote.urls import checked
from pl_train.runtime.secrets import traceback_of


def main(arguments: Sequence[str] | None = None) -> int:
    # Python has None for a stream that was closed before it started.
    sys.stdout, sys.stderr = (each or Path(os.devnull).open("w") for each in (sys.stdout, sys.stderr))  # noqa: SIM115
    try:
        refuse_windows()
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (ConfigError, TrainingError) as error:
        message, status = f"pl-train: {error}\n", 2 if isinstance(error, ConfigError) else 1
    except Stopped as stopped:
        return 130 if stopped.signal_number == signal.SIGINT else 143
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message, status = traceback_of(error), 1
    with unless_closed(sys.stderr):
        print(message, end="", file=sys.stderr, flush=True)
    return status


def _dispatch(arguments: list[str]) -> int:
    command_line = shlex.join(["pl-train", *arguments])
    while arguments and arguments[0].startswith(("--local-rank", "--local_rank")):
        arguments = arguments[1 if "=" in arguments[0] else 2 :]
    if arguments[:1] and arguments[0].partition("=")[0] in ("--config", "-c", "--cli"):
        # LightningCLI takes a file with a section for each command before the command.
        is_value = [False, *(word in ("--config", "-c", "--cli") for word in arguments)]
        at = next((n for n, word in enumerate(arguments) if word in COMMANDS and not is_value[n]), 0)
        arguments.insert(0, arguments.pop(at))
    command, *rest = arguments or ["--help"]
    if command in ("--help", "-h"):
        print(help.overview())
    elif command == "--version":
        print(f"pl-train {pl_train.__version__}")
    elif command.partition("=")[0] == "--print_completion":
        from pl_train.commands.completion import shell_script

        print(shell_script(command.partition("=")[2] or " ".join(rest)))
    elif command in ("report", "init"):
        _on_folders(command, rest)
    elif command in COMMANDS:
        return _on_config(command, rest, command_line)
    else:
        raise ConfigError(f"unknown command '{command}'.{suggest(command, COMMANDS)}\nCommands: {', '.join(COMMANDS)}")
    return 0


def _on_folders(command: str, arguments: list[str]) -> None:
    parser = ArgumentParser(f"pl-train {command}", description=COMMANDS[command])
    folder, out = partial(checked if command == "report" else local_path, key=command), partial(local_path, key="--out")
    parser.add_argument("folders", nargs="+" if command == "report" else 1, type=folder, metavar="DIR")
    if command == "report":
        from pl_train.commands.report import report

        parser.add_argument("--metrics", action="append", metavar="A,B", help="average these, for each setting")
        parser.add_argument(
            "--over", action="append", metavar="KEY,KEY", help="the keys to average over, such as seed_everything"
        )
        parser.add_argument(
            "--out", type=out, metavar="FILE", help="also write it as .csv, .md, .tex, or .html with the curves"
        )
        options = parser.parse_args(arguments)
        report(options.folders, options.out, options.metrics, options.over)
    else:
        from pl_train.commands.init import init

        init(parser.parse_args(arguments).folders[0])


def _on_config(command: str, arguments: list[str], command_line: str) -> int:
    from pl_train.config import entry_point, flags, layers
    from pl_train.runtime.run_dir import parse_step  # which needs fcntl, so only once Windows has been refused

    configs, overrides = flags.split(arguments)
    if flags.take(overrides, "help"):
        print(help.for_command(command))
        return 0
    topics = {name: flags.take(overrides, name)[-1] for name in dict(overrides) if name.endswith(".help")}
    printing = flags.take(overrides, "print_config")
    out = flags.take(overrides, "out") if command in ("export", "explain") else []
    steps = [parse_step(each, "--step") for each in flags.take(overrides, "step")] if command == "explain" else []
    of_export = {name: flags.take(overrides, name) for name in ("format", "module") if command == "export"}
    of_sweep = {name: flags.take(overrides, name) for name in ("grid", "search", "trials") if command == "sweep"}
    if command in ("validate", "test") and configs and not (topics or printing):
        from pl_train.commands import each_run

        if runs := each_run.runs_in(configs[0]):
            return each_run.evaluate_each(command, configs, runs, overrides, command_line)
    stage = command if command in layers.COMMANDS else "fit"
    # A missing or broken file is reported before torch has loaded. Only a project's parser can tell for its files.
    is_project = entry_point.find(configs, overrides, stage)
    values = {} if is_project else layers.Layers(configs, overrides, command=stage).values

    if command == "sweep" and not topics and not printing:
        return _sweep(configs, overrides, of_sweep, command_line)
    if command == "export" and not (out or topics or printing):
        raise ConfigError("export needs `--out FILE.safetensors`, or with --format `--out FOLDER`.")
    from pl_train.run import CommandRun  # only now, as it imports torch

    if topics:
        values = CommandRun(configs, overrides, command=stage).config.values if is_project else values
        for name, value in topics.items():
            print(help.for_key(name.removesuffix(".help"), None if value == "true" else value, values))
    elif printing:
        print(help.printed_config(CommandRun(configs, overrides, command=stage).config, printing[-1]), end="")
    elif command == "check":
        from pl_train.commands.check import check

        return check(configs, overrides)
    elif command == "explain":
        CommandRun(configs, overrides).print_explanation(steps[-1] if steps else None, out[-1] if out else None)
    elif command == "export":
        CommandRun(configs, overrides).export(
            out[-1], (), **{name: each[-1] for name, each in of_export.items() if each}
        )
    else:
        run = CommandRun(configs, overrides, command_line, command)
        # `wandb agent` learns nothing from a run that does not log to it.
        if command == "fit" and "WANDB_SWEEP_ID" in os.environ and "WandbLogger" not in str(run.config.values):
            run = CommandRun([{layers.OURS: {"wandb": True}}, *configs], overrides, command_line)
        getattr(run, command)()
    return 0


def _sweep(configs: list[str], overrides: list[Any], own: dict[str, list[str]], command_line: str) -> int:
    from pl_train.commands import grid, space

    fixed = [name for name, _ in overrides]
    if own["search"]:
        if own["grid"]:
            raise ConfigError("--grid and --search do not combine. In a search, use KEY=choice(A,B).")
        ranges, count = space.read(own["search"], fixed), space.read_trials(own["trials"])
        from pl_train.commands.sweep.search import search  # only now, as it imports torch

        return search(configs, overrides, ranges, count, command_line)
    if own["trials"]:
        raise ConfigError("--trials goes with --search. A grid fits each of its points.")
    axes = grid.read(own["grid"], fixed)
    from pl_train.commands.sweep.points import sweep

    return sweep(configs, overrides, axes, command_line)
