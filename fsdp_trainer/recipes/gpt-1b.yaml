# A Llama-style model of 1,017,186,304 parameters on 10B tokens of FineWeb-Edu, streamed.
#   fsdp-trainer train gpt-1b data.tokenizer=NAME_OR_FOLDER
precision: bf16
model:
  kind: gpt
  vocab_size: 128000 # For `plan` and token files. Naming a tokenizer replaces it.
  d_model: 2048
  n_layers: 16
  n_heads: 16
  n_kv_heads: 8
  d_ff: 5632
data:
  train: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  split: train
  seq_len: 4096
train:
  tokens: 10B
  global_batch: 256
  micro_batch: 1
optim:
  name: adamw
  lr: 3e-4
  final_lr_ratio: 0.1
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1
  schedule: cosine
  warmup: 0.02 # 200M tokens
checkpoint:
  every: 0
  every_tokens: 250M
