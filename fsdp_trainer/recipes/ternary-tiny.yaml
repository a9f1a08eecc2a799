# The ternary recipe at a size for a laptop, on English that ships with Python.
model:
  kind: ternary
  d_model: 128
  n_layers: 4
  n_heads: 4
data:
  train: pydoc
  holdout: 0.02
  tokenizer: bytes
  seq_len: 128
train:
  steps: 300
  global_batch: 8
  micro_batch: 8
  length_growth: true
optim:
  name: muon
  lr: 0.012
  weight_decay: 0.02
  warmup: 30
  layer_decay: 0.9
  unfreeze_stages: 4
  grokfast: 1.5
eval:
  every: 100
