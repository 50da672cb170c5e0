"""Full or LoRA fine-tuning of a pretrained Hugging Face causal language model."""

import inspect
from typing import Any

import torch
from torch import Tensor

from pl_train.errors import ConfigError, require_extra, suggest
from pl_train.runtime import rng
from pl_train.tasks._checks import at_least
from pl_train.tasks._pretrained import load_pretrained
from pl_train.tasks._text import NextTokenModel
from pl_train.tasks.tokens import TokenText


def _with_lora(model: Any, settings: dict[str, Any]) -> Any:
    require_extra("peft", "hf", "model.lora")
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    valid = inspect.signature(LoraConfig).parameters
    for key in settings.keys() - valid.keys():
        raise ConfigError(f"model.lora has no setting '{key}'.{suggest(key, valid)}")
    # GPT-2 stores its weights transposed. peft would detect that too, but with a warning.
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    try:
        return get_peft_model(model, LoraConfig(**{"task_type": "CAUSAL_LM", "fan_in_fan_out": transposed, **settings}))
    except ValueError as error:
        raise ConfigError(f"model.lora: {error}") from None


class CausalLM(NextTokenModel):
    """Fine-tunes a language model to predict the next token. `predict` continues prompts.

    Args:
        name: The model's name on the Hugging Face hub, or its folder.
        lora: Freeze the model and train adapters. These are the arguments of peft's LoraConfig, such as {r: 8}.
        sample_length: The maximum number of tokens to generate per prompt.
        temperature: The sampling temperature. 0 is greedy decoding.
    """

    def __init__(
        self, name: str, lora: dict[str, Any] | None = None, sample_length: int = 50, temperature: float = 0.8
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        require_extra("transformers", "hf", "CausalLM")
        at_least(1, "model", sample_length=sample_length)
        at_least(0, "model", temperature=temperature)
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.sample_length, self.temperature = sample_length, temperature
        # Always load in fp32: trainer.precision sets the compute dtype, and 16-bit weights lose small updates.
        model = load_pretrained(AutoModelForCausalLM.from_pretrained, name, "model.name", dtype=torch.float32)
        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, name, "model.name")
        self.model = (model if lora is None else _with_lora(model, lora)).train()
        self.context: int | None = getattr(model.config, "max_position_embeddings", None)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, TokenText):
            return
        if data.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ConfigError(f"data.tokenizer is not the model's. Set it to '{self.hparams['name']}'.")
        if self.context and data.context > self.context:
            raise ConfigError(f"data.context is {data.context}, and the model takes at most {self.context} tokens.")

    def forward(self, ids: Tensor) -> Tensor:
        # The all-ones mask only stops transformers from warning about padding tokens.
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def generate(self, prompt: str, seed: int = 0) -> str:
        """Generate a continuation of `prompt`, without changing the global RNG state."""
        ids = self.tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"].to(self.device)
        if self.context and ids.shape[1] + self.sample_length > self.context:
            raise ConfigError(
                f"A prompt of {ids.shape[1]} tokens and a model.sample_length of {self.sample_length} "
                f"exceed the model's context of {self.context} tokens."
            )
        sampling = {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        was_training = self.training
        self.eval()
        with rng.seeded(seed, [self.device]):
            output = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=self.sample_length,
                pad_token_id=self.tokenizer.eos_token_id,
                **sampling,
            )
        self.train(was_training)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], lr=5e-5)
