version: 1
out: /tmp/v1_runs/runs/fractus
seed: 0
device: auto
precision: fp32
compile: false
recompute: "none"
model:
  init_from: null
  kind: fractus
  vocab_size: 32
  d_model: 8
  n_layers: 1
  n_heads: 2
  head_size: null
  n_levels: 2
  n_oscillators: 16
  coupling_rank: 8
  n_experts: 4
  top_k: 2
  expert_width: 8
  expert_rank: 4
  router: token
  state_decay: 0.5
  balance_weight: 0.02
  norm_eps: 1.0e-05
adapter:
  kind: "none"
  rank: 64
  alpha: 128.0
  dropout: 0.0
  targets: []
data:
  train: /tmp/v1_runs/text.jsonl
  val: null
  subset: null
  split: null
  val_split: null
  holdout: 0.2
  tokenizer: /tmp/v1_runs/words
  seq_len: 16
  shuffle: true
  repeat: auto
  text_column: text
  token_type: auto
  isolate_documents: false
train:
  steps: 5
  tokens: null
  epochs: null
  stop_after: 2
  global_batch: 4
  micro_batch: 2
  length_growth: false
  max_skipped: 25
optim:
  name: adamw
  lr: 0.02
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
  profile_steps: 0
memory:
  fraction: 0.85
  host_cache_mib: 0
