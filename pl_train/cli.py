"""Arguments in, exit status out. torch is imported only by the commands that need it."""

import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import pl_train
from pl_train.errors import ConfigError, Stopped, TrainingError, suggest

COMMANDS = {
    "fit": "Train: start, resume exactly, or say that the run is finished.",
    "validate": "Evaluate the run's best checkpoint on the validation data.",
    "test": "Evaluate it on the test data.",
    "predict": "Write its predictions, one line a sample.",
    "export": "Write its weights to one safetensors file: --out FILE.",
    "report": "Compare runs: report DIR... [--out FILE.html].",
}
USAGE = """usage: pl-train COMMAND --config FILE|RUN|RECIPE [--key value ...]

Trains a plain LightningModule from a LightningCLI YAML file.

{commands}

Try `pl-train fit --config quickstart`. `pl-train fit --help` lists the keys."""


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
        print(USAGE.format(commands="\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items())))
    elif command == "--version":
        print(f"pl-train {pl_train.__version__}")
    elif command == "report":
        _report(rest)
    elif command in COMMANDS:
        return _run(command, rest, command_line)
    else:
        raise ConfigError(f"unknown command '{command}'.{suggest(command, COMMANDS)}\nCommands: {', '.join(COMMANDS)}")
    return 0


def _report(arguments: list[str]) -> None:
    import argparse

    from pl_train.tracking.report import report

    parser = argparse.ArgumentParser("pl-train report", description="Finds the runs under folders and compares them.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="also write a page with the curves")
    options = parser.parse_args(arguments)
    report(options.folders, options.out)


def _run(command: str, arguments: list[str], command_line: str) -> int:
    from pl_train.config import flags, layers

    configs, overrides = flags.split(arguments)
    if topics := [(name, value) for name, value in overrides if name == "help" or name.endswith(".help")]:
        from pl_train.config import helping

        print(helping.help_for(command, *topics[0]))
        return 0
    prints_config, out = (
        flags.take(overrides, "print_config"),
        flags.take(overrides, "out") if command == "export" else [],
    )
    if command == "export" and not out and not prints_config:
        raise ConfigError("export needs `--out FILE.safetensors`.")
    layers.Layers(configs, overrides)  # a missing or broken file is told at once, before torch has loaded

    run = pl_train.Run(configs, overrides)
    run._command_line = command_line
    if prints_config:
        print(run._config.to_yaml(run._config.values), end="")
    elif command == "export":
        run.export(out[-1])
    elif command == "fit":
        run._fit(())
    else:
        getattr(run, command)()
    return 0
