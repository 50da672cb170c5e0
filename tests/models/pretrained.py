"""Hugging Face's models as they come, with their key-value caches on."""

import lightning.pytorch as pl
import torch
import transformers

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
MODELS = {
    "GPT2Block": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "LlamaDecoderLayer": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=32)),
    "T5Block": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
        )
    ),
}


class Net(pl.LightningModule):
    def __init__(self, block: str):
        super().__init__()
        self.model = MODELS[block]()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(60).view(6, 10) % 47 + 3, 2)

    def training_step(self, ids):
        return self.model(input_ids=ids, labels=ids, attention_mask=(ids != 11).long()).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
