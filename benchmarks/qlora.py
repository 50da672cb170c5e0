"""`chat_qlora` in 32 bits, int8 and NF4, beside Hugging Face's Trainer in NF4: python benchmarks/qlora.py

Each way runs in a new process that imports only its own libraries, on the same conversations. It downloads the model.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

MODEL, STEPS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 4
WAYS = {"32 bits": "false", "int8": "int8", "NF4": "nf4", "Hugging Face's Trainer, NF4": "theirs"}


def write_chats(name: str, chosen: list[str]) -> None:
    with Path(name).open("w") as file:
        for topic in chosen:
            answer = " ".join(word for word in topics[topic].split()[:80] if word.strip("*=-"))[:300]
            pair = {"user": f"Explain Python's {topic}.", "assistant": answer}
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in pair.items()]}), file=file)


def ours(linear: str, recomputes: bool) -> torch.nn.Module:
    import pl_train

    flags = {"data.path": "train.jsonl", "data.val_path": "val.jsonl", "trainer.max_epochs": 1, "run.dir": linear}
    flags |= {} if recomputes else {"activation_checkpointing": [], "run.dir": f"{linear}-plain"}
    flags |= {"bitsandbytes.linear": linear != "false" and linear, "trainer.devices": 1}
    return pl_train.Run("chat_qlora", flags).fit().model


def theirs(recomputes: bool) -> torch.nn.Module:
    import peft
    import transformers as hf

    def examples(name: str) -> list[dict]:
        found = []
        for line in Path(name).read_text().splitlines():
            messages = json.loads(line)["messages"]
            prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
            ids = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
            found.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        return found

    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, dtype=torch.float32)
    model = peft.prepare_model_for_kbit_training(model, recomputes, {"use_reentrant": False})
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    arguments = hf.TrainingArguments(
        "theirs",
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=5e-4,
        warmup_steps=4,
        optim="adamw_bnb_8bit",
        eval_strategy="epoch",
        report_to="none",
    )
    data = {"train_dataset": examples("train.jsonl"), "eval_dataset": examples("val.jsonl")}
    collate = hf.DataCollatorForSeq2Seq(tokenizer)
    trainer = hf.Trainer(peft.get_peft_model(model, lora), arguments, collate, **data)
    trainer.train()
    return trainer.model


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def train(way: str, recomputes: bool) -> str:
    times: list[float] = []
    sys.modules["deepspeed"] = None  # which the Trainer imports if it is installed, and that takes memory
    register_optimizer_step_post_hook(lambda *_: times.append(now()))
    model = theirs(recomputes) if way == "theirs" else ours(way, recomputes)
    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_cpu
    layers = [each for name, each in model.named_modules() if name.endswith("base_layer")]
    stored = [tensor for each in layers for tensor in (*each.parameters(), *each.buffers())]
    stored += [each.weight.quant_state.absmax for each in layers if way == "theirs"]
    assert len(times) == len(Path("train.jsonl").read_text().splitlines()) // BATCH
    step = statistics.median(end - start for start, end in pairwise(times))
    size = f"{sum(each.nbytes for each in stored) / 1e6:,.0f} MB | " * recomputes
    return f"{size}{peak / 1e6:,.0f} MB | {step:.1f} s"


def compare_exports() -> str:
    """How far the logits of the NF4 run's merged models lie from the run's own, on the held-out answers."""
    import transformers

    import pl_train

    run = pl_train.Run("nf4")
    run.export("on_nf4", format="hf")
    run.export("on_original", {"bitsandbytes": False}, format="hf")
    run.validate({"trainer.accelerator": "cpu"})
    inputs, targets = next(iter(run.data.val_dataloader()))
    lines = []
    with torch.no_grad():
        own = run.model.eval()(inputs)[targets >= 0]
        for name in ("on_nf4", "on_original"):
            logits = transformers.AutoModelForCausalLM.from_pretrained(name)(inputs).logits[targets >= 0]
            apart, same = (logits - own).abs(), (logits.argmax(1) == own.argmax(1)).float().mean()
            lines.append(f"{name}: at most {apart.max():.2g}, {apart.mean():.2g} on average; same top token {same:.0%}")
    return "\n".join(lines)


def in_a_new_process(folder: str, *job: str) -> str:
    done = subprocess.run([sys.executable, Path(__file__).resolve(), *job], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Path(folder, "result.txt").read_text()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(f"{folder}/train.jsonl", sorted(topics)[: STEPS * BATCH])
        write_chats(f"{folder}/val.jsonl", sorted(topics)[-BATCH:])
        print("| | Frozen linear layers | Peak memory | Step | Peak, not recomputing | Step |")
        for name, way in WAYS.items():
            print(
                f"| {name} | {in_a_new_process(folder, way)} | {in_a_new_process(folder, way, 'plain')} |", flush=True
            )
        print(in_a_new_process(folder, "exports"))


if __name__ == "__main__":
    if job := sys.argv[1:]:
        Path("result.txt").write_text(compare_exports() if job == ["exports"] else train(job[0], "plain" not in job))
    else:
        main()
