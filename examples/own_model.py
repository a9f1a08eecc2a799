"""Train a model of your own, with its own loss and its own blocks.

Run it with `python examples/own_model.py`, or sharded:
`torchrun --nproc-per-node 2 examples/own_model.py backend.name=fsdp2`.
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F

import fsdp_trainer
from fsdp_trainer.contracts import IGNORE, Output


class Block(nn.Module):
    """A causal convolution over the last four positions."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.convolve = nn.Conv1d(width, width, 4)

    def forward(self, x):
        padded = F.pad(self.norm(x).transpose(1, 2), (3, 0))
        return x + F.gelu(self.convolve(padded)).transpose(1, 2)


class ConvLM(fsdp_trainer.LanguageModel):
    vocab_size = 256

    def __init__(self, width=64, depth=2):
        super().__init__()
        self.embed = nn.Embedding(self.vocab_size, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, self.vocab_size)
        self.flops = 6 * sum(p.numel() for p in [*self.layers.parameters(), self.head.weight])

    def forward(self, batch, carry=None):
        logits = self.head(self.layers(self.embed(batch.inputs))).float()
        if batch.targets is None:  # A sample needs the next token's logits.
            return Output(None, logits=logits[:, -1])
        logits, targets = logits.flatten(0, 1), batch.targets.flatten()
        # A sum, not a mean: the trainer divides by the targets of all ranks.
        return Output(F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum"))

    def blocks(self):
        return list(self.layers)

    def flops_per_token(self, length):
        return self.flops


torch.manual_seed(0)  # Every rank must start from the same weights.
model = ConvLM()
result = fsdp_trainer.train("demo", ["train.steps=100", *sys.argv[1:]], model=model)
print(f"The validation loss is {result.val_loss:.3f}, and `model` now has the trained weights.")
