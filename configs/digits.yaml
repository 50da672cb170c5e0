# A small convolutional network on scikit-learn's handwritten digits. Needs the vision extra.
#   pl-train fit --config digits
#   pl-train fit --config digits --data.path photos/ --data.size 32
seed_everything: 1337
run: {name: digits}
model:
  class_path: pl_train.tasks.ImageClassifier
data:
  class_path: pl_train.tasks.ImageFolder
  init_args: {path: "builtin:digits", size: 8, batch_size: 32}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3.0e-3, weight_decay: 0.05}
params: {decay_biases_and_norms: false}
lr_scheduler:
  class_path: pl_train.WarmupCosine
  init_args: {warmup_steps: 45}
trainer: {max_epochs: 10, log_every_n_steps: 15}
