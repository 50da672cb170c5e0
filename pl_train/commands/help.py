"""`--help`, which imports nothing heavy; `--KEY.help`; and `--print_config`."""

import io
import shutil
import textwrap
from argparse import ArgumentError
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from pl_train import features
from pl_train.errors import ConfigError, suggest

if TYPE_CHECKING:
    from pl_train.config.checked import Config

COMMANDS = {
    "fit": "Train: start, resume exactly, or say that the run is finished.",
    "validate": "Evaluate the run's best checkpoint on the validation data.",
    "test": "Evaluate the run's best checkpoint on the test data.",
    "predict": "Write the best checkpoint's predictions, one line a sample.",
    "export": "Write the best weights as safetensors, or for transformers.",
    "explain": "Replay one step of a run: its samples, gradients and first NaN.",
    "check": "Find a config's faults in a dry run that leaves nothing behind.",
    "sweep": "Fit each point of a grid or trial of a search; compare them.",
    "report": "Compare the runs under some folders, or average over seeds.",
    "init": "Write a starter project into a folder.",
}
OVERVIEW = """\
usage: pl-train COMMAND --config FILE|RUN|RECIPE [--KEY VALUE ...]

Trains a plain LightningModule from a LightningCLI YAML file.

{commands}

  --version
  --print_completion bash|zsh|fish    A completion script for the shell.

Try `pl-train fit --config quickstart`. `pl-train fit --help` lists the keys."""
# A command's flags beside --config, and what they mean. Those in brackets are optional.
OWN_FLAGS = {
    "export": {
        "--out FILE": "The safetensors file to write, or a format's folder.",
        "[--format F]": "hf for from_pretrained, adapters merged; or adapter.",
        "[--module NAME]": "Which Hugging Face model, if there are several.",
    },
    "explain": {
        "[--step N]": "By default the first skipped, else the largest spike.",
        "[--out DIR]": "Save the step's batch and the checkpoint before it.",
    },
    "sweep": {
        "--grid KEY=A,B": "A key's values, or range(N). Repeat it for more keys.",
        "[--search KEY=R]": "Instead: loguniform(A,B), uniform, int or choice.",
        "[--trials N]": "How many runs a search makes.",
    },
}
COMMAND = """\
usage: pl-train {command} --config FILE|RUN|RECIPE{flag} [--KEY VALUE ...]

{about}

  -c, --config C    A YAML file, run or recipe. Several merge; the last wins.{flag_line}
  --KEY VALUE       Set any key, as in --trainer.max_steps 100. Flags win.
  --print_config    Print it all and stop. =skip_null,skip_default shortens it.

LightningCLI's keys:
  model, data       A class_path and its init_args. --model.width 64 is short
                    for --model.init_args.width 64.
  trainer           devices, precision, max_steps, callbacks, ...
  optimizer         A class_path and its init_args; else the module's own.
  lr_scheduler      Likewise, such as pl_train.WarmupCosine.
  seed_everything   A number; true for a random one; false for none.
  ckpt_path         A checkpoint to evaluate or resume from: a file, best,
                    last, all, or step:N for the state before step N.
  weights_only      false allows a checkpoint to run code when it is loaded.
  verbose, return_predictions

More keys, all optional:
  base              Other configs that this file builds on.
{features}

To see the rest:
  --KEY.help            What is under a key: --checkpoint.help, --trainer.help
  --model.help CLASS    A class's arguments; by default, of the config's class.
                        Likewise for each other key that takes a class.

Recipes: {recipes}"""
CLASS_TOPICS = ("model", "data", "optimizer", "lr_scheduler")
INTERVAL = f"  --lr_scheduler.interval {{step,epoch}}\n{'':24}When it steps. pl_train's schedules default to step."


