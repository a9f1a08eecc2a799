# GPT-2's size in the Llama layout: 2.5B tokens at 512 sequences a step.
#   fsdp-trainer train gpt-124m data.train=TOKEN_FILES
#   fsdp-trainer train gpt-124m data.train=TEXT data.tokenizer=openai-community/gpt2
model:
  kind: gpt
  vocab_size: 50257 # GPT-2's. Naming a tokenizer replaces it.
  d_model: 768
  n_layers: 12
  n_heads: 12
data:
  seq_len: 1024
train:
  tokens: 2.5B
  global_batch: 512
  micro_batch: 8
optim:
  name: adamw
  lr: 6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1
  schedule: cosine
  warmup: 2000
checkpoint:
  every: 500
eval:
  every: 500
