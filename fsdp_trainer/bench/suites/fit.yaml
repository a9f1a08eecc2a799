title: Full-size models on one device
method: >
  Peak memory from start-up through two optimizer steps of two micro-batches each and a save, at
  full size with random weights. The budget of 13.6 GiB is 85% of a 16 GiB card. The speeds here
  are no benchmark: they come from one step, on a machine that need not be idle.
defaults:
  steps: 1
  save: true
  budget_gib: 13.6
groups:
  qwen3-1.7b:
    recipe: qwen3-1.7b-cpt
    set: {model.pretrained: false, train.global_batch: 2, train.micro_batch: 1}
    cases:
      adafactor: {budget_gib: 9}
      adamw8bit: {set: {optim.name: adamw8bit}}
      dora: {recipe: qwen3-1.7b-dora}

  gpt-1b:
    recipe: gpt-1b
    set: {train.global_batch: 2, train.micro_batch: 1}
    cases:
      adamw: {set: {precision: bf16_pure, recompute: selective}}

  fractus-1b:
    recipe: fractus-1b
    set: {train.global_batch: 4, train.micro_batch: 2}
    cases:
      sgd: {}
      adamw: {set: {optim.name: adamw, optim.lr: 3e-4, precision: bf16_pure}}

  ternary-227m:
    note: Eight steps on Python's reference manual, through all four lengths and unfreezing stages.
    recipe: ternary-227m
    data: text
    steps: 7
    budget_gib: 8
    set: {data.tokenizer: openai-community/gpt2, optim.warmup: 2}
    cases:
      muon: {}
