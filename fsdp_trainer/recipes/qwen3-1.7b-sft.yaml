# Supervised tuning of all of Qwen3-1.7B's weights on conversations, on one 16 GB card.
#   fsdp-trainer train qwen3-1.7b-sft data.train=CONVERSATIONS
precision: bf16_pure
recompute: full
model:
  kind: hf
  path: Qwen/Qwen3-1.7B-Base
data:
  seq_len: 4096
  isolate_documents: true  # Conversations always are; this tells `plan` before there is any data.
train:
  epochs: 2
  global_batch: 8
  micro_batch: 1
optim:
  name: adamw8bit
  lr: 2e-5
  clip: 1
  schedule: cosine
  warmup: 0.03
checkpoint:
  every: 200
  keep: 3
log:
  every: 10
