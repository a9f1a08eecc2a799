# Distils Qwen3-8B into all of Qwen3-1.7B's weights, on one 16 GB card. Both models are streamed
# from the host's memory, so a large micro-batch spreads the cost of fetching them.
#   fsdp-trainer train qwen3-1.7b-distill data.train=TEXT_OR_CONVERSATIONS
precision: bf16_pure
recompute: full
objective:
  kind: distill
  teacher: Qwen/Qwen3-8B
model:
  kind: hf
  path: Qwen/Qwen3-1.7B-Base
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 8
optim:
  name: adamw8bit
  lr: 2e-5
  clip: 1
  schedule: cosine
  warmup: 0.03
backend:
  offload: all
checkpoint:
  every: 200
  keep: 3
log:
  every: 10
