"""Arguments in, exit status out. torch is imported only by the commands that need it."""

import os
import shlex
import signal
import sys
import traceback
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import pl_train
from pl_train.commands import help
from pl_train.commands.help import COMMANDS
from pl_train.errors import ConfigError, Stopped, TrainingError, suggest


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return _dispatch(arguments)
    except ConfigError as error:
        print(f"pl-train: {error}", file=sys.stderr)
        return 2
    except TrainingError as error:
        print(f"pl-train: {error}", file=sys.stderr)
        return 1
    except Stopped as stopped:
        return 130 if stopped.signal_number == signal.SIGINT else 143
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1


def _dispatch(arguments: list[str]) -> int:
    command_line = shlex.join(["pl-train", *arguments])
    while arguments and arguments[0].startswith(("--local-rank", "--local_rank")):
        arguments = arguments[1 if "=" in arguments[0] else 2 :]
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
    parser.add_argument("folders", nargs="+" if command == "report" else 1, type=Path, metavar="DIR")
    if command == "report":
        from pl_train.commands.report import report

        parser.add_argument("--out", type=Path, metavar="FILE.html", help="also write a page with the curves")
        options = parser.parse_args(arguments)
        report(options.folders, options.out)
    else:
        from pl_train.commands.init import init

        init(parser.parse_args(arguments).folders[0])


def _on_config(command: str, arguments: list[str], command_line: str) -> int:
    from pl_train.commands import grid
    from pl_train.config import flags, layers

    configs, overrides = flags.split(arguments)
    if flags.take(overrides, "help"):
        print(help.for_command(command))
        return 0
    topics = {name: flags.take(overrides, name)[-1] for name in dict(overrides) if name.endswith(".help")}
    printing = flags.take(overrides, "print_config")
    out = flags.take(overrides, "out") if command == "export" else []
    axes = flags.take(overrides, "grid") if command == "sweep" else []
    values = layers.Layers(configs, overrides).values  # a missing or broken file is reported before torch has loaded

    is_sweep = command == "sweep" and not topics and not printing
    points = grid.read(axes, [name for name, _ in overrides]) if is_sweep else {}
    if command == "export" and not (out or topics or printing):
        raise ConfigError("export needs `--out FILE.safetensors`.")
    from pl_train.run import CommandRun  # only now, as it imports torch

    if topics:
        for name, value in topics.items():
            print(help.for_key(name.removesuffix(".help"), None if value == "true" else value, values))
    elif printing:
        print(help.printed_config(CommandRun(configs, overrides).config, printing[-1]), end="")
    elif command == "check":
        from pl_train.commands.check import check

        return check(configs, overrides)
    elif command == "sweep":
        from pl_train.commands.sweep import sweep

        return sweep(configs, overrides, points, command_line)
    elif command == "export":
        CommandRun(configs, overrides).export(out[-1])
    else:
        # `wandb agent` learns nothing from a run that does not log to it.
        wants_wandb = command == "fit" and "WANDB_SWEEP_ID" in os.environ and "WandbLogger" not in str(values)
        getattr(CommandRun([{"wandb": True}, *configs] if wants_wandb else configs, overrides, command_line), command)()
    return 0
