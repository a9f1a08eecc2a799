title: What sharding saves
method: >
  A gpt of 516M parameters, nearly all in its blocks, under AdamW with fp32 master weights. Sequences
  are short, so weights, gradients and optimizer state are most of the memory. Each peak is the
  larger rank's, from start-up through two steps with accumulation. The speeds are no benchmark.
defaults:
  steps: 1
  set:
    compile: false
    model.vocab_size: 4096
    model.d_model: 1536
    model.n_layers: 18
    model.n_heads: 12
    data.seq_len: 64
    train.global_batch: 4
    train.micro_batch: 1
groups:
  gpt-516m:
    cases:
      one-process: {}
      fsdp2: {ranks: 2, against: [one-process], set: {backend.name: fsdp2}}
      zero3: {ranks: 2, against: [one-process], set: {backend.name: zero3}}
      zero2: {ranks: 2, against: [one-process], set: {backend.name: zero2}}
