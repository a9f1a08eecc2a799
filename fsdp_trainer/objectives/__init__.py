"""What a run minimises: cross-entropy, DPO's loss, or the divergence from a teacher."""

from fsdp_trainer.objectives.base import CrossEntropy, Examples, Logits, Objective
from fsdp_trainer.objectives.distill import Distillation
from fsdp_trainer.objectives.dpo import DPO

__all__ = ["DPO", "CrossEntropy", "Distillation", "Examples", "Logits", "Objective"]
