"""Turns a conversation, or a prompt and its completion, into tokens, and marks those that the loss covers."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from pl_train.compat.pretrained import on_date
from pl_train.errors import first_line
from pl_train.tasks._records import BadRecord, Completion, Conversation, Message

DATE = datetime(2025, 1, 1)  # for a template that prints today's, which would make each day's run another
QUESTION = {"role": "user", "content": "?"}
Span = tuple[int, int]


class Example(NamedTuple):
    """It ends with its last target. Nothing predicts its first token, so that is none."""

    ids: list[int]
    is_target: list[bool]


def render(tokenizer: Any, messages: list[Message], tools: Any = None, opens_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise BadRecord(
            f"has messages, but the tokenizer '{tokenizer.name_or_path}' has no chat template. Use an "
            "instruction-tuned model, or records with 'prompt' and 'completion'."
        )
    try:
        with on_date(DATE):
            return tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=opens_answer
            )
    except Exception as error:  # a template is a program, and raises what it likes
        raise BadRecord(f"is refused by the chat template: {first_line(error)}") from None


def prompt_ids(tokenizer: Any, prompt: str | list[Message]) -> list[int]:
    """The tokens that an answer follows."""
    if not isinstance(prompt, str):
        return _ids(tokenizer, render(tokenizer, prompt, opens_answer=True))
    ids = tokenizer(prompt, verbose=False)["input_ids"]
    is_closed = tokenizer("a")["input_ids"][-1] == tokenizer.eos_token_id  # some end every text with it
    return ids[:-1] if is_closed else ids


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def examples(tokenizer: Any, content: Completion | Conversation) -> Iterator[Example]:
    if isinstance(content, Completion):
        yield _completion(tokenizer, content)
        return
    if not tokenizer.is_fast:
        raise BadRecord("has messages, which need a tokenizer that gives offsets: one with a tokenizer.json.")
    for text, spans in _texts(tokenizer, content):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        marks: list[bool] = []
        left = spans[::-1]
        for begin, end in encoded["offset_mapping"]:
            while left and begin >= left[-1][1]:
                left.pop()
            marks.append(bool(marks and left and end > left[-1][0]))
        if not any(marks):
            raise BadRecord("has an answer of which the chat template leaves nothing.")
        length = len(marks) - marks[::-1].index(True)
        yield Example(encoded["input_ids"][:length], marks[:length])


def _completion(tokenizer: Any, content: Completion) -> Example:
    prompt, ids = prompt_ids(tokenizer, content.prompt), prompt_ids(tokenizer, "".join(content))
    if ids[: len(prompt)] != prompt:  # a token spans both, which it cannot when the model is given the prompt alone
        # After a line break, since SentencePiece would begin it with a space.
        line_break, after = _ids(tokenizer, "\n"), _ids(tokenizer, f"\n{content.completion}")
        is_apart = after[: len(line_break)] == line_break
        ids = prompt + (after[len(line_break) :] if is_apart else _ids(tokenizer, content.completion))
    if tokenizer.eos_token_id is not None and (len(ids) == len(prompt) or ids[-1] != tokenizer.eos_token_id):
        ids = [*ids, tokenizer.eos_token_id]
    if len(ids) <= (first := max(len(prompt), 1)):
        raise BadRecord("has nothing to learn: its 'completion' is empty.")
    return Example(ids, [n >= first for n in range(len(ids))])


def _texts(tokenizer: Any, conversation: Conversation) -> list[tuple[str, list[Span]]]:
    """The conversation as text, with each answer's characters.

    An answer is what the template adds to its prompt. Some templates rewrite a turn once another follows, as by
    dropping its reasoning. Such a turn gets a text of its own, so that each is learned as it will be generated.
    """
    messages, given, tools = conversation
    texts: list[tuple[str, list[Span]]] = []
    for n, message in enumerate(messages):
        if n < given or message["role"] != "assistant" or message.get("weight") == 0:
            continue
        text = render(tokenizer, messages[: n + 1], tools)
        start = _start_of_answer(tokenizer, messages[:n], text, tools)
        for key in filter(message.get, ("tool_calls", "function_call")):
            without = {name: value for name, value in message.items() if name != key}
            if text == render(tokenizer, [*messages[:n], without], tools):
                raise BadRecord(f"has '{key}' in message {n + 1}, which the chat template ignores.")
        text, last = _with_end_of_turn(tokenizer, text, messages[: n + 2], n, tools), n
        trimmed = text.rstrip()
        # The line break after an end-of-turn token is never generated. Without such a token, it ends the turn itself.
        if _ids(tokenizer, trimmed[-200:])[-1] in tokenizer.added_tokens_decoder:
            text = trimmed
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, (start, len(text))]))
    if not texts:
        raise BadRecord("has no message of the assistant to learn from.")
    _refuse_ignored(tokenizer, messages[: last + 1], tools, texts[-1][0])
    return texts


def _refuse_ignored(tokenizer: Any, messages: list[Message], tools: Any, text: str) -> None:
    """The answers would be learned without what they refer to."""
    if tools and render(tokenizer, messages, tools) == render(tokenizer, messages):
        raise BadRecord("has 'tools', which the chat template ignores.")
    for n, message in enumerate(messages):
        if message["role"] != "assistant" and message["content"].strip() not in text:
            other = [*messages[:n], message | {"content": f"{message['content']}?"}, *messages[n + 1 :]]
            if render(tokenizer, other, tools) == render(tokenizer, messages, tools):
                raise BadRecord(f"has the role {message['role']} in message {n + 1}, which the chat template ignores.")


def _with_end_of_turn(tokenizer: Any, text: str, messages: list[Message], n: int, tools: Any) -> str:
    """`text`, which ends with message `n`, up to the token at which generation stops."""
    ending = _ending(tokenizer, repr(tokenizer.chat_template))
    if ending == ("", ""):  # the next turn's first token ends this one
        following = render(tokenizer, [*messages, QUESTION][: n + 2], tools).removeprefix(text)
        first = _ids(tokenizer, following)[0]
        return text + str(tokenizer.added_tokens_decoder.get(first, tokenizer.eos_token or ""))
    return text.removesuffix(ending[0]) + ending[1] if ending and text.endswith(ending[0]) else text


@lru_cache(maxsize=1)
def _ending(tokenizer: Any, template: str) -> tuple[str, str] | None:
    """What the template writes after an answer, and how much of that is the answer's."""
    with suppress(BadRecord):
        chats = [[QUESTION, {"role": "assistant", "content": each}] for each in "ab"]
        texts = [render(tokenizer, each) for each in chats]
        tail = os.path.commonprefix([each[::-1] for each in texts])[::-1]  # noqa: RUF071
        if texts[0] != render(tokenizer, chats[0], opens_answer=True):
            return tail, tail
        # It ignores whether a generation prompt is asked for, so it may always write one.
        special = [str(each) for each in map(tokenizer.added_tokens_decoder.get, _ids(tokenizer, tail)) if each]
        return tail, "".join(tail.partition(special[0])[:2]) if special else tail
    return None


def _start_of_answer(tokenizer: Any, before: list[Message], text: str, tools: Any) -> int:
    if before and text.startswith(prompt := render(tokenizer, before, tools, opens_answer=True)):
        return len(prompt)
    # There is no prompt, or it opens the answer in another way, as with `<think>`. The turns before must be the same.
    if before and not text.startswith(
        render(tokenizer, before, tools).rstrip().removesuffix(tokenizer.eos_token or "")
    ):
        raise BadRecord(
            f"has an answer in message {len(before) + 1} with which the chat template writes the messages before it "
            "differently, so the model would learn from a prompt that it is never given."
        )
    others = (render(tokenizer, [*before, {"role": "assistant", "content": each}], tools) for each in "ab")
    return len(os.path.commonprefix([text, *others]))  # noqa: RUF071, as these are no paths
