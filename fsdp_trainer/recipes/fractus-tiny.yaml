# The small first stage of Fractus, on English that ships with Python. No download.
# Its shape is the kind's default: width 128, 2 blocks, 2 heads, 4 experts of width 128 and rank 32.
# The sizes are left unstated so that, with model.init_from, they come from that model.
model:
  kind: fractus
data:
  train: pydoc
  tokenizer: bytes
  holdout: 0.05
  seq_len: 128
train:
  steps: 600
  global_batch: 8
  micro_batch: 8
optim:
  name: adamw
  lr: 1.0e-3
  warmup: 40
  final_lr_ratio: 0.1
eval:
  every: 300
