# gpt-124m with the method that reaches a loss soonest: see docs/optimizers.md.
#   fsdp-trainer train gpt-124m-fast data.train=TOKEN_FILES
#   fsdp-trainer train gpt-124m-fast data.train=TEXT data.tokenizer=openai-community/gpt2
model:
  kind: gpt
  vocab_size: 50257 # GPT-2's. Naming a tokenizer replaces it.
  d_model: 768
  n_layers: 12
  n_heads: 12
  qk_norm: true
  zero_init: true
data:
  seq_len: 1024
train:
  tokens: 2.5B
  global_batch: 512
  micro_batch: 8
optim:
  name: muon
  lr: 0.03 # For any width.
  base_width: 128
  momentum_warmup: 1000
  betas: [0.8, 0.95]
  weight_decay: 0.025
  clip: 1
  schedule: wsd
  decay_share: 0.6
checkpoint:
  every: 500
eval:
  every: 500
