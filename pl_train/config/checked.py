"""One config, merged, interpolated and checked against the classes that it names."""

import copy
import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from pl_train.compat import cli
from pl_train.compat.cli_parser import COMMAND_ARGUMENTS, Parser
from pl_train.compat.trainer import TRAINER_DEFAULTS
from pl_train.config import entry_point, explain, interpolation, limits, project, schema, source_choice
from pl_train.config.interpolation import leaves
from pl_train.config.layers import OURS, Source
from pl_train.config.reading import Reading
from pl_train.config.references import escape
from pl_train.errors import ConfigError, MayNeedCli, abbreviate
from pl_train.feature import Section, Start
from pl_train.runtime import saved_source, yaml_files
from pl_train.runtime.checkpoint_io import plain
from pl_train.runtime.layout import Layout


class Config:
    """A checked config for one command. `values` has all keys as plain data, and `settings` ours as objects.

    In `values`, a key of ours that the project's CLI also defines is under `pl_train`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        overrides: Sequence[tuple[str, Any]],
        objects: dict[str, Any] | None = None,
        command: str = "fit",
    ) -> None:
        """`objects` holds a `model` or `data` that was made in Python, and takes the place of the config's."""
        self.objects, self.command = objects or {}, command
        self.keys_of_call: set[str] = set()  # the top-level keys that were overridden for one call of a `Run`
        self.saved_source = source_choice.asked_for(sources, overrides, command) or saved_source.current()
        saved_source.use(self.saved_source)
        self._entry = entry_point.find(sources, overrides, command)
        if self._entry and self.objects:
            raise ConfigError(f"cli builds the model and the data itself, so it takes no {min(self.objects)}=.")
        try:
            cli.read(self._call(), command, partial(self._read, sources, overrides))
        except MayNeedCli as error:
            advice = "" if self._entry else entry_point.advice(sources, command, error.is_certain)
            raise ConfigError(f"{error}{advice}") from None

    def _call(self) -> cli.Call:
        return project.load(self._entry) if self._entry else schema.bare_call(self.objects)

    def activate(self) -> None:
        """Put the process in the state that the user's imports and script had left it in, or run them in a new one."""
        saved_source.use(self.saved_source)
        call = self._call()
        if hasattr(self._reading, "parsed"):
            explain.import_classes(self._reading.resolved, self.layers)
        else:
            cli.read(call, self.command, self._reading.parse)

    def serves(self, command: str) -> bool:
        """Whether reading the sources for `command` would give this again."""
        return command == self.command or not (self._entry or self._reading.has_sections)

    @property
    def settings(self) -> Any:
        return self._reading.settings

    @property
    def averaged(self) -> list[str]:
        """The checkpoints, if `ckpt_path` is a list of them."""
        if (names := self._reading.averaged) is not None and not (
            names and all(isinstance(each, str) and each for each in names)
        ):
            raise ConfigError(f"ckpt_path takes one checkpoint, or for export a list of them, and not {names!r:.60}.")
        return names or []

    def _read(self, sources: Sequence[Source], overrides: Sequence[tuple[str, Any]], parser: Parser) -> None:
        overrides = self._with_cli(overrides, parser) if self._entry else overrides
        reading = Reading(parser, sources, overrides, self.command, list(self.objects), bool(self._entry))
        self._reading, self.layers, self.secrets, self.notes = reading, reading.layers, reading.secrets, reading.notes
        self.hidden_keys = [key for key in schema.OWN_KEYS if key in parser.keys]
        self.project_keys = parser.keys if self._entry else []
        self.name: str = self.settings.run.name or self.layers.name or "run"
        self.files, self.names_run = self.layers.files, self.layers.names_run
        flags = (key[1:] if key[0] == OURS else key for key in self.layers.flags if key[0] not in self.hidden_keys)
        self.flags = list(filter(None, flags))
        if self.settings.run.use_saved_source and not self.saved_source:
            origin = self.layers.origin(tuple(source_choice.KEY.split(".")))
            raise ConfigError(f"{origin}: only the flag `--{source_choice.KEY} true` can run a run's own code.")

        self.values = self._their_values(parser)
        ours = json.loads(json.dumps(dataclasses.asdict(self.settings), default=str))
        hidden = {key: ours.pop(key) for key in self.hidden_keys}
        self.values |= ours | ({OURS: hidden} if hidden else {})
        interpolation.note_parsed_secrets(self.secrets, self.layers.values, reading.resolved, self.values)
        self.secrets = replace(self.secrets, public=f"{self.masked} {Path.cwd()}")
        for key, given in self.objects.items():
            self._describe_object(key, given)
        with self.secrets.hidden_in_errors():
            limits.check_trainer(self.values["trainer"])
            limits.check_optimizer(self.values["optimizer"])
            limits.check_paths(self.settings)
        for place in project.enclosing_blocks(self._call()):
            self.notes.append(f"The `with` block at {place} ends before the run begins, so it has no effect on it.")

    def _with_cli(self, overrides: Sequence[tuple[str, Any]], parser: Parser) -> list[tuple[str, Any]]:
        """Move the flags that are the script's own, and no key of its CLI, into the value of `cli`."""
        assert self._entry
        own, kept = {words[0].partition("=")[0]: words for words in self._entry.own_flags}, []
        for name, value in overrides:
            words = list(getattr(value, "words", ()))
            if words and words[0] in self._call().taken and name.partition(".")[0] not in parser.keys:
                own[f"--{name}"] = words
            else:
                kept.append((name, value))
        return [*kept, (f"{OURS}.cli", escape(replace(self._entry, own_flags=list(own.values())).text))]

    def _their_values(self, parser: Parser) -> dict[str, Any]:
        reading, namespace = self._reading, self._reading.parsed.own
        written = parser.dump(namespace, with_links=False)
        values = parser.dump(namespace, with_links=True) if parser.link_targets else copy.deepcopy(written)
        # jsonargparse does not write an argument whose help is suppressed.
        unlisted = {key: reading.resolved[key] for key in parser.unlisted_keys if key in reading.resolved}
        values = dict.fromkeys(schema.LIGHTNING_KEYS) | values | unlisted
        values = {key: value for key, value in values.items() if key in (*schema.LIGHTNING_KEYS, *parser.keys)}
        values["trainer"] |= {name: each for name, each in TRAINER_DEFAULTS.items() if name not in values["trainer"]}
        written = {key: None for key in parser.classes if key in values and key not in parser.link_targets} | written
        self._unwritten = _only_in(values, written | unlisted) if self._entry else []

        # Unset, the seed is LightningCLI's: 0. Only an explicit `true` asks for a random one.
        seed, is_set = namespace.get("seed_everything"), "seed_everything" in reading.resolved
        if seed is None or (seed is True and (not is_set or "PL_GLOBAL_SEED" in os.environ)):
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        values["seed_everything"] = seed
        if values["lr_scheduler"] and reading.scheduler:
            values["lr_scheduler"]["interval"] = reading.scheduler["interval"]
            if inner := reading.scheduler["schedulers"]:
                values["lr_scheduler"]["init_args"]["schedulers"] = inner
            if reading.scheduler["leaves_mode"]:
                values["lr_scheduler"]["init_args"]["mode"] = None

        now, given = dict(leaves(values)), dict(leaves(reading.resolved))
        linked = [tuple(key.split(".")) for key in parser.link_targets]
        if ignored := [".".join(key) for key in linked if given.get(key) not in (None, now.get(key, ...))]:
            self.notes.append(f"{self.settings.cli} links {abbreviate(ignored)}, so the config's value is not used.")
        return values

    @property
    def given(self) -> set[str]:
        """The dotted keys that a file or flag has set."""
        return {".".join(key) for key in self.layers.origins}

    def _is_flag(self, key: str) -> bool:
        return any(flag[0] == key for flag in self.flags)

    def asks_for(self, key: str) -> bool:
        """Whether a flag sets our `key` for this very command, and is not just repeated from the run's `fit`."""
        return self._is_flag(key) and (self.names_run or key in self.keys_of_call)

    def turns_off(self, key: str) -> bool:
        return self._is_flag(key) and not getattr(self.settings, key)

    @property
    def masked(self) -> dict[str, Any]:
        """The values without secrets: what may be stored and logged."""
        return copy.deepcopy(self.secrets.mask(self.values))

    @property
    def sections(self) -> list[Section]:
        """Those that are switched on."""
        return [section for key in schema.SECTIONS if (section := getattr(self.settings, key))]

    def validate(self, command: str, layout: Layout) -> Layout:
        """Refuse keys that do not combine, and return the layout as the sections have adjusted it."""
        if not self.values["model"] and not self._entry:
            advice = entry_point.advice(self.files, command, is_certain=False)
            raise ConfigError(f"model: the config names no model. Add `model: {{class_path: model.Net}}`.{advice}")
        if self.averaged:
            raise ConfigError("ckpt_path: only export averages a list. For another command, give it as weights.path.")
        if self.values["trainer"]["barebones"]:
            raise ConfigError("trainer.barebones disables the logging and saving that pl-train needs.")
        if layout.accelerator == "mps":
            keys = [key for section in self.sections for key in section.unusable_on_mps(command)]
            keys += ["trainer.precision: 64-true"] * str(self.values["trainer"]["precision"]).startswith("64")
            if keys:
                advice = "Leave that out, or add `--trainer.accelerator cpu`."
                raise ConfigError(f"{', '.join(keys)} cannot work on this Mac's GPU (MPS). {advice}")
        for section in self.sections:
            layout = section.configure_ranks(layout)
            section.validate(self, command, layout.size)
        return layout

    def launch(self, command: str | None, seed: int | None, ckpt_path: str | None, driver: cli.Driver) -> None:
        """Have the CLI build the objects and run `command`, if there is one."""
        arguments = {name: getattr(self.settings, name) for name in COMMAND_ARGUMENTS} | {"ckpt_path": ckpt_path}
        cli.run(self._call(), self._reading.parsed.telling(seed, arguments), command, driver)

    def for_run(self, start: Start) -> dict[str, Any]:
        """The values to store with a run: its directory and seed filled in, and no one-time permissions."""
        values = copy.deepcopy(self.values)
        values["seed_everything"] = False if start.seed is None else start.seed
        schema.holder(values, "weights_only")["weights_only"] = None
        schema.own(values, "run").update(dir=start.run_dir.name, name=self.name)
        for key, name in (each.split(".") for each in schema.section_keys("one_time")):
            if section := schema.own(values, key):
                section[name] = False
        return values

    def to_yaml(self, values: dict[str, Any]) -> str:
        """Text that reads back as `values`. What the CLI links is left out, since it is linked again."""
        values = copy.deepcopy(values)
        for *parents, name in self._unwritten:
            owner = values
            for parent in parents:
                owner = owner.get(parent) or {}
            owner.pop(name, None)
        as_is = () if self._reading.is_escaped else self._reading.left_alone
        values = {key: self.secrets.mask(each, str if key in as_is else escape) for key, each in values.items()}
        return yaml_files.to_yaml(values | self._reading.other_commands)

    def _describe_object(self, key: str, given: Any) -> None:
        explain.refuse_old_package(type(given))
        base = LightningModule if key == "model" else LightningDataModule
        if not isinstance(given, base):
            raise ConfigError(f"{key}= takes a {base.__name__} object, and got {given!r:.60}.")
        arguments = {name: value for name, value in plain(given.hparams).items() if not name.startswith("_")}
        described = {"class_path": f"{type(given).__module__}.{type(given).__qualname__}", "init_args": arguments}
        self.values[key] = json.loads(json.dumps(described, default=str))


def _only_in(first: Any, second: Any) -> list[tuple[str, ...]]:
    """The keys of `first` that `second` lacks."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return []
    inner = [(name, *key) for name in first if name in second for key in _only_in(first[name], second[name])]
    return [(name,) for name in first if name not in second] + inner
