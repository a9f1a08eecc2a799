"""Defines the `optim` section: the optimizer and its schedule."""

from typing import Literal

from fsdp_trainer.config.base import (
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Size,
)


class OptimConfig(Section):
    name: Literal["adamw", "adamw8bit", "sgd", "adafactor", "muon"] = "adamw"
    """The optimizer. `muon` takes the blocks' matrices and leaves the rest to AdamW."""
    lr: NonNegative = 3e-4
    """Peak learning rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's decay rates for its two moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: BelowOne | None = None
    """Momentum of SGD (by default 0.9) or Muon (by default 0.95)."""
    momentum_warmup: Count = 0
    """Steps over which Muon's momentum rises from 0.8."""
    base_width: Size | None = None
    """Under `muon`, AdamW's weights take `lr` × √(this / the model's width). By default `lr`."""
    weight_decay: NonNegative = 0.0
    """Decay of matrices and embeddings, never of norms or biases, as torch's optimizers do it."""
    clip: NonNegative = 1.0
    """Largest global gradient norm; 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """The learning rate's shape after warm-up."""
    warmup: NonNegative = 0
    """Steps of linear warm-up, or a fraction of the run when below 1."""
    final_lr_ratio: Fraction = 0.0
    """The share of `lr` that the schedule decays to."""
    decay_share: Fraction = 0.2
    """The share of the run over which `wsd` decays."""
    in_backward: Literal["auto"] | bool = False
    """Update each weight as soon as its gradient exists. Needs `clip=0` and no accumulation.
    `auto` does so if the run allows it."""
    layer_decay: Fraction = 1.0
    """Factor on the learning rate for each block, counted down from the top."""
    unfreeze_stages: Size = 1
    """Unfreeze the blocks from the top in this many equal stages; 1 trains all from the start."""
    grokfast: NonNegative = 0.0
    """Grokfast's weight on the running mean of gradients; 0 turns it off."""
    grokfast_decay: BelowOne = 0.95
    """Decay of that running mean."""

    @property
    def effective_momentum(self) -> float:
        if self.momentum is not None:
            return self.momentum
        return 0.95 if self.name == "muon" else 0.9
