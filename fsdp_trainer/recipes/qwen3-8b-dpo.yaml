# Preference tuning of Qwen3-8B by QLoRA, on one 16 GB card. Batch sizes count pairs.
#   fsdp-trainer train qwen3-8b-dpo data.train=PAIRS
precision: bf16
recompute: full
objective:
  kind: dpo
model:
  kind: hf
  path: Qwen/Qwen3-8B
adapter:
  kind: lora
  base: nf4
  rank: 16
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 32
  micro_batch: 1
optim:
  name: adamw
  lr: 1e-5
  betas: [0.9, 0.999]
  clip: 1
  schedule: cosine
  warmup: 0.1
checkpoint:
  every: 200
  keep: 3
log:
  every: 10
