title: Smoke test
method: A tiny model, to show that the harness works. Its timings mean nothing.
defaults:
  steps: 2
  corpus_tokens: 10K
  tolerance: 1e-4
  set:
    precision: fp32
    compile: false
    model.vocab_size: 256
    model.d_model: 32
    model.n_layers: 2
    model.n_heads: 2
    data.seq_len: 32
    train.global_batch: 4
    optim.lr: 3e-3
groups:
  gpt:
    data: text
    cases:
      ours: {save: true}
      plain: {runner: plain}
      fsdp2: {ranks: 2, against: [ours], set: {backend.name: fsdp2, device: cpu}}
