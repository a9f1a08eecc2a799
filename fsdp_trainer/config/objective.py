"""Defines the `objective` section."""

from typing import Literal, Self

from pydantic import model_validator

from fsdp_trainer.config.base import Fraction, Positive, Section


class ObjectiveConfig(Section):
    kind: Literal["lm", "dpo", "distill"] = "lm"
    """Cross-entropy, preference tuning, or distillation. Under `dpo`, batch sizes count pairs."""
    beta: Positive = 0.1
    """DPO's β. A larger one keeps the model closer to the one that the run started from."""
    teacher: str | None = None
    """The name, folder, run or export that `distill` learns from."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it, and the KL is multiplied by its square."""
    label_weight: Fraction = 0.0
    """The share of a distilled run's loss that is cross-entropy on the data's own tokens."""

    @model_validator(mode="after")
    def _teacher_needs_distill(self) -> Self:
        if self.teacher and self.kind != "distill":
            raise ValueError(
                f"objective.teacher does nothing with objective.kind={self.kind}; "
                "set objective.kind=distill, or objective.teacher=null"
            )
        return self

    @property
    def reads_pairs(self) -> bool:
        return self.kind == "dpo"

    @property
    def sequences(self) -> int:
        """Returns how many sequences of `data.seq_len` one row of a batch holds."""
        return 2 if self.reads_pairs else 1
