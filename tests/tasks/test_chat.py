"""Conversations, and prompts with completions."""

import json
import random

import chats
import pytest
import torch
import transformers
from chats import turns, write_lines
from helpers import assert_same_run, remarks, write_config

from pl_train.errors import ConfigError
from pl_train.tasks import CausalLM, TokenText

IGNORED = -100


@pytest.fixture
def with_template(tiny_chat, tmp_path):
    def folder(template):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_chat)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        return str(tmp_path / "tokenizer")

    return folder


def targets_of(loader):
    """Each token that the loss covers, after the tokens that the model is given for it."""
    rows = [row for inputs, targets in loader for row in zip(inputs.tolist(), targets.tolist(), strict=True)]
    return [(ids[: n + 1], token) for ids, targets in rows for n, token in enumerate(targets) if token != IGNORED]


def learned(data, loader=None):
    return data.tokenizer.decode([token for _, token in targets_of(loader or data.val_dataloader())])


def by_growing_prefixes(tokenizer, messages):
    def render(count, **options):
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    for n in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        prompt, whole = render(n, add_generation_prompt=True), render(n + 1)
        assert whole[: len(prompt)] == prompt
        end_of_turn = max(at for at, token in enumerate(whole) if token in tokenizer.added_tokens_decoder)
        yield from ((whole[:at], whole[at]) for at in range(len(prompt), end_of_turn + 1))


@pytest.mark.parametrize("template", chats.TEMPLATES)
@pytest.mark.parametrize("seed", range(3))
def test_the_mask_is_that_of_rendering_growing_prefixes(with_template, tmp_path, template, seed):
    draw = random.Random(seed)
    conversations = [chats.conversation(draw) for _ in range(12)]
    path = write_lines(tmp_path / "c.jsonl", [{"messages": each} for each in conversations])
    batching = draw.choice([{"batch_size": 5}, {"batch_size": 1}])
    data = TokenText(with_template(chats.TEMPLATES[template]), path, context=999, val_fraction=1, **batching)
    expected = [pair for each in conversations for pair in by_growing_prefixes(data.tokenizer, each)]
    assert targets_of(data.val_dataloader()) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": turns("is", "fox", "is", "4.", "the")}, "fox<end>4.<end>"),
        ({"messages": turns("is", "")}, "<end>"),
        ({"messages": turns("is", [{"type": "text", "text": "fox"}])}, "fox<end>"),
        ({"messages": [*turns("is"), {"role": "assistant", "content": "a", "weight": 0}, *turns("is", "b")]}, "b<end>"),
        ({"prompt": turns("is", "a", "is"), "completion": turns("", "b")[1:]}, "b<end>"),
        ({"prompt": "2+2 is", "completion": " 4."}, " 4.<end>"),
        ({"text": None, "messages": None, "prompt": "is", "completion": " 4."}, " 4.<end>"),
        ({"prompt": "the fo", "completion": "x<end>"}, "x<end>"),
    ],
)
def test_the_loss_covers_answers_and_their_ends(tiny_chat, tmp_path, record, expected):
    assert learned(TokenText(tiny_chat, write_lines(tmp_path / "c.jsonl", [record]), val_fraction=1)) == expected


def test_a_template_without_special_tokens_ends_a_turn_with_its_line_breaks(with_template, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    path = write_lines(tmp_path / "c.jsonl", [{"messages": turns("is", "fox", "is", "the")}])
    assert learned(TokenText(with_template(template), path, val_fraction=1)) == " fox\n\n the\n\n"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<over>{% endfor %}<turn>assistant:", "<over>"),
        (
            "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '<begin>' }}{{ m.content }}{% endfor %}"
            "{{ '<begin>' * add_generation_prompt }}",
            "<turn>",
        ),
    ],
    ids=["always opens an answer", "the next role ends a turn"],
)
def test_an_answer_ends_with_the_token_that_stops_generation(with_template, tmp_path, template, expected):
    path = write_lines(tmp_path / "c.jsonl", [{"messages": turns("is", "fox", "is", "the")}])
    data = TokenText(with_template(template), path, val_fraction=1)
    assert learned(data) == f"fox{expected}the{expected}" and len(data.val_dataloader().dataset) == 1


