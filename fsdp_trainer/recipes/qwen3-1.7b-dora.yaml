# DoRA on every linear layer of Qwen3-1.7B. `export` merges the adapters into the weights.
#   fsdp-trainer train qwen3-1.7b-dora data.train=TEXT_OR_TOKENS
precision: bf16_pure
recompute: full
model:
  kind: hf
  path: Qwen/Qwen3-1.7B-Base
adapter:
  kind: dora
  rank: 64
  dropout: 0.05
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 1
optim:
  name: adamw
  lr: 1e-4
  betas: [0.9, 0.999]
  clip: 1
  schedule: cosine
  warmup: 0.03
checkpoint:
  every: 200
  keep: 3
log:
  every: 20
