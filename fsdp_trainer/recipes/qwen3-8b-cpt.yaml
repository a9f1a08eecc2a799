# Continued pretraining of all 8,190,735,360 weights of Qwen3-8B on one 16 GB card, from the memory
# of a 64 GB host. docs/large-models.md has the settings for other hosts.
#   fsdp-trainer train qwen3-8b-cpt data.train=TEXT_OR_TOKENS --fit 16GB
precision: bf16_pure
recompute: offload
compile: true # A few steps repay it.
model:
  kind: hf
  path: Qwen/Qwen3-8B-Base
data:
  seq_len: 2048
train:
  epochs: 1
  global_batch: 16
  micro_batch: 16
optim:
  name: adafactor
  lr: 1e-5
  clip: 1
  in_backward: auto
  schedule: cosine
  warmup: 0.03
backend:
  offload: all
checkpoint:
  every: 200
  keep: 2
log:
  every: 5
memory:
  host_cache_mib: 0  # As on any GPU. A CPU's cache would add 2 GiB.
