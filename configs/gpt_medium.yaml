# A character-level GPT of 10.7M parameters, with the settings of nanoGPT's GPU recipe.
#   pl-train fit --config gpt_medium --data.path input.txt --trainer.precision bf16-mixed
base: gpt_small
run: {name: gpt_medium}
model:
  init_args: {layers: 6, heads: 6, width: 384, context: 256, dropout: 0.2}
data:
  init_args: {batch_size: 64}
trainer: {max_steps: 5000, val_check_interval: 250}
