title: Against HF Trainer and plain loops
method: >
  The cases of a group start from the same weights and read the same token file in the same order.
  Where a recipe's step is too long to repeat, micro-batches and the optimizer are timed apart, and
  the rate is worked out for the recipe's batch; the first micro-batch is then the warm-up.
groups:
  qwen3-1.7b:
    note: >
      Full size with random weights, 2,048 tokens a micro-batch, and the rate for 16 sequences a
      step. hf-original is the recipe that qwen3-1.7b-cpt replaces: bf16 weights under autocast,
      gradient checkpointing and Adafactor. Ours is compiled and recomputes nothing, and nor does
      hf-liger, which runs only on a GPU.
    recipe: qwen3-1.7b-cpt
    warmup: 0
    steps: 2
    rate_for: 16
    budget_gib: 13.6
    set: {model.pretrained: false, train.global_batch: 3, train.micro_batch: 1}
    cases:
      ours: {set: {compile: true, recompute: none}}
      hf-original: {runner: hf, set: {recompute: full}, trainer: {bf16: true}}
      hf-liger: {runner: liger, set: {recompute: none}}

  smollm2-135m:
    note: >
      The pretrained model on Python's reference manual. hf-bf16 and hf-compiled keep fp32 master
      weights, as ours does, and use fused AdamW. hf-default changes no argument of Trainer's that
      affects speed, so it trains the stored bf16 weights with no master copy and rounds small
      updates away; ours-pure is its like, but rounds stochastically to keep them.
    data: text
    tolerance: 5e-3
    set:
      model.path: HuggingFaceTB/SmolLM2-135M
      precision: bf16
      data.seq_len: 1024
      train.global_batch: 4
      train.micro_batch: 4
      optim.lr: 5e-5
    cases:
      ours:
        repeats: 3
        against: [hf-compiled, hf-bf16, hf-liger, litgpt]
        set: {compile: true}
      hf-compiled: {runner: hf, repeats: 3, set: {compile: true}}
      hf-bf16: {runner: hf}
      hf-liger: {runner: liger}
      litgpt: {runner: litgpt, repeats: 3, set: {compile: true}}
      ours-pure: {against: [hf-default], set: {compile: true, precision: bf16_pure}}
      hf-default: {runner: hf, set: {precision: bf16_pure}}

  gpt-124m:
    note: >
      The rate for 512 sequences a step. plain-original is the loop that this recipe replaces: fp32,
      whole logits and torch's default AdamW. plain-bf16 is the loop that gpt-1b replaces, at this
      size: bf16 autocast and fused AdamW. Ours also computes in bf16.
    recipe: gpt-124m
    warmup: 0
    steps: 2
    repeats: 2
    rate_for: 512
    set: {precision: bf16, train.global_batch: 4, train.micro_batch: 2}
    cases:
      ours: {set: {compile: true}}
      plain-original: {runner: plain, fused: false, set: {precision: fp32}}
      plain-bf16: {runner: plain}

  ternary-227m:
    note: >
      The recipe's last stage, at full length with every block training. plain-original is the loop
      that it replaces: bf16 autocast, gradient checkpointing, weights quantised in every pass, whole
      logits, torch's Muon and Grokfast.
    recipe: ternary-227m
    steps: 2
    set: {precision: bf16, train.length_growth: false, optim.unfreeze_stages: 1}
    cases:
      ours: {set: {compile: true}}
      plain-original: {runner: plain, set: {recompute: full}}

  fractus-1b:
    note: >
      12 of the 16 blocks, for which the direct form takes 14 GiB. It gathers expert weights for each
      token, and materialises the attention state at each position.
    recipe: fractus-1b
    steps: 2
    repeats: 3
    tolerance: 2e-3
    set: {model.n_layers: 12}
    cases:
      ours: {}
      direct: {runner: direct}
