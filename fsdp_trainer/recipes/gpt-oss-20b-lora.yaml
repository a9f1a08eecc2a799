# LoRA on the attention and the experts of gpt-oss-20b, which stay in MXFP4, for a 16 GB card.
#   fsdp-trainer train gpt-oss-20b-lora data.train=CONVERSATIONS_OR_TEXT --fit 16GB
precision: bf16
recompute: full
model:
  kind: hf
  path: openai/gpt-oss-20b
  balance: none  # The routers are frozen.
adapter:
  kind: lora
  rank: 16
  expert_rank: 4  # A token meets 4 experts.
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
  resident_blocks: 13
checkpoint:
  every: 200
  keep: 3
log:
  every: 5
