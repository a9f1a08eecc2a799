title: Speed beside other trainers
method: >
  A group's cases start from the same weights, stay in memory together and take turns, one step or
  micro-batch each. All compute in fp32, the fastest type on a CPU with no bf16 instructions.
  Sizes are cut, as stated below, so that two cores finish in under half an hour.
defaults:
  alternate: steps
  warmup: 2
  steps: 5
  set: {precision: fp32, compile: true, train.global_batch: 1, train.micro_batch: 1}
groups:
  smollm2-135m:
    note: >
      The whole pretrained model, with two micro-batches of 2 × 1,024 tokens a step. Ours has its
      default settings. All are compiled, and both references use fused AdamW.
    data: text
    warmup: 1
    steps: 3
    rate_for: 4
    set:
      model.path: HuggingFaceTB/SmolLM2-135M
      data.seq_len: 1024
      optim.lr: 5e-5
      train.global_batch: 4
      train.micro_batch: 2
    cases:
      ours: {}
      hf-compiled: {runner: hf}
      litgpt: {runner: litgpt}

  qwen3-1.7b:
    note: >
      A fourteenth of the model (2 blocks, a vocabulary of 10,880) under Adafactor, at length 1,024, with the
      rate for the recipe's 32,768 tokens a step. hf-original is uncompiled and checkpoints its
      activations, as the script that the recipe replaces does; hf-compiled and ours keep them.
    recipe: qwen3-1.7b-cpt
    warmup: 1
    steps: 3
    rate_for: 32
    set: &qwen
      model.pretrained: false
      model.config: {num_hidden_layers: 2, vocab_size: 10880, bos_token_id: 0, eos_token_id: 0}
      data.seq_len: 1024
      train.global_batch: 2
    cases:
      ours: {set: {recompute: none}}
      hf-original: {runner: hf, set: {compile: false}}
      hf-compiled: {runner: hf, set: {recompute: none}}

  dora:
    note: >
      The same model under qwen3-1.7b-dora, with its dropout, beside peft's DoRA in HF Trainer. Both
      are compiled and checkpoint their activations, as the recipe does.
    recipe: qwen3-1.7b-dora
    warmup: 1
    steps: 3
    rate_for: 32
    set: *qwen
    cases:
      ours: {}
      peft: {runner: hf}

  smollm2-chat:
    note: >
      Assistant tokens a second, on the recipe's conversations packed into 2 × 512 tokens a step.
      TRL's SFTTrainer packs too, is compiled, and uses fused AdamW and no checkpointing.
    recipe: smollm2-chat
    data: chat
    tolerance: 0.5 # The two pack differently, so their first batches differ.
    set: {data.seq_len: 512, train.global_batch: 2, train.micro_batch: 2}
    cases:
      ours: {}
      trl: {runner: trl}

  moe-1b:
    note: >
      A sixth of the model (2 blocks with all 128 experts, a vocabulary of 8,376) at 2 × 2,048 tokens a step,
      with nothing recomputed. Ours also computes the balance loss and the experts' loads. HF Trainer
      has neither, and uses fused AdamW and `grouped_mm`, the fastest of its experts' forms here.
    recipe: moe-1b
    warmup: 1
    steps: 4
    set:
      model.config.num_hidden_layers: 2
      model.config.vocab_size: 8376
      recompute: none
      train.global_batch: 2
      train.micro_batch: 2
    cases:
      ours: {}
      hf-compiled: {runner: hf, set: {model.config.experts_implementation: grouped_mm}}
