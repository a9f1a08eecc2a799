title: Qwen3-8B on one device
method: >
  Peak memory from start-up through two optimizer steps of one sequence of 512 tokens, at full size
  with random weights, uncompiled. On a CPU the host's and the device's memory are one. The speeds
  here are no benchmark: they come from one step, on a machine that need not be idle.
defaults:
  steps: 1
  predict: true
  timeout_s: 7200
groups:
  qwen3-8b:
    set:
      device: cpu
      compile: false
      model.pretrained: false
      data.seq_len: 512
      train.global_batch: 1
      train.micro_batch: 1
    cases:
      streamed: {recipe: qwen3-8b-cpt, budget_gib: 23, set: {optim.clip: 0}}
      qlora: {recipe: qwen3-8b-qlora, budget_gib: 9, save: true}
