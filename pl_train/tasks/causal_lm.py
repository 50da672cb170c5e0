"""Full or LoRA fine-tuning of a pretrained Hugging Face causal language model."""

import inspect
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pl_train.compat import pretrained
from pl_train.errors import ConfigError, require_extra, suggest
from pl_train.runtime import rng
from pl_train.runtime.yaml_files import as_list
from pl_train.tasks._chat import prompt_ids
from pl_train.tasks._checks import at_least
from pl_train.tasks._pretrained import load_pretrained
from pl_train.tasks._records import BadRecord, messages_in
from pl_train.tasks._text import PADDING, NextTokenModel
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


def _quantizing(module: NextTokenModel, lora: dict[str, Any] | None) -> AbstractContextManager[None]:
    """If the run will quantize the frozen layers, do so as each is loaded, where it is certain to be frozen."""
    request, settings = pretrained.request, lora or {}
    # Another constructor may unfreeze layers, and PiSSA and its like change the base weights.
    is_plain = type(module).__init__ is CausalLM.__init__ and not settings.get("target_parameters")
    if not (request and is_plain) or settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return nullcontext()

    def is_frozen(name: str) -> bool:
        if lora is None:
            is_root = request.model == type(module).__name__
            return is_root and any(re.search(each, f"model.{name}.weight") for each in request.freeze)
        return not any(each in name for each in as_list(lora.get("modules_to_save")))

    return pretrained.quantizing(request.quantize, is_frozen)


class CausalLM(NextTokenModel):
    """Fine-tunes a language model to predict the next token. `predict` continues or answers prompts.

    Args:
        name: The model's name on the Hugging Face hub, or its folder.
        lora: Freeze the model and train adapters. These are the arguments of peft's LoraConfig, such as {r: 8}.
        sample_length: The maximum number of tokens to generate per prompt.
        temperature: The sampling temperature. 0 is greedy decoding.
    """

    _has_prompts = False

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
        with _quantizing(self, lora):
            model = load_pretrained(AutoModelForCausalLM.from_pretrained, name, "model.name", dtype=torch.float32)
        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, name, "model.name")
        self.model = (model if lora is None else _with_lora(model, lora)).train()
        self.context: int | None = getattr(model.config, "max_position_embeddings", None)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, TokenText):
            return
        self._has_prompts = data.has_prompts
        if data.tokenizer.get_vocab() != self.tokenizer.get_vocab():
            raise ConfigError(f"data.tokenizer is not the model's. Set it to '{self.hparams['name']}'.")
        if self.context and data.context > self.context:
            raise ConfigError(f"data.context is {data.context}, and the model takes at most {self.context} tokens.")

    def forward(self, ids: Tensor) -> Tensor:
        # The all-ones mask only stops transformers from warning about padding tokens.
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def _logits_and_targets(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Logits are the largest activations, so those of prompts and padding are not computed."""
        head = self.model.get_output_embeddings()
        if not self._has_prompts or head is None or type(self).forward is not CausalLM.forward:
            return self(inputs), targets
        is_target = targets != PADDING
        with head.register_forward_pre_hook(lambda _, args: args[0][is_target][None]):
            logits = self(inputs)
        return logits, targets if logits.shape[:2] == targets.shape else targets[is_target][None]

    def predict_step(self, batch: Any) -> dict[str, list[Any]]:
        if "tokens" not in batch:
            return super().predict_step(batch)
        given = zip(batch["tokens"], batch["seed"].tolist(), batch["ends"], strict=True)
        return {"prompt": batch["prompt"], "text": [self._continue(*each) for each in given]}

    def generate(self, prompt: str | list[dict[str, Any]], seed: int = 0) -> str:
        """Continue a text or answer a list of messages, without changing the global RNG state."""
        if isinstance(prompt, str):
            return self._continue(self.tokenizer(prompt, verbose=False)["input_ids"], seed, [])
        try:
            ids = prompt_ids(self.tokenizer, messages_in(prompt))
        except BadRecord as problem:
            raise ConfigError(f"The prompt {problem}") from None
        return self._continue(ids, seed, as_list(self.tokenizer.eos_token_id))

    def _continue(self, tokens: list[int], seed: int, ends: list[int]) -> str:
        """It stops at the model's own end tokens, and at `ends`."""
        ids = torch.tensor([tokens], device=self.device)
        ends = [*as_list(self.model.generation_config.eos_token_id), *ends]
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
                eos_token_id=ends or None,
                **sampling,
            )
        self.train(was_training)
        answer = output[0, ids.shape[1] :].tolist()
        return self.tokenizer.decode(answer[:-1] if answer[-1] in ends else answer, skip_special_tokens=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], lr=5e-5)
