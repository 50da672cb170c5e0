"""Modules that hold Hugging Face models, in the ways that people write them."""

import lightning.pytorch as pl
import peft
import torch
import transformers
from torch import nn

IDS = torch.arange(96).view(12, 8) * 7 % 47 + 3
LORA = {"r": 2, "init_lora_weights": False}


def llama(name="base"):
    return transformers.AutoModelForCausalLM.from_pretrained(name).train()


def with_peft(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA, **settings))


def with_added_adapter():
    model = llama()
    model.add_adapter(peft.LoraConfig(**LORA))
    return model


def t5():
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def gpt2():
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def with_deeper_head():
    model = llama()
    model.lm_head = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, model.config.vocab_size))
    return model


def with_second_adapter():
    model = with_peft(llama())
    model.add_adapter("second", peft.LoraConfig(**LORA, target_modules=["up_proj"]))
    model.set_adapter("second")
    return model


def from_an_adapters_folder():
    with_peft(llama()).save_pretrained("earlier")
    return llama("earlier").requires_grad_()


def with_fewer_blocks():
    model = llama()
    model.model.layers = model.model.layers[:1]
    return model


def with_another_activation():
    model = llama()
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    return model


MODELS = {
    "full": llama,
    "lora": lambda: with_peft(llama(), target_modules="all-linear"),
    "dora": lambda: with_peft(llama(), use_dora=True),
    "added": with_added_adapter,
    "on a tied layer": lambda: with_peft(llama(), target_modules=["lm_head", "q_proj"]),
    "with a saved head": lambda: with_peft(llama(), modules_to_save=["lm_head"]),
    "t5": lambda: with_peft(t5(), target_modules=["q", "wo"]),
    "gpt2": lambda: with_peft(gpt2(), fan_in_fan_out=True),
    "prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "deeper head": with_deeper_head,
    "second adapter": with_second_adapter,
    "from an adapter": from_an_adapters_folder,
    "fewer blocks": with_fewer_blocks,
    "another activation": with_another_activation,
    "mixed": lambda: peft.get_peft_model(llama(), peft.LoraConfig(**LORA), mixed=True),
    "with a bias": lambda: with_peft(llama(), lora_bias=True),
}


class Net(pl.LightningModule):
    def __init__(self, kind: str = "lora"):
        super().__init__()
        self.lm = MODELS[kind]()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("base")

    def train_dataloader(self):
        return torch.utils.data.DataLoader(IDS, 2, shuffle=True)

    def test_dataloader(self):
        return torch.utils.data.DataLoader(IDS, len(IDS))

    def training_step(self, ids):
        return self.lm(input_ids=ids, labels=ids).loss

    def test_step(self, ids):
        torch.save(self.lm(input_ids=ids, labels=ids).logits, "logits.pt")

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)


class Unfreezing(Net):
    def on_train_start(self):
        self.lm.get_base_model().model.norm.requires_grad_()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Distilling(Net):
    def __init__(self):
        super().__init__("full")
        self.teacher = llama().requires_grad_(False)
        self.scale = nn.Linear(1, 1)

    def training_step(self, ids):
        return self.scale(super().training_step(ids)[None]).square().sum()


class Captioning(Net):
    def __init__(self, kind: str = "full"):
        super().__init__(kind)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12})
        self.processor = transformers.LlavaProcessor(images, self.tokenizer, patch_size=3)


class Thawing(Net):
    def on_train_batch_end(self, *_):
        self.unfreeze()
