version: 2
out: /stored/runs/nf4-experts
seed: 0
device: auto
precision: fp32
compile: false
recompute: "none"
model:
  init_from: null
  kind: hf
  path: /stored/mixtral
  config: {}
  vocab_size: 0
  pretrained: true
  fused_loss: true
  balance: auto
  trust_remote_code: false
adapter:
  kind: lora
  base: nf4
  rank: 2
  alpha: 128.0
  dropout: 0.0
  targets: []
data:
  train: /stored/text.jsonl
  mix: {}
  val: null
  subset: null
  split: null
  val_split: null
  revision: null
  holdout: 0.2
  tokenizer: null
  seq_len: 16
  shuffle: true
  repeat: auto
  text_column: text
  token_type: auto
  isolate_documents: false
  bos: auto
  bad_records: 0
  train_on: assistant
  chat_template: null
train:
  steps: 5
  tokens: null
  epochs: null
  continue_from: null
  stop_after: 2
  global_batch: 4
  micro_batch: 2
  length_growth: false
  max_skipped: 25
  spike_size: 2.0
  spike_steps: 100
  rollbacks: 0
  hang_minutes: 10.0
optim:
  name: adamw
  lr: 0.002
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  momentum: null
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup: 0.0
  final_lr_ratio: 0.0
  decay_share: 0.2
  in_backward: false
  layer_decay: 1.0
  unfreeze_stages: 1
  grokfast: 0.0
  grokfast_decay: 0.95
gradient:
  mode: bp
  eps: null
  n_probes: 4
  probe: rademacher
  probe_chunk: 8
  zero_estimate: false
  log_cosine: false
backend:
  name: ddp
  offload: "none"
  reshard: true
  shard_size: null
  expert_parallel: 1
  context_parallel: 1
  cpu_adam: true
  deepspeed: {}
checkpoint:
  every: 1000
  every_tokens: 0
  every_minutes: 0.0
  keep: 3
  background: auto
eval:
  every: 5
  tokens: 128
  prompt: null
  sample_tokens: 200
log:
  every: 1
  wandb: null
  tensorboard: false
  block_norms: true
  profile_steps: 0
memory:
  fraction: 0.85
  host_cache_mib: auto