@pytest.mark.parametrize(("prompt", "completion"), [("a: ", "ab"), ("a: a", "b"), ("a:", " ab")])
def test_sentencepiece_adds_no_space_to_a_completion(tmp_path, prompt, completion):
    pieces = ["<unk>", "<s>", "</s>", "\n", "▁", "a", "b", ":", "▁a", "▁ab", "▁b"]
    merges = [("▁", "a"), ("▁a", "b"), ("▁", "b")]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=merges)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    path = write_lines(tmp_path / "c.jsonl", [{"prompt": prompt, "completion": completion}])
    ids, end = targets_of(TokenText(str(tmp_path / "tokenizer"), path, val_fraction=1).val_dataloader())[-1]
    assert tokenizer.decode([*ids, end]).removeprefix("<s> ") == "a: ab</s>"


def test_a_records_system_prompt_counts_unless_the_template_would_drop_it(tiny_chat, with_template, tmp_path):
    path = write_lines(tmp_path / "c.jsonl", [{"system": "Élise", "messages": turns("is", "fox")}])
    data = TokenText(tiny_chat, path, val_fraction=1)
    assert data.tokenizer.decode(targets_of(data.val_dataloader())[0][0]).startswith("<turn>system\nÉlise<end>")
    template = chats.TEMPLATES["headers"].replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ConfigError, match="role system in message 1, which the chat template ignores"):
        TokenText(with_template(template), path, val_fraction=1)


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(with_template, tmp_path):
    path = write_lines(tmp_path / "c.jsonl", [{"messages": turns("is", "fox")}])
    data = TokenText(with_template("{{ strftime_now('%F') }}" + chats.TEMPLATES["headers"]), path, val_fraction=1)
    assert data.tokenizer.decode(targets_of(data.val_dataloader())[0][0]).startswith("2025-01-01<begin>")


def test_an_array_as_an_editor_saves_it_equals_jsonl(tiny_chat, tmp_path):
    records = [{"messages": chats.conversation(random.Random(seed)), "id": seed} for seed in range(5)]
    text = "\ufeff\n" + json.dumps(records, indent=2, ensure_ascii=False)
    (tmp_path / "c.json").write_bytes(text.replace("\n", "\r\n").encode())
    files = tmp_path / "c.json", write_lines(tmp_path / "c.jsonl", records)
    array, lines = (targets_of(TokenText(tiny_chat, each, 999, val_fraction=1).val_dataloader()) for each in files)
    assert array == lines != []


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": []}, "list of one or more"),
        ({"messages": "hello"}, "list of one or more"),
        ({"messages": [{"from": "human", "value": "a"}]}, "message 1, which needs a 'role'"),
        ({"messages": [*turns("a"), {"role": "asistant", "content": "b"}]}, 'role "asistant" in message 2'),
        ({"messages": turns("a", None)}, "null as the content of message 2"),
        ({"messages": turns("a")}, "no message of the assistant"),
        ({"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{}]}]}, "chat template ignores"),
        ({"messages": turns("a", "b"), "tools": [{"name": "f"}]}, "'tools', which the chat template ignores"),
        ({"prompt": "a"}, "nor 'prompt' and 'completion'"),
        ({"prompt": "a", "completion": 4}, "4 as its 'completion'"),
        ({"text": "a"}, "is plain text, and (line|record) 1 is an example"),
    ],
)
@pytest.mark.parametrize("is_array", [False, True])
def test_a_bad_record_is_named_by_its_place(tiny_chat, tmp_path, record, message, is_array):
    path = write_lines(tmp_path / "c.json", records := [{"messages": turns("a", "b")}, record])
    if is_array:
        path.write_text(json.dumps(records, indent=1))
    with pytest.raises(ConfigError, match=f"data.path: {'record' if is_array else 'line'} 2 of .*{message}"):
        TokenText(tiny_chat, path)


def test_messages_need_a_template_that_takes_them(tiny_gpt2, with_template, tmp_path):
    path = write_lines(tmp_path / "c.jsonl", [{"messages": turns("a", "b")}])
    with pytest.raises(ConfigError, match=r"line 1 of .* no chat template"):
        TokenText(tiny_gpt2, path)
    with pytest.raises(ConfigError, match=r"line 1 of .* refused by the chat template: Roles must alternate"):
        TokenText(with_template("{{ raise_exception('Roles must alternate') }}"), path)