def overview() -> str:
    return OVERVIEW.format(commands="\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items()))


def for_command(command: str) -> str:
    from pl_train.config.files import recipes

    own = OWN_FLAGS.get(command, {})
    return COMMAND.format(
        command=command,
        about=COMMANDS[command],
        flag="".join(f" {flag}" for flag in own if flag[0] != "["),
        flag_line="".join(f"\n  {flag.strip('[]'):<18}{meaning}" for flag, meaning in own.items()),
        features="\n".join(f"  {key:<16}  {text}" for key, text in features.keys().items()),
        recipes="\n         ".join(textwrap.wrap(", ".join(recipes()), 70)),
    )


def for_key(name: str, class_path: str | None, values: dict[str, Any]) -> str:
    """Return the help for the key `name`. `values` is the config so far, which may name the class that is meant."""
    from pl_train.config import keys

    if name in CLASS_TOPICS or (class_path and name.startswith("trainer.")):
        spec = values.get(name)
        return _for_class(name, class_path or (spec.get("class_path") if isinstance(spec, dict) else None))
    known = {key.name: key for top in keys.all_keys() for key in (top, *top.rows())}
    if name not in known:
        raise ConfigError(f"--{name}.help: there is no help for '{name}'.{suggest(name, [*known, *CLASS_TOPICS])}")
    key, width = known[name], min(shutil.get_terminal_size().columns, 100) - 1
    lines = [*textwrap.wrap(key.meaning, width), ""] if key.parts else []
    for row in key.rows() or [key]:
        default = "required" if row.default is keys.REQUIRED else f"default: {row.default_text}"
        heading = f"{'  ' if '[]' in row.name else '--'}{row.name} {keys.type_text(row.hint)}  ({default})"
        lines += textwrap.wrap(heading, width, subsequent_indent=" " * 8, break_on_hyphens=False)
        lines += textwrap.wrap(row.meaning, width, initial_indent=" " * 4, subsequent_indent=" " * 4)
    return "\n".join(lines)


def _for_class(name: str, class_path: str | None) -> str:
    from pl_train.compat import cli
    from pl_train.config import explain, schema
    from pl_train.config.reading import TORCH_MODULES
    from pl_train.runtime.isolation import isolated

    if not class_path:
        raise ConfigError(f"--{name}.help needs a class, as in `--{name}.help module.Class`, or a --config with one.")
    if name in TORCH_MODULES and hasattr(TORCH_MODULES[name], class_path):  # as in a config
        class_path = f"{TORCH_MODULES[name].__name__}.{class_path}"
    with isolated(), redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        if "." in class_path:
            explain.refuse_old_package(explain.import_class(class_path))
        try:
            cli.read(schema.bare_call({}), "fit", lambda parser: parser.parse({}, [f"--{name}.help={class_path}"], []))
        except ArgumentError as error:
            if "dot import path" in str(error):
                raise ConfigError(f"--{name}.help: no class '{class_path}' is known. Give its import path.") from None
            raise ConfigError(" ".join(str(error).split())[:400]) from None
    # jsonargparse opens with a usage line that only repeats the options.
    text = printed.getvalue()
    text = text[max(0, text.find("Help for --")) :].rstrip()
    return f"{text}\n{INTERVAL}" if name == "lr_scheduler" else text


def printed_config(config: "Config", flags: str) -> str:
    from pl_train.config.checked import Config
    from pl_train.runtime.isolation import isolated

    chosen = set(flags.replace("skip_unset", "skip_null").split(",")) - {"true", ""}
    if unknown := chosen - {"skip_null", "skip_default"}:
        raise ConfigError(f"--print_config takes skip_null and skip_default, not '{min(unknown)}'.")
    with isolated():
        defaults = Config([], []).values if "skip_default" in chosen else {}
    # A null that was set explicitly may override a default that is not null.
    given, skips_null = config.given, "skip_null" in chosen

    def shorten(value: Any, default: Any, at: str) -> Any:
        if isinstance(value, list):
            return [shorten(item, None, f"{at}{n}.") for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        default = default if isinstance(default, dict) else {}
        return {
            name: shorten(item, default.get(name), f"{at}{name}.")
            for name, item in value.items()
            if not (name in default and item == default[name])
            and not (skips_null and item is None and f"{at}{name}" not in given)
        }

    return config.to_yaml(shorten(config.values, defaults, ""))
