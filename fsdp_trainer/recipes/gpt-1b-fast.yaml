# gpt-1b with the method of gpt-124m-fast: see docs/optimizers.md.
#   fsdp-trainer train gpt-1b-fast data.tokenizer=NAME_OR_FOLDER --fit 16GB
precision: bf16
model:
  kind: gpt
  vocab_size: 128000 # For `plan` and token files. Naming a tokenizer replaces it.
  d_model: 2048
  n_layers: 16
  n_heads: 16
  n_kv_heads: 8
  d_ff: 5632
  qk_norm: true
  zero_init: true
data:
  train: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  split: train
  seq_len: 4096
train:
  tokens: 10B
  global_batch: 256
  micro_batch: 1
optim:
  name: muon
  lr: 0.03 # For any width.
  base_width: 128
  momentum_warmup: 1000
  betas: [0.8, 0.95]
  weight_decay: 0.025
  clip: 1
  schedule: wsd
  decay_share: 0.6
checkpoint:
  every: 0
  every_tokens: 250M
