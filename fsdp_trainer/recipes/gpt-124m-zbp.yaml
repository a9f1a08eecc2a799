# gpt-124m with zeroth-order backpropagation. docs/methods.md defines it, and says what to expect.
#   fsdp-trainer train gpt-124m-zbp data.train=TOKEN_FILES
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
gradient:
  mode: zbp
  n_probes: 4
  probe: rademacher
  probe_chunk: 8
checkpoint:
  every: 500
eval:
  every: 500
