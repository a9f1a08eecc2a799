"""Train language models with the same numbers on DDP, FSDP2 and DeepSpeed ZeRO."""
