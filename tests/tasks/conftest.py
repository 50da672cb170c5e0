"""Tiny stand-ins for pretrained models, so that no test downloads anything."""

import json

import chats
import pytest
import torch
from lightning.pytorch import Trainer

VERSE = "The quick brown fox jumps over the lazy dog.\nÉtude in C, für Élise!\n\n"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"{'la ' * (line % 7)}{VERSE}" for line in range(60)), encoding="utf-8")
    return path


@pytest.fixture
def trainer():
    """Makes a stock Trainer that writes nothing: tasks must need nothing of pl-train's."""
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lambda **options: Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **options})


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("gpt2")
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([VERSE] * 2, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="<end>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_positions": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    config = Dinov2Config(hidden_size=8, num_hidden_layers=12, num_attention_heads=2, image_size=28, patch_size=14)
    Dinov2Model(config).save_pretrained(folder)
    scaling = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return str(folder)
