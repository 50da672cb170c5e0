"""A character-level GPT."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pl_train.errors import ConfigError
from pl_train.tasks._checks import at_least
from pl_train.tasks._labels import Labelled
from pl_train.tasks._text import NextTokenModel


def _linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Block(nn.Module):
    """Applies causal self-attention and then an MLP, each with pre-norm and a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float, layers: int) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        # Every block adds twice to the residual stream; this keeps the sum's variance the same at any depth.
        residual_std = 0.02 / math.sqrt(2 * layers)
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = _linear(width, 3 * width)
        self.attention_out = _linear(width, width, residual_std)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = _linear(width, 4 * width)
        self.mlp_out = _linear(4 * width, width, residual_std)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        qkv = self.qkv(self.attention_norm(x))
        query, key, value = qkv.unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        x = x + functional.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), dropout)
        return x + functional.dropout(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x)))), dropout)


class CharGPT(Labelled, NextTokenModel):
    """Predicts the next character with a bias-free GPT and tied embeddings. Its vocabulary comes from the data.

    Args:
        layers: The number of transformer blocks.
        heads: Attention heads per block.
        width: The embedding size.
        context: The maximum sequence length, in characters.
        dropout: The dropout rate on the embeddings, the attention weights and each block's outputs.
        sample_length: Characters to generate per prompt in `predict`, and when training ends.
        temperature: The sampling temperature. 0 is greedy decoding.
    """

    def __init__(
        self,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        context: int = 64,
        dropout: float = 0.0,
        sample_length: int = 300,
        temperature: float = 0.8,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        at_least(1, "model", layers=layers, heads=heads, width=width, context=context)
        at_least(0, "model", dropout=dropout, sample_length=sample_length, temperature=temperature)
        if width % heads:
            raise ConfigError(f"model.width ({width}) must be a multiple of model.heads ({heads}).")
        self.context, self.sample_length, self.temperature = context, sample_length, temperature
        self.tokens = nn.Embedding(1, width)
        self.positions = nn.Embedding(context, width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, layers) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = _linear(width, 1)
        self.head.weight = self.tokens.weight

    def _heads(self) -> dict[str, nn.Linear]:
        return {"characters": self.head}

    def _relabel(self, labels: dict[str, list[str]]) -> None:
        super()._relabel(labels)
        self.tokens.num_embeddings = self.head.out_features

    def _transform(self, embedded: Tensor) -> Tensor:
        length = embedded.shape[1]
        if length > self.context:
            raise ConfigError(f"The sequences have length {length}, but model.context is only {self.context}.")
        x = self.dropout(embedded + self.positions(torch.arange(length, device=embedded.device)))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self._transform(self.tokens(ids)))

    def on_train_end(self) -> None:
        if self.sample_length:
            # Every rank generates, because a sharded model's forward pass needs all ranks. Only rank 0 prints.
            sample = self.generate(self.labels["characters"][0])
            self.print(f"\nGenerated sample:\n\n{sample.strip()}\n")

    @torch.no_grad()
    def generate(self, prompt: str, seed: int = 0) -> str:
        """Generate `sample_length` characters after `prompt`, without changing the global RNG state."""
        alphabet = self.labels["characters"]
        if unknown := sorted(set(prompt) - set(alphabet)):
            raise ConfigError(f"The prompt {prompt!r} has characters that the model was not trained on: {unknown}.")
        ids = [alphabet.index(character) for character in prompt]
        generator = torch.Generator().manual_seed(seed)
        was_training = self.training
        self.eval()
        for _ in range(self.sample_length):
            logits = self(torch.tensor([ids[-self.context :]], device=self.device))[0, -1].float().cpu()
            if self.temperature:
                ids.append(int(torch.multinomial((logits / self.temperature).softmax(0), 1, generator=generator)))
            else:
                ids.append(int(logits.argmax()))
        self.train(was_training)
        return "".join(alphabet[row] for row in ids[len(prompt) :])
