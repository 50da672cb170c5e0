# Trains a tiny GPT on Python's built-in reference text, and prints a sample. Nothing is downloaded.
#   pl-train fit --config quickstart
base: gpt_small
run: {name: quickstart}
model:
  init_args: {layers: 2, width: 96, context: 32}
data:
  init_args: {path: "builtin:python-docs", batch_size: 32}
optimizer:
  init_args: {lr: 4.0e-3}
lr_scheduler:
  init_args: {warmup_steps: 50}
trainer: {max_steps: 500, val_check_interval: 250}
