# DINOv2 with its first nine blocks frozen. The last three use layer-wise learning rate decay under a new head,
# and checkpoints hold only the trainable weights. Needs the hf and vision extras.
#   pl-train fit --config frozen_backbone
#   pl-train fit --config frozen_backbone --data.path photos/ --data.size 224
base: digits
run: {name: frozen_backbone}
model:
  init_args: {backbone: facebook/dinov2-small}
data:
  init_args: {size: 42}  # 3 x 3 patches.
optimizer:
  init_args: {lr: 1.0e-3}
params:
  freeze: ['^backbone\.embeddings\.', '^backbone\.encoder\.layer\.[0-8]\.']
  layer_decay: {rate: 0.5, layers: ['^backbone\.encoder\.layer\.(\d+)\.']}
lr_scheduler:
  init_args: {warmup_steps: 20}
checkpoint: {trainable_only: true}
evaluation: {test_after_fit: true}
trainer: {max_epochs: 3, gradient_clip_val: 1.0}
