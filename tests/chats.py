"""A tiny chat model, templates in the common styles, and conversations."""

import json
import random

import torch

SPECIAL = ["<end>", "<begin>", "<turn>", "<over>"]
WORDS = ["the", "fox", "Élise", "2+2", "is", "4.", "assistant", "user", "中文", "\n", "<think>", "`x`", "  "]
TEMPLATES = {
    # ChatML: a default system message, and a line break after the end-of-turn token.
    "turns": (
        "{% if messages[0].role != 'system' %}<turn>system\nBe brief.<end>\n{% endif %}"
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    ),
    # Contents are trimmed, and the end of a turn is not the EOS token.
    "headers": (
        "<begin>{% for m in messages %}<turn>{{ m.role }}<turn>{{ m.content | trim }}<over>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant<turn>{% endif %}"
    ),
    # No generation prompt, and an answer begins with a space.
    "brackets": (
        "<begin>{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}<end>"
        "{% else %}[IN] {{ m.content }} [OUT]{% endif %}{% endfor %}"
    ),
    # Only the last answer keeps its reasoning.
    "reasoning": (
        "{% for m in messages %}<turn>{{ m.role }}<turn>{% if m.role == 'assistant' and not loop.last %}"
        "{{ m.content.split('<think>')[-1] }}{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant<turn>{% endif %}"
    ),
}


def write_model(folder, template="turns", **sizes):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([" ".join(WORDS)] * 2, vocab_size=300, special_tokens=SPECIAL, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="<end>")
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 2, "tie_word_embeddings": True} | sizes
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=2, bos_token_id=1, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def conversation(draw):
    def text():
        return " ".join([draw.choice(WORDS[:8]), *draw.choices(WORDS, k=draw.randint(0, 6))])

    roles = ["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 8) + ["user"] * draw.randint(0, 1)
    return [{"role": role, "content": text()} for role in roles]


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(contents)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_sums(path, count):
    """Sums, answered in a form that no model gives untaught."""
    draw = random.Random(0)
    pairs = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(count)]
    records = [{"messages": turns(f"What is {a} plus {b}?", f"Sum: {a + b}. Over and out.")} for a, b in pairs]
    return write_lines(path, records)
