# The first of two stages: a GPT trains on short windows, which are cheap. stage2 starts from its best weights.
#   pl-train fit --config stage1
base: quickstart
run: {name: stage1, dir: runs/stage1}
model:
  init_args: {context: 64, sample_length: 0}  # A sample would reach positions that this stage does not train.
data:
  init_args: {context: 16, batch_size: 64}
