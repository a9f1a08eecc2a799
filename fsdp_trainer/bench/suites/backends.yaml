title: Each backend beside its bare loop
method: >
  A gpt of 55M parameters on 2 ranks under AdamW, with two micro-batches a rank in each step. The
  bare loop is a plain model handed straight to DDP, FSDP2 or DeepSpeed, with torch's fused AdamW
  (which both sides use under ZeRO offload too) and our backend's ZeRO bucket sizes.
  Neither side is compiled and the vocabulary is small, so what differs is the backend's own cost.
  The bare loop leaves glibc to keep freed memory, and ours keeps a bounded amount.
defaults:
  steps: 5
  ranks: 2
  set:
    compile: false
    backend.cpu_adam: false
    model.vocab_size: 4096
    model.d_model: 1024
    model.n_layers: 4
    model.n_heads: 16
    data.seq_len: 128
    train.global_batch: 4
    train.micro_batch: 1
groups:
  ddp:
    set: {backend.name: ddp}
    cases: &cases
      ours: {}
      bare: {runner: plain}
  fsdp2:
    set: {backend.name: fsdp2}
    cases: *cases
  fsdp2-offload-all:
    set: {backend.name: fsdp2, backend.offload: all}
    cases: *cases
  zero1:
    set: {backend.name: zero1}
    cases: *cases
  zero1-offload-optimizer:
    set: {backend.name: zero1, backend.offload: optimizer}
    cases: *cases
  zero2:
    set: {backend.name: zero2}
    cases: *cases
  zero2-offload-optimizer:
    set: {backend.name: zero2, backend.offload: optimizer}
    cases: *cases
  zero3:
    set: {backend.name: zero3}
    cases: *cases
  zero3-offload-optimizer:
    set: {backend.name: zero3, backend.offload: optimizer}
    cases: *cases
  zero3-offload-all:
    set: {backend.name: zero3, backend.offload: all}
    cases: *cases
  stream:
    note: Shuffled JSON lines from a local file, tokenised by a BPE while the model trains.
    data: stream
    steps: 6
    set: {backend.name: ddp}
