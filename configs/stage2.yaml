# The second stage: stage1's best weights, a new optimizer, and windows of the model's full length.
# Then two ranks generate text, which is written in order to eval/predictions.jsonl.
#   pl-train fit --config stage2
#   pl-train predict --config runs/stage2 --trainer.devices 2
base: stage1
run: {name: stage2, dir: runs/stage2}
weights: {path: runs/stage1}
model:
  init_args: {sample_length: 300}
data:
  init_args: {context: 64, batch_size: 16}
optimizer:
  init_args: {lr: 2.0e-3}
