seed_everything: 7
model:
  class_path: models.EpochMetrics
data:
  class_path: models.Data
  init_args:
    kind: iterable
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 2
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.02
    betas:
    - 0.9
    - 0.999
    eps: 0.01
    weight_decay: 0.01
    amsgrad: false
    maximize: false
    foreach: null
    capturable: false
    differentiable: false
    fused: null
lr_scheduler:
  class_path: pl_train.WarmupCosine
  init_args:
    warmup_steps: 0
    min_lr: 0.0
    total_steps: 30
  interval: null
run:
  dir: run
  name: tmpqw0h4q3z
  tags: []
  debug: false
  quiet: false
  accept_changes: false
checkpoint:
  every_steps: null
  every_minutes: 10.0
  monitor: null
  mode: min
  keep_best: 1
  trainable_only: false
  replay: true
params:
  freeze: []
  groups: []
  decay_biases_and_norms: true
  layer_decay: null
guard:
  max_skipped_in_a_row: 10
distributed:
  global_batch_size: null
  auto_micro_batch: false
  seed_per_rank: false
  timeout_minutes: 30.0
evaluation:
  exact: true
  seed: null
  test_after_fit: false
prediction:
  dir: null
  shard: null
  range: null
  overwrite: false
weights: null
bitsandbytes: null
wandb: null
zero: null
ema: null
speed: null
activation_checkpointing: []
ckpt_path: null
weights_only: null
verbose: true
return_predictions: null
