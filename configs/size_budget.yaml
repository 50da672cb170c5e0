# LoRA on distilgpt2, on paragraphs of any length in batches of at most 512 tokens. Keeps the three best checkpoints,
# each holding only the adapters. Needs the hf extra.
#   pl-train fit --config size_budget --data.path input.txt
#   pl-train fit --config size_budget --data.path input.jsonl --data.paragraphs false
seed_everything: 1337
run: {name: size_budget}
model:
  class_path: pl_train.tasks.CausalLM
  init_args:
    name: distilbert/distilgpt2
    lora: {r: 8, lora_alpha: 32}
data:
  class_path: pl_train.tasks.TokenText
  init_args:
    tokenizer: ${model.init_args.name}
    paragraphs: true
    context: 256
    budget: 512
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 2.0e-3, weight_decay: 0.0}
lr_scheduler:
  class_path: pl_train.WarmupLinear
  init_args: {warmup_steps: 4}
checkpoint: {keep_best: 3, trainable_only: true}
trainer: {max_epochs: 1, val_check_interval: 0.25, gradient_clip_val: 1.0, log_every_n_steps: 4}
