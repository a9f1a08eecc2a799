title: QLoRA of Qwen3-8B on one device
method: >
  Peak memory of qwen3-8b-qlora from start-up through two optimizer steps of one 512-token sequence
  and a save, at full size with random weights, which are quantised as they are drawn. The speed
  here is no benchmark: it comes from one step, on a machine that need not be idle.
groups:
  qwen3-8b:
    recipe: qwen3-8b-qlora
    set: {model.pretrained: false, data.seq_len: 512, train.global_batch: 1}
    cases:
      qlora: {steps: 1, save: true, budget_gib: 9, timeout_s: 7200}
