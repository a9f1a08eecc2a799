# A Qwen3-MoE of 990,490,112 parameters from scratch. A token goes to 8 of 128 experts in each block.
#   fsdp-trainer train moe-1b data.train=TOKEN_FILES
#   fsdp-trainer train moe-1b data.train=TEXT data.tokenizer=openai-community/gpt2
precision: bf16_pure
recompute: full
model:
  kind: hf
  balance: layers # Pooled over layers, one's idle experts could hide behind another's busy ones.
  config:
    model_type: qwen3_moe
    vocab_size: 50257 # GPT-2's. For a larger tokenizer, set model.config.vocab_size.
    hidden_size: 1024
    num_hidden_layers: 12
    num_attention_heads: 16
    num_key_value_heads: 4
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 192
    norm_topk_prob: true
    router_aux_loss_coef: 0.01
    tie_word_embeddings: true
data:
  seq_len: 2048
train:
  tokens: 3B
  global_batch: 16
  micro_batch: 16 # The whole batch, so that balancing needs no second forward pass.
optim:
  name: adamw
  lr: 4e-4
  final_lr_ratio: 0.1
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1
  schedule: cosine
  warmup: 0.02
checkpoint:
  every: 2000
eval:
  every: 2000
