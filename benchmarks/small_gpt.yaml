# The demo's shape and data with plain AdamW: the small case of benchmarks and tests.
model:
  kind: gpt
  d_model: 128
  n_layers: 3
  n_heads: 4
data:
  train: pydoc
  tokenizer: bytes
  holdout: 0.05
  seq_len: 128
train:
  steps: 300
  global_batch: 16
  micro_batch: 16
optim:
  lr: 4e-3
  warmup: 0.05
  weight_decay: 0.1
  final_lr_ratio: 0.1
eval:
  every: 150
  prompt: "The "
log:
  every: 25
