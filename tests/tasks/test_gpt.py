import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from pl_train.errors import ConfigError
from pl_train.tasks import CharGPT, CharText

TINY = {"layers": 1, "heads": 2, "width": 32, "context": 16, "sample_length": 20}


@pytest.fixture
def fitted(text, trainer, tmp_path):
    torch.manual_seed(0)
    model, fit = CharGPT(**TINY), trainer(max_steps=5)
    fit.fit(model, CharText(text, context=16))
    fit.save_checkpoint(tmp_path / "gpt.ckpt")
    return model, tmp_path / "gpt.ckpt"


def test_it_learns_and_prints_a_sample(text, trainer, capsys):
    torch.manual_seed(0)
    model, fit = CharGPT(**TINY), trainer(max_steps=100)
    fit.fit(model, CharText(text, context=16))
    assert fit.callback_metrics["val_loss"] < 2.5  # Guessing gives 3.6.
    assert model.generate("\n").strip() in capsys.readouterr().out


def test_a_character_cannot_see_later_ones(fitted):
    model, _ = fitted
    logits = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    assert torch.allclose(logits[0, :3], logits[1, :3], atol=1e-6)
    assert not torch.allclose(logits[0, 3], logits[1, 3])


@pytest.mark.parametrize("seed", range(20))
def test_each_held_out_character_is_a_target_once_and_is_never_trained_on(tmp_path, seed):
    draw = random.Random(seed)
    length, context = draw.randint(40, 300), draw.randint(1, 30)
    # No character comes twice, so each one's row is its place in the text.
    (tmp_path / "t").write_text("".join(chr(0x1F300 + at) for at in range(length)), encoding="utf-8")
    data = CharText(tmp_path / "t", context=context, batch_size=draw.randint(1, 9))
    split = int(length * 0.9)
    targets = torch.cat([targets[targets >= 0] for _, targets in data.val_dataloader()])
    assert targets.tolist() == list(range(split + 1, length))
    for inputs, targets in data.train_dataloader():
        assert inputs.shape[1] == context
        assert torch.equal(targets, inputs + 1)
        assert targets.max() < split


def test_validation_is_the_mean_over_characters_at_any_batch_size(fitted, text, trainer):
    model, _ = fitted
    inputs, targets = next(iter(CharText(text, context=16, batch_size=999).val_dataloader()))
    expected = cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item()
    (result,) = trainer().validate(model, CharText(text, context=16, batch_size=3), verbose=False)
    assert result["val_loss"] == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_and_a_bare_state_dict_need_no_data(fitted, tmp_path):
    model, checkpoint = fitted
    assert CharGPT.load_from_checkpoint(checkpoint, weights_only=True).generate("The") == model.generate("The")
    save_file({key: value.clone() for key, value in model.state_dict().items()}, tmp_path / "weights")
    plain = CharGPT(**TINY)
    plain.load_state_dict(load_file(tmp_path / "weights"))
    assert plain.generate("The") == model.generate("The")
    assert plain.head.weight is plain.tokens.weight


def test_another_text_is_read_in_the_alphabet_of_the_checkpoint(fitted, trainer, tmp_path):
    model, checkpoint = fitted
    (tmp_path / "other").write_text("the lazy fox")
    ids = torch.tensor([model.labels["characters"].index(character) for character in "the lazy fox"])
    expected = cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()
    data = CharText(tmp_path / "other", context=16, val_fraction=1)
    (result,) = trainer().test(CharGPT(**TINY), data, ckpt_path=checkpoint, verbose=False)
    assert result["test_loss"] == pytest.approx(expected, abs=1e-5)

    (tmp_path / "other").write_text("the lazy fox?")
    with pytest.raises(ConfigError, match=r"not trained on: '\?'"):
        trainer().test(CharGPT(**TINY), CharText(tmp_path / "other", val_fraction=1), ckpt_path=checkpoint)


def test_predict_continues_each_prompt_and_leaves_the_rng_state_alone(fitted, text, trainer):
    model, _ = fitted
    first, second = trainer().predict(model, CharText(text, prompts=["The", "The"]))
    assert first["prompt"] == second["prompt"] == ["The"]
    assert len(first["text"][0]) == 20
    assert first["text"] != second["text"]
    state = torch.get_rng_state()
    model.generate("The")
    assert torch.equal(state, torch.get_rng_state())


def test_a_bom_and_crlf_change_nothing(text, tmp_path):
    (tmp_path / "windows").write_bytes(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n"))
    clean, windows = (CharText(path, batch_size=999) for path in (text, tmp_path / "windows"))
    assert clean.labels == windows.labels
    assert torch.equal(next(iter(clean.val_dataloader()))[1], next(iter(windows.val_dataloader()))[1])


@pytest.mark.parametrize(
    ("content", "message"),
    [(("é" * 999).encode("cp1252"), "not UTF-8"), (b"", "too short"), (b"x" * 70, "too short"), (None, "no file")],
    ids=["cp1252", "empty", "short", "absent"],
)
def test_a_bad_text_is_refused_when_the_data_is_built(tmp_path, content, message):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        CharText(tmp_path / "t")
