title: All weights of Qwen3-8B, streamed
method: >
  Peak memory from start-up through two optimizer steps of one sequence of 512 tokens, at full size
  with random weights, and no save. On a CPU the host's and the device's memory are one. The speed
  here is no benchmark: it comes from one step, on a machine that need not be idle.
groups:
  qwen3-8b:
    recipe: qwen3-8b-cpt
    steps: 1
    budget_gib: 24
    timeout_s: 7200
    set:
      model.pretrained: false
      data.seq_len: 512
      train.global_batch: 1
      train.micro_batch: 1
      compile: false
    cases:
      in-backward: {set: {optim.clip: 0}}
