"""The optimizers' arithmetic, as operators on one weight's local rows.

They compute in fp32 whatever the tensors hold, and never wait for a GPU. Their common arguments:

- `divisor` and `skip` are as in `Optimizer.update`.
- `noise` and `offsets` round bf16 results, with one offset for each tensor that is rounded.
- `count` is the number of steps taken, this one included.
"""
