# Full fine-tuning of distilgpt2 on a text or JSONL file, with 8-bit Adam. Needs the hf extra.
#   pl-train fit --config finetune_8bit --data.path input.txt
seed_everything: 1337
run: {name: finetune_8bit}
model:
  class_path: pl_train.tasks.CausalLM
  init_args: {name: distilbert/distilgpt2}
data:
  class_path: pl_train.tasks.TokenText
  init_args:
    tokenizer: ${model.init_args.name}
    context: 128
    batch_size: 4
bitsandbytes: true
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1.0e-4, weight_decay: 0.01}
params: {decay_biases_and_norms: false}
lr_scheduler:
  class_path: pl_train.WarmupLinear
  init_args: {warmup_steps: 4}
trainer: {max_epochs: 1, gradient_clip_val: 1.0, log_every_n_steps: 4}
