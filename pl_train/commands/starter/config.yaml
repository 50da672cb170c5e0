# yaml-language-server: $schema=config.schema.json
#
#   pl-train check --config config.yaml    dry run
#   pl-train fit --config config.yaml      train
#
# Any key is also a flag, such as --optimizer.lr 1e-3. `pl-train fit --help` lists them.

seed_everything: 0

model:
  class_path: model.Net  # the class Net in ./model.py
  init_args:
    width: 64

data:
  class_path: model.Data
  init_args:
    batch_size: 64

optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 1.0e-2

lr_scheduler:
  class_path: pl_train.WarmupCosine  # infers the total number of steps
  init_args:
    warmup_steps: 20

trainer:  # any argument of Lightning's Trainer
  max_epochs: 5
  log_every_n_steps: 10
  # devices: 2
  # precision: bf16-mixed

run:
  name: spiral  # each fit makes a new runs/spiral/<timestamp>
  # dir: runs/first  # or name the directory, and the same command resumes it

# bitsandbytes: true  # 8-bit Adam
# wandb: {project: spiral, mode: offline}
