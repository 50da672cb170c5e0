# One transformer trains on text and images, in a 2:1 ratio of steps, on two ranks that shard the optimizer state and
# gradients. The image layers have their own learning rate. Needs the zero and vision extras.
#   pl-train fit --config interleaved_zero
seed_everything: 1337
run: {name: interleaved_zero}
model:
  class_path: pl_train.tasks.TextImageGPT
  init_args: {layers: 2, width: 96, context: 32, patch: 4, sample_length: 0}
data:
  class_path: pl_train.data.Interleaved
  init_args:
    sources:
      text:
        class_path: pl_train.tasks.CharText
        init_args: {path: "builtin:python-docs", context: "${model.init_args.context}", batch_size: 16}
      images:
        class_path: pl_train.tasks.ImageFolder
        init_args: {path: "builtin:digits", size: 8, batch_size: 32}
    ratios: {text: 2, images: 1}
    steps_per_epoch: 300
zero:
  stage: 2
  # Each kind of step leaves the other's parameters unused. That is safe here, since all ranks use the same source.
  config: {zero_optimization: {ignore_unused_parameters: true}}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
params:
  decay_biases_and_norms: false
  groups: [{match: '^(patches|classifier)\.', lr: 6.0e-3}]
lr_scheduler:
  class_path: pl_train.WarmupCosine
  init_args: {warmup_steps: 50}
trainer: {devices: 2, max_epochs: 2, gradient_clip_val: 1.0}
