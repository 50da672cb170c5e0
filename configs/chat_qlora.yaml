# QLoRA on a JSONL file of conversations: NF4 base layers, LoRA and 8-bit Adam. Needs the hf extra.
#   pl-train fit --config chat_qlora --data.path chats.jsonl --run.dir runs/chat
#   pl-train export --config runs/chat --format hf --out my-model
seed_everything: 1337
run: {name: chat_qlora}
model:
  class_path: pl_train.tasks.CausalLM
  init_args:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
    sample_length: 100
    temperature: 0
data:
  class_path: pl_train.tasks.TokenText
  init_args:
    tokenizer: ${model.init_args.name}
    context: 512
    batch_size: 4
bitsandbytes: {linear: nf4}
activation_checkpointing: [GradientCheckpointingLayer]  # the base class of transformers' blocks
checkpoint: {trainable_only: true}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 5.0e-4, weight_decay: 0}
lr_scheduler:
  class_path: pl_train.WarmupLinear
  init_args: {warmup_steps: 4}
trainer: {max_epochs: 2, gradient_clip_val: 1.0, log_every_n_steps: 4}
