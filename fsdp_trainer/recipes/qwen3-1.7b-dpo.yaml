# Preference tuning of all of Qwen3-1.7B's weights, on one 16 GB card. Batch sizes count pairs.
#   fsdp-trainer train qwen3-1.7b-dpo data.train=PAIRS [model.init_from=CHAT_RUN]
precision: bf16_pure
recompute: full
objective:
  kind: dpo
model:
  kind: hf
  path: Qwen/Qwen3-1.7B
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 32
  micro_batch: 1
optim:
  name: adamw8bit
  lr: 1e-6
  clip: 1
  schedule: cosine
  warmup: 0.1
checkpoint:
  every: 200
  keep: 3
log:
  every: 10
