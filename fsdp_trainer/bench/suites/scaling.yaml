title: Ten times the work
method: >
  A small gpt in fp32, with one size at a time made ten times larger. FLOPs are the model's own
  count. The bytes predicted are 16 for each parameter, and 4 × (10 × width + 4 × FFN width) for each
  token of a micro-batch in each block. More tokens a step are more micro-batches, so that case and
  the larger corpus should add no memory.
defaults:
  repeats: 2
  corpus_tokens: 10M
  predict: true
  against: [base]
  set:
    precision: fp32
    compile: false
    model.vocab_size: 2048
    model.d_model: 256
    model.n_layers: 3
    model.n_heads: 4
    data.seq_len: 256
    data.shuffle: true
    train.global_batch: 4
    train.micro_batch: 2
groups:
  gpt:
    note: >
      At length 256 most activations are under 1 MiB, so they lie in glibc's heap, and the holes
      between them add to the memory that depth costs.
    cases:
      base: {steps: 10}
      length: {set: {data.seq_len: 2560}}
      depth: {set: {model.n_layers: 30}}
      tokens-a-step: {set: {train.global_batch: 40}}
      corpus: {steps: 10, corpus_tokens: 100M}
  gpt-micro-batch-4:
    note: The same depths with activations of 1 MiB or more, as real models have.
    set: {train.micro_batch: 4}
    cases:
      base: {steps: 10}
      depth: {set: {model.n_layers: 30}}
