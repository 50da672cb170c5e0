# A character-level GPT of 0.8M parameters, with the settings of nanoGPT's CPU recipe.
#   pl-train fit --config gpt_small --data.path input.txt
seed_everything: 1337
run: {name: gpt_small}
model:
  class_path: pl_train.tasks.CharGPT
  init_args: {layers: 4, heads: 4, width: 128, context: 64, dropout: 0.0}
data:
  class_path: pl_train.tasks.CharText
  init_args:
    context: ${model.init_args.context}
    batch_size: 12
    val_fraction: 0.1
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
params: {decay_biases_and_norms: false}
lr_scheduler:
  class_path: pl_train.WarmupCosine
  init_args: {warmup_steps: 100, min_lr: 1.0e-4}
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
  # Validate every 500 steps, regardless of epoch length.
  val_check_interval: 500
  check_val_every_n_epoch: null
