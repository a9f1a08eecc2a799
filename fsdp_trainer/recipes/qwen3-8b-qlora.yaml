# QLoRA: adapters on every linear layer of Qwen3-8B, whose blocks are frozen in 4 bits.
#   fsdp-trainer train qwen3-8b-qlora data.train=TEXT_OR_TOKENS
precision: bf16
recompute: full
model:
  kind: hf
  path: Qwen/Qwen3-8B-Base
adapter:
  kind: lora
  base: nf4
  rank: 16
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 1
optim:
  name: adamw
  lr: 2e-4
  betas: [0.9, 0.999]
  clip: 1
  schedule: cosine
  warmup: 0.03
checkpoint:
  every: 200
  keep: 3
log:
  every: 20
