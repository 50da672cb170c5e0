# A GAN on the handwritten digits. It uses manual optimization with two optimizers. Validation uses an EMA of the
# weights, and logs a grid of samples as an image. Needs the vision extra.
#   pl-train fit --config gan
# Each backward pass leaves out one of the two networks. So for several devices, add
#   --trainer.devices 2 --trainer.strategy ddp_find_unused_parameters_true
seed_everything: 1337
run: {name: gan}
model:
  class_path: pl_train.tasks.ImageGAN
  init_args: {size: 8, channels: 1}
data:
  class_path: pl_train.tasks.ImageFolder
  init_args:
    path: "builtin:digits"
    size: ${model.init_args.size}
    channels: ${model.init_args.channels}
    batch_size: 32
ema: {decay: 0.99}
trainer: {devices: 1, max_epochs: 60, check_val_every_n_epoch: 10, log_every_n_steps: 45}
