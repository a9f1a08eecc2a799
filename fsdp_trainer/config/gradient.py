"""Defines the `gradient` section, which says how gradients are obtained."""

from typing import Literal, Self

from pydantic import model_validator

from fsdp_trainer.config.base import Positive, Section, Size


class GradientConfig(Section):
    mode: Literal["bp", "zbp", "mezo"] = "bp"
    """Backpropagation, zeroth-order backpropagation, or MeZO."""
    eps: Positive | None = None
    """Size of the perturbation. By default 0.1 for ZBP and 1e-3 for MeZO."""
    n_probes: Size = 4
    """ZBP's probes for each branch."""
    probe: Literal["rademacher", "gaussian"] = "rademacher"
    """The distribution of ZBP's probes."""
    probe_chunk: Size = 8
    """How many probes ZBP evaluates at once. It changes memory and speed, not the estimate."""
    zero_estimate: bool = False
    """ZBP's control: use zero in place of every estimate."""
    log_cosine: bool = False
    """Log the cosine between ZBP's estimate and the true gradient, for each block."""

    @model_validator(mode="after")
    def _control_needs_zbp(self) -> Self:
        if self.zero_estimate and self.mode != "zbp":
            raise ValueError(
                f"gradient.zero_estimate is ZBP's control and does nothing with "
                f"gradient.mode={self.mode}; set gradient.mode=zbp"
            )
        return self
