# A small GPT on the English of Python's own manual. It needs no download and no GPU.
model:
  kind: gpt
  d_model: 128
  n_layers: 3
  n_heads: 4
  qk_norm: true
  zero_init: true
data:
  train: pydoc
  tokenizer: bytes
  holdout: 0.05
  seq_len: 128
train:
  steps: 200
  global_batch: 16
  micro_batch: 16
optim:
  name: muon
  lr: 0.03
  base_width: 128
  momentum_warmup: 1000
  betas: [0.8, 0.95]
  weight_decay: 0.025
  clip: 1
  schedule: wsd
  decay_share: 0.6
eval:
  every: 100
  prompt: "The "
log:
  every: 25
