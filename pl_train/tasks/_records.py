"""The records of a JSONL file or a JSON array, each with its place for an error."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from pl_train.errors import ConfigError, suggest

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
Message = dict[str, Any]


class Completion(NamedTuple):
    """A prompt, and the text to learn after it."""

    prompt: str
    completion: str


class Conversation(NamedTuple):
    """Messages, of which the first `given` are only context."""

    messages: list[Message]
    given: int = 0
    tools: Any = None


class BadRecord(Exception):
    """What is wrong with a record, as the end of a sentence that begins with its place."""


def records(file: TextIO, key: str, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each record after its place, such as "line 3"."""
    is_first = True
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        is_array, is_first = is_first and line.lstrip().startswith("["), False
        try:
            found = json.loads(line + file.read() if is_array else line)
        except json.JSONDecodeError as error:
            line_number, column = (number + error.lineno - 1, error.colno) if is_array else (number, error.pos + 1)
            raise ConfigError(
                f"{key}: line {line_number} of '{path}' is not JSON: {error.msg} (column {column}). "
                "JSONL has one complete object per line, and a JSON file one array of them."
            ) from None
        except (RecursionError, ValueError) as error:
            raise ConfigError(f"{key}: line {number} of '{path}' cannot be read: {error}.") from None
        yield from (
            ((f"record {n}", each) for n, each in enumerate(found, 1)) if is_array else [(f"line {number}", found)]
        )


def content_of(record: Any, field: str) -> str | Completion | Conversation:
    if not isinstance(record, dict):
        raise BadRecord(f'is not an object such as {{"{field}": "..."}}. JSONL has one on each line.')
    # A table that was saved as JSON has null for each key that a row lacks.
    record = {key: value for key, value in record.items() if value is not None or key == "text"}
    if record.keys() & {"messages", "prompt"} and record.get("text", "") is None:
        del record["text"]
    if field in record and not (isinstance(record[field], list) and field != "text"):
        return _text(record[field], f"its '{field}'")
    if field in record or (field == "text" and "messages" in record):
        messages = messages_in(record[field if field in record else "messages"])
        if record.get("system") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(record["system"], "its 'system'")})
        return Conversation(messages, 0, _tools(record))
    if field == "text" and record.keys() >= {"prompt", "completion"}:
        prompt, completion = record["prompt"], record["completion"]
        if isinstance(prompt, list) and isinstance(completion, list):
            return Conversation(messages_in(prompt + completion), len(prompt), _tools(record))
        return Completion(_text(prompt, "its 'prompt'"), _text(completion, "its 'completion'"))
    others = " It has no 'messages' either, nor 'prompt' and 'completion'." * (field == "text")
    raise BadRecord(f"has no '{field}' (data.field), only {list(record)[:8]}.{suggest(field, record) or others}")


def _tools(record: dict[str, Any]) -> Any:
    if not isinstance(tools := record.get("tools") or None, list | None):
        raise BadRecord("has 'tools' that are not a list.")
    return tools


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"has {json.dumps(value)[:40]} as {what}, which must be a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRecord(f"has half of a surrogate pair in {what}, which is not text.") from None
    return value


def messages_in(given: Any) -> list[Message]:
    if not (isinstance(given, list) and given):
        raise BadRecord(f"has {json.dumps(given)[:40]} as its messages, which must be a list of one or more.")
    return [_message(each, number) for number, each in enumerate(given, 1)]


def _message(given: Any, number: int) -> Message:
    if not (isinstance(given, dict) and "role" in given and ("content" in given or given.get("tool_calls"))):
        raise BadRecord(f"has {json.dumps(given)[:60]} as message {number}, which needs a 'role' and a 'content'.")
    if (role := given["role"]) not in ROLES:  # else a misspelt assistant would not be learned from
        raise BadRecord(f"has the role {json.dumps(role)[:40]} in message {number}. Roles are {', '.join(ROLES)}.")
    if given.get("weight") not in (None, 0, 1):
        raise BadRecord(f"has a 'weight' in message {number} that is neither 0 nor 1.")
    content = given.get("content")
    if content is None and given.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(isinstance(each, dict) and each.get("type") == "text" for each in content):
        content = "".join(_text(each.get("text"), f"a part of message {number}") for each in content)
    # A template would take a null as given.
    others = {key: value for key, value in given.items() if value is not None}
    return others | {"content": _text(content, f"the content of message {number}")}
