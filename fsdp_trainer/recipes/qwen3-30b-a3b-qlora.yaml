# QLoRA on the attention and all 128 experts of Qwen3-30B-A3B, for a 16 GB card and 16 GB of RAM.
#   fsdp-trainer train qwen3-30b-a3b-qlora data.train=CONVERSATIONS_OR_TEXT --fit 16GB
precision: bf16
recompute: full
model:
  kind: hf
  path: Qwen/Qwen3-30B-A3B
  balance: none  # The routers are frozen.
adapter:
  kind: lora
  base: nf4
  rank: 16
  expert_rank: 2  # A token meets 8 experts.
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 4
optim:
  name: adamw
  lr: 2e-4
  betas: [0.9, 0.999]
  clip: 1
  schedule: cosine
  warmup: 0.03
backend:
  offload: all
  resident_blocks: 22
checkpoint:
  every: 200
  keep: 3
log:
  every: 5
