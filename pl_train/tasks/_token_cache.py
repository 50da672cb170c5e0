"""Tokenize a text or JSON file once, in chunks, into files that are then memory-mapped."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from pl_train.errors import ConfigError
from pl_train.runtime.files import atomic_path, local_path
from pl_train.runtime.locks import file_lock
from pl_train.tasks._chat import examples
from pl_train.tasks._records import BadRecord, Conversation, content_of, records
from pl_train.tasks._text import PYTHON_DOCS, open_text

TOKEN = np.dtype("<u4")
END = np.dtype("<i8")
_FORMAT = 2
_CHUNK = 1 << 16  # Characters that are tokenized at once.
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def is_jsonl(path: str) -> bool:
    return Path(path).suffix.lower() in {".jsonl", ".ndjson", ".json"}


def _documents(file: TextIO, key: str, path: str, field: str, add: Callable[[str, Any], None]) -> Iterator[str]:
    """Yield the records that are plain text. The others go to `add`, with their place."""
    first: tuple[str, bool] | None = None
    for place, record in records(file, key, path):
        try:
            is_text = isinstance(content := content_of(record, field), str)
            if is_text != (first := first or (place, is_text))[1]:
                kinds = ["an example with an answer", "plain text"]
                raise BadRecord(f"is {kinds[is_text]}, and {first[0]} is {kinds[first[1]]}. A file holds one kind.")
            if not isinstance(content, str):
                add(place, content)
            elif content.strip():
                yield content
        except BadRecord as problem:
            raise ConfigError(f"{key}: {place} of '{path}' {problem}") from None


def _paragraphs(file: TextIO) -> Iterator[str]:
    return ("".join(lines).rstrip() for blank, lines in groupby(file, str.isspace) if not blank)


def _chunks(file: TextIO) -> Iterator[str]:
    """Read the file in chunks that end at a word boundary, where tokenizers split too."""
    rest = ""
    while more := file.read(_CHUNK):
        text = rest + more
        cut = found.end() if len(more) == _CHUNK and (found := _LAST_WORD_END.match(text)) else len(text)
        yield text[:cut]
        rest = text[cut:]
    if rest:
        yield rest


def _groups(documents: Iterator[str]) -> Iterator[list[str]]:
    group, characters = [], 0
    for document in documents:
        group.append(document)
        characters += len(document)
        if characters >= _CHUNK:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _write(folder: Path, key: str, path: str, tokenizer: Any, field: str, paragraphs: bool) -> None:
    end_of_text = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with open_text(path, key) as file, ExitStack() as stack:
        names = ("tokens", "ends", "targets", "places")
        tokens, ends, targets, places = (stack.enter_context((folder / name).open("wb")) for name in names)
        about: dict[str, Any] = {}

        def end_document() -> None:
            ends.write(np.array(tokens.tell() // TOKEN.itemsize, END).tobytes())

        def add_examples(place: str, content: Any) -> None:
            about["unit"], number = place.split()
            about["is_chat"] = about.get("is_chat") or isinstance(content, Conversation)
            for example in examples(tokenizer, content):
                tokens.write(np.array(example.ids, TOKEN).tobytes())
                targets.write(bytes(example.is_target))
                places.write(np.array(int(number), END).tobytes())
                end_document()

        stack.callback(lambda: (folder / "about.json").write_text(json.dumps(about)))
        if is_jsonl(path) or paragraphs:
            for group in _groups(
                _documents(file, key, path, field, add_examples) if is_jsonl(path) else _paragraphs(file)
            ):
                for ids in tokenizer(group, verbose=False)["input_ids"]:
                    tokens.write(np.array(ids if ids[-1:] == end_of_text else ids + end_of_text, TOKEN).tobytes())
                    end_document()
        else:
            for chunk in _chunks(file):
                ids = tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"]
                tokens.write(np.array(ids, TOKEN).tobytes())
            end_document()


def cached_tokens(
    key: str, path: str, tokenizer: Any, field: str, paragraphs: bool, cache_dir: str | Path | None
) -> Path:
    """Tokenize the file of the config's `key`, if it is not cached.

    Return a folder with `tokens`, and `ends`: each document's end offset in them. Examples with answers also have
    `targets`, a byte for each token; `places`, the number of each one's line or record; and a filled `about.json`.
    """
    if cache_dir is None:
        cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pl-train", "tokens")
    if path == PYTHON_DOCS:
        with open_text(path) as file:
            source: Any = file.read()
    else:
        status = Path(path).stat()  # Hashing the contents would make every rank read all of it at every start.
        source = [str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    template = [tokenizer.chat_template, tokenizer.special_tokens_map]
    identity = json.dumps([_FORMAT, source, rules, template, tokenizer.eos_token_id, field, paragraphs])
    folder = local_path(cache_dir, "data.cache_dir") / hashlib.sha256(identity.encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(folder.with_suffix(".lock")):  # One rank tokenizes while the others wait.
            if not folder.is_dir():
                with atomic_path(folder) as partial:
                    partial.mkdir()
                    _write(partial, key, path, tokenizer, field, paragraphs)
    except OSError as error:
        raise ConfigError(f"Cannot cache tokens in '{folder.parent}' ({error.strerror}). Set data.cache_dir.") from None
    return folder
