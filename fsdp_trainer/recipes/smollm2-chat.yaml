# Tunes SmolLM2-135M-Instruct on conversations, in minutes on a CPU. Only the model is downloaded:
# the questions and answers are made from Python's docstrings.
#   fsdp-trainer train smollm2-chat [data.train=CONVERSATIONS train.epochs=2]
model:
  kind: hf
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pydoc-chat
  holdout: 0.02
  seq_len: 512
train:
  steps: 20
  global_batch: 2
  micro_batch: 2
optim:
  lr: 1e-4
  clip: 1
  schedule: linear
  warmup: 0.1
eval:
  every: 10
  tokens: 1024
log:
  every: 2
