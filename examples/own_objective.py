"""Train with a loss of your own: the focal loss, which weighs easy tokens less.

Run it with `python examples/own_objective.py`, or on any backend:
`torchrun --nproc-per-node 2 examples/own_objective.py backend.name=zero3`.
"""

import sys

import fsdp_trainer


class Focal(fsdp_trainer.Objective):
    def loss(self, logits, examples):
        log_probs = logits.log_probs()  # [rows, length], and 0 where there is no target.
        weights = (1 - log_probs.exp()) ** 2
        # Both are sums, which the trainer divides by the whole step's targets.
        return -(weights * log_probs).sum(), {"cross_entropy": -log_probs.sum()}


result = fsdp_trainer.train("demo", sys.argv[1:], objective=Focal())
print(f"The focal loss ended at {result.loss:.3f}.")
