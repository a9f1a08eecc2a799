# Fractus with 128 experts in each of 16 blocks, 1.05B parameters, and the original's optimizer.
# Set data.train to GPT-2 token files, or to text with data.tokenizer=gpt2.
# The original gives each card 2 rows.
# AdamW in the same memory: optim.name=adamw optim.lr=3e-4 precision=bf16_pure
precision: auto
model:
  kind: fractus
  vocab_size: 50257
  d_model: 1280
  n_layers: 16
  n_heads: 20
  n_levels: 2
  n_oscillators: 16
  coupling_rank: 8
  n_experts: 128
  top_k: 2
  expert_width: 2048
  expert_rank: 64
data:
  seq_len: 128
train:
  epochs: 1
  global_batch: 2
  micro_batch: 2
optim:
  name: sgd
  lr: 1.0e-3
  clip: 1.0
  schedule: constant
checkpoint:
  every: 3000
