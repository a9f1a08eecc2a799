# Preference tuning of SmolLM2-135M-Instruct, in minutes on a CPU. Only the model is downloaded: a
# program makes the pairs from Python's docstrings, and prefers a pointer to `help` to a pleasantry.
#   fsdp-trainer train smollm2-dpo [data.train=PAIRS data.seq_len=1024 train.epochs=1]
objective:
  kind: dpo
model:
  kind: hf
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pydoc-pairs
  holdout: 0.1
  seq_len: 128
train:
  steps: 12
  global_batch: 4
  micro_batch: 4
optim:
  lr: 5e-6
  clip: 1
  schedule: linear
  warmup: 0.1
eval:
  tokens: 8192  # 64 pairs.
log:
  every: 2