def test_another_template_is_not_served_from_the_cache(with_template, tmp_path):
    path = write_lines(tmp_path / "c.jsonl", [{"messages": turns("a", "b")}])
    texts = [learned(TokenText(with_template(chats.TEMPLATES[n]), path, val_fraction=1)) for n in ("turns", "headers")]
    assert texts == ["b<end>", "b<over>"]


def test_a_validation_file_leaves_all_of_the_other_to_train_on(tiny_chat, tmp_path):
    train, val = (write_lines(tmp_path / f"{n}.jsonl", [{"prompt": "is", "completion": n}] * 3) for n in "ab")
    data = TokenText(tiny_chat, train, val_path=val)
    assert (learned(data, data.train_dataloader()), learned(data)) == ("a<end>" * 3, "b<end>" * 3)
    with pytest.raises(ConfigError, match=r"data\.val_path: there is no file"):
        TokenText(tiny_chat, train, val_path="nowhere.jsonl")
    with pytest.raises(ConfigError, match=r"data\.val_path: line 1 of"):
        TokenText(tiny_chat, train, val_path=write_lines(val, [{}]))


def test_the_loss_is_hugging_faces_with_the_same_labels(tiny_chat, tmp_path, trainer):
    conversations = [chats.conversation(random.Random(seed)) for seed in range(5)]
    path = write_lines(tmp_path / "c.jsonl", [{"messages": each} for each in conversations])
    model, data = CausalLM(tiny_chat).eval(), TokenText(tiny_chat, path, 999, budget=999, val_fraction=1)
    pairs = [pair for each in conversations for pair in by_growing_prefixes(data.tokenizer, each)]
    with torch.no_grad():
        losses = [-model.model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token] for ids, token in pairs]
    (result,) = trainer().validate(model, data, verbose=False)
    assert result["val_loss"] == pytest.approx(sum(losses).item() / len(losses), abs=1e-5)


def chat_config(cli, folder, path, **data):
    write_config(
        cli.cwd,
        model={"class_path": "pl_train.tasks.CausalLM", "init_args": {"name": folder, "temperature": 0}},
        data={"class_path": "pl_train.tasks.TokenText", "init_args": {"tokenizer": folder, "path": path.name, **data}},
        optimizer={"class_path": "AdamW", "init_args": {"lr": 0.01}},
    )
    return ["fit", "--config", "config.yaml", "--run.dir", "run"]


def test_long_examples_are_counted_and_the_run_resumes(cli, tiny_chat):
    records = [{"messages": turns("is", "fox " * (99 if n in (3, 5) else n % 4))} for n in range(20)]
    fit = chat_config(cli, tiny_chat, write_lines(cli.cwd / "c.jsonl", records), context=64, batch_size=2)
    (note,) = remarks(cli(*fit, "--trainer.max_epochs=1").ok().out)
    assert "2 of 20 examples are longer than data.context" in note and "The first is line 4." in note
    cli(*fit).ok()
    cli(*fit, "--run.dir=whole").ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
    cli(*fit, "--run.dir=short", "--data.context=4").refused("20 of 20 examples", "none to train on")


@pytest.mark.parametrize("template", ["turns", "headers"])
def test_predict_answers_and_stops_at_the_end_of_its_turn(cli, template):
    records = [{"messages": turns(*pair)} for pair in [("the", "fox"), ("2+2", "is 4.")] * 20]
    fit = chat_config(cli, chats.write_model(cli.cwd / "model", template), write_lines(cli.cwd / "c.jsonl", records))
    cli(*fit, "--trainer.max_epochs=15").quiet()

    def answers(*flags):
        cli("predict", "--config", "run", *flags).ok()
        return [json.loads(line) for line in (cli.cwd / "run/eval/predictions.jsonl").read_text().splitlines()]

    assert [each["text"] for each in answers()] == ["fox", "is 4."] * 2
    prompts = ["2+2", turns("the")]
    found = answers("--data.prompts", json.dumps(prompts), "--prediction.overwrite=true")
    assert [(each["prompt"], each["text"]) for each in found] == list(zip(prompts, ["is 4.", "fox"], strict=True))
    refused = cli("predict", "--config", "run", "--prediction.dir=x", "--data.prompts", json.dumps([turns("a", "b")]))
    refused.refused("prompt 1 ends with the assistant's")
