"""DeepSpeed's ZeRO stages: the only package that imports deepspeed."""
