"""Tokenize a text or JSONL file once, in chunks, into files that are then memory-mapped."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from filelock import FileLock

from pl_train.errors import ConfigError, suggest
from pl_train.runtime.files import atomic_path
from pl_train.tasks._text import PYTHON_DOCS, open_text

TOKEN = np.dtype("<u4")
END = np.dtype("<i8")
_FORMAT = 1
_CHUNK = 1 << 16  # Characters that are tokenized at once.
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def is_jsonl(path: str) -> bool:
    return Path(path).suffix.lower() in {".jsonl", ".ndjson", ".json"}


def _records(file: TextIO, path: str, field: str) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        where = f"data.path: line {number} of '{path}'"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"{error.msg} (column {error.pos + 1})"
            raise ConfigError(f"{where} is not JSON: {problem}. JSONL has one complete object per line.") from None
        if not isinstance(record, dict):
            raise ConfigError(f'{where} is not an object such as {{"{field}": "..."}}. JSONL has one on each line.')
        if field not in record:
            hint = suggest(field, record)
            raise ConfigError(f"{where} has no '{field}' (data.field), only {list(record)[:8]}.{hint}")
        if not isinstance(text := record[field], str):
            raise ConfigError(f"{where} has {json.dumps(text)[:40]} as its '{field}', which must be a string.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ConfigError(f"{where} has half of a surrogate pair in its '{field}', which is not text.") from None
        if text.strip():
            yield text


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


def _write(folder: Path, path: str, tokenizer: Any, field: str, paragraphs: bool) -> None:
    end_of_text = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with open_text(path) as file, (folder / "tokens").open("wb") as tokens, (folder / "ends").open("wb") as ends:

        def end_document() -> None:
            ends.write(np.array(tokens.tell() // TOKEN.itemsize, END).tobytes())

        if is_jsonl(path) or paragraphs:
            for group in _groups(_records(file, path, field) if is_jsonl(path) else _paragraphs(file)):
                for ids in tokenizer(group, verbose=False)["input_ids"]:
                    tokens.write(np.array(ids if ids[-1:] == end_of_text else ids + end_of_text, TOKEN).tobytes())
                    end_document()
        else:
            for chunk in _chunks(file):
                ids = tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"]
                tokens.write(np.array(ids, TOKEN).tobytes())
            end_document()


def cached_tokens(path: str, tokenizer: Any, field: str, paragraphs: bool, cache_dir: str | Path | None) -> Path:
    """Tokenize if not cached. Return a folder with `tokens`, and `ends`: each document's end offset in `tokens`."""
    if cache_dir is None:
        cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pl-train", "tokens")
    if path == PYTHON_DOCS:
        with open_text(path) as file:
            source: Any = file.read()
    else:
        status = Path(path).stat()  # Hashing the contents would make every rank read all of it at every start.
        source = [str(Path(path).resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    key = json.dumps([_FORMAT, source, rules, tokenizer.eos_token_id, field, paragraphs])
    folder = Path(cache_dir).expanduser() / hashlib.sha256(key.encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # One rank tokenizes while the others wait.
            if not folder.is_dir():
                with atomic_path(folder) as partial:
                    partial.mkdir()
                    _write(partial, path, tokenizer, field, paragraphs)
    except OSError as error:
        raise ConfigError(f"Cannot cache tokens in '{folder.parent}' ({error.strerror}). Set data.cache_dir.") from None
    return folder
