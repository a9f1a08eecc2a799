# 227M parameters with ternary blocks, meant to train on a CPU. Set data.train, and for text
# data.tokenizer: any tokenizer that fits the vocabulary will do.
model:
  kind: ternary
  vocab_size: 200073
  d_model: 640
  n_layers: 20
  n_heads: 10
  d_ff: 1728
data:
  seq_len: 128
train:
  steps: 10000
  global_batch: 32
  micro_batch: 16
  length_growth: true
optim:
  name: muon
  lr: 0.012
  weight_decay: 0.02
  warmup: 30
  layer_decay: 0.9
  unfreeze_stages: 4
  grokfast: 1.5
