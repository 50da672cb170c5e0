import json
import pickle
import random
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from helpers import slow, weights, write_config

from pl_train.errors import ConfigError
from pl_train.tasks import CausalLM, TokenText, _token_cache


def pieces(data):
    return [piece.tolist() for piece in data.val_dataloader().dataset]


def jsonl(path, documents, start="", newline="\n"):
    path.write_bytes((start + "".join(json.dumps({"text": text}) + newline for text in documents)).encode())
    return path


@pytest.mark.parametrize("seed", range(5))
def test_reading_in_chunks_gives_the_tokens_of_the_whole_text(tiny_gpt2, text, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(_token_cache, "_CHUNK", draw.randint(15, 200))
    data = TokenText(tiny_gpt2, text, context=draw.randint(1, 40), val_fraction=1)
    whole = data.tokenizer(text.read_text(encoding="utf-8"))["input_ids"]
    assert [token for piece in pieces(data) for token in piece[1:]] == whole[1:]


@pytest.mark.parametrize("seed", range(5))
def test_documents_stay_apart_and_lose_nothing(tiny_gpt2, tmp_path, seed):
    draw = random.Random(seed)
    documents = ["".join(draw.choices("ab\u2028é ", k=draw.randint(0, 30))) + "." for _ in range(20)]
    path = jsonl(tmp_path / "saved on Windows.JSONL", documents, start="\ufeff", newline="\r\n\r\n")
    data = TokenText(tiny_gpt2, path, context=8, val_fraction=1)
    tokens = [[*data.tokenizer(document)["input_ids"], data.tokenizer.eos_token_id] for document in documents]
    assert pieces(data) == [ids[at : at + 9] for ids in tokens for at in range(0, len(ids) - 1, 8)]


def test_paragraphs_are_documents(tiny_gpt2, tmp_path):
    (tmp_path / "t.txt").write_text("\none\ntwo\n \n\nthree")
    data = TokenText(tiny_gpt2, tmp_path / "t.txt", paragraphs=True, val_fraction=1)
    assert [data.tokenizer.decode(piece) for piece in pieces(data)] == ["one\ntwo<end>", "three<end>"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not JSON"),
        ('["text"]', "is not an object"),
        ('{"Text": "a"}', "has no 'text'.*Did you mean 'Text'"),
        ('{"text": null}', "has null"),
        ('{"text": "\\ud83d"}', "has half of a surrogate"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tiny_gpt2, tmp_path, line, message):
    (tmp_path / "t.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(ConfigError, match=f"line 3 of .* {message}"):
        TokenText(tiny_gpt2, tmp_path / "t.jsonl", cache_dir=tmp_path / "tokens")
    assert not [path for path in (tmp_path / "tokens").iterdir() if path.is_dir()]


def test_tokens_are_cached_until_the_file_changes(tiny_gpt2, tmp_path, monkeypatch):
    path = jsonl(tmp_path / "t.jsonl", ["fox"])
    first = pieces(TokenText(tiny_gpt2, path, val_fraction=1))
    with monkeypatch.context() as patch:
        patch.delattr(_token_cache, "_write")
        assert pieces(TokenText(tiny_gpt2, path, val_fraction=1)) == first
    assert pieces(TokenText(tiny_gpt2, jsonl(path, ["a dog"]), val_fraction=1)) != first


def test_ten_times_the_text_takes_no_more_memory(tiny_gpt2, text, tmp_path, monkeypatch):
    monkeypatch.setattr(_token_cache, "_CHUNK", 2000)
    tokenizer, peaks = TokenText(tiny_gpt2, text).tokenizer, []
    for copies in (5, 50):
        (tmp_path / "big").write_bytes(text.read_bytes() * copies)
        tracemalloc.start()
        _token_cache.cached_tokens("data.path", str(tmp_path / "big"), tokenizer, "text", False, cache_dir=None)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    dataset = TokenText(tiny_gpt2, tmp_path / "big", context=256).train_dataloader().dataset
    assert len(dataset[0]) == 257
    assert len(pickle.dumps(dataset)) < dataset.file.stat().st_size / 20


def test_the_loss_is_hugging_faces_however_it_is_batched(tiny_gpt2, text, trainer):
    model = CausalLM(tiny_gpt2).eval()
    for batching in ({"batch_size": 5}, {"budget": 300}):
        data = TokenText(tiny_gpt2, text, paragraphs=True, **batching)
        documents = [torch.tensor([piece]) for piece in pieces(data)]
        total = sum(model.model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
        (result,) = trainer().validate(model, data, verbose=False)
        assert result["val_loss"] == pytest.approx(total / sum(ids.numel() - 1 for ids in documents), abs=1e-5)


def test_lora_trains_only_its_adapters_and_loads_back(tiny_gpt2, text, trainer, tmp_path):
    model, fit = CausalLM(tiny_gpt2, lora={"r": 2}, sample_length=8), trainer(max_steps=3)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert all(module.training for module in model.modules())
    fit.fit(model, TokenText(tiny_gpt2, text, context=16))
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {key for key in before if "lora_" in key} != set()

    fit.save_checkpoint(tmp_path / "lm.ckpt")
    loaded = CausalLM.load_from_checkpoint(tmp_path / "lm.ckpt", weights_only=True)
    first, second = trainer().predict(model, TokenText(tiny_gpt2, text, prompts=["The", "The"]))
    assert first["text"] != second["text"]
    assert trainer().predict(loaded, TokenText(tiny_gpt2, text, prompts=["The", "The"])) == [first, second]


def test_settings_that_cannot_work_are_refused(tiny_gpt2, text, trainer):
    with pytest.raises(ConfigError, match="Did you mean 'lora_alpha'"):
        CausalLM(tiny_gpt2, lora={"lora_alfa": 2})
    with pytest.raises(ConfigError, match="nowhere"):
        CausalLM(tiny_gpt2, lora={"target_modules": ["nowhere"]})
    with pytest.raises(ConfigError, match="too short"):
        TokenText(tiny_gpt2, text, context=99999)
    with pytest.raises(ConfigError, match="at most 256"):
        trainer().validate(CausalLM(tiny_gpt2), TokenText(tiny_gpt2, text, context=257))


@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.accumulate_grad_batches 5",
        slow("--trainer.devices 2 --data.batch_size 2"),
        slow("--trainer.devices 2 --trainer.accumulate_grad_batches 2"),
        slow("--trainer.devices 2 --trainer.accumulate_grad_batches 3 --zero.stage 2"),
        slow("--trainer.accumulate_grad_batches 4 --zero.stage 3"),
    ],
)
@pytest.mark.parametrize("clip", [0, slow(0.05)])
def test_the_gradient_is_that_of_the_mean_over_all_tokens(cli, tiny_gpt2, flags, clip):
    folder = Path(shutil.copytree(tiny_gpt2, cli.cwd / "model"))
    without_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | without_dropout))
    path = jsonl(cli.cwd / "a.jsonl", ["a", "the lazy dog " * 9, "fox jumps", "b c d e f", "held out"])
    data = {"tokenizer": "./model", "path": path.name, "context": 64, "batch_size": 1}
    write_config(
        cli.cwd,
        model={"class_path": "pl_train.tasks.CausalLM", "init_args": {"name": "./model"}},
        data={"class_path": "pl_train.tasks.TokenText", "init_args": data},
        trainer={"max_steps": 1, "gradient_clip_val": clip},
        optimizer={"class_path": "SGD", "init_args": {"lr": 1.0}},
    )
    assert "1 steps" in cli("fit", "-c", "config.yaml", "--run.dir", "whole", "--data.batch_size", 4).ok().out
    cli("fit", "-c", "config.yaml", "--run.dir", "split", *flags.split()).ok()
    torch.testing.assert_close(weights(cli.cwd / "split"), weights(cli.cwd / "whole"), rtol=0, atol=1e-6)
