"""DeepSpeed's ZeRO. Only the benchmarks' bare loop imports deepspeed from anywhere else."""
