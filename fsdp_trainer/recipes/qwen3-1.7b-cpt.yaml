# Continued pretraining of all 1,720,574,976 weights of Qwen3-1.7B on one 16 GB card.
#   fsdp-trainer train qwen3-1.7b-cpt data.train=TEXT_OR_TOKENS
precision: bf16_pure
recompute: full
model:
  kind: hf
  path: Qwen/Qwen3-1.7B-Base
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 1
optim:
  name: adafactor
  lr: 1e-5
  clip: 1
  schedule: cosine
  warmup: 0.03
checkpoint:
  every: 200
  keep: 3
log:
  every: 20
