"""Defines the keys of the `ternary` kind."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fsdp_trainer.config.base import Count, NonNegative, Size
from fsdp_trainer.models.common.config import LlamaShape


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


class TernaryConfig(LlamaShape):
    kind: Literal["ternary"] = "ternary"
    """The GPT layout with ternary weights in its blocks."""
    loops: Annotated[tuple[Size, ...], Field(min_length=1), BeforeValidator(_listed)] = (1,)
    """Passes through the middle blocks. A list, such as [1, 2, 3], splits the run equally."""
    outer_layers: Count | None = None
    """Blocks at each end that are not looped. By default a quarter of `n_layers`, rounded."""
    mtp_heads: Count = 0
    """Extra heads for multi-token prediction: head k predicts k tokens beyond the next."""
    mtp_weight: NonNegative = 0.3
    """Weight of the extra heads' mean loss."""

    @property
    def looped(self) -> range:
        """Returns the indices of the middle blocks."""
        outer = (self.n_layers + 1) // 4 if self.outer_layers is None else self.outer_layers
        return range(outer, self.n_layers - outer)

    def loops_at(self, progress: float) -> int:
        """Returns the number of passes once this share of the run is done."""
        return self.loops[min(int(progress * len(self.loops)), len(self.loops) - 1)]

    @model_validator(mode="after")
    def _has_a_middle(self) -> Self:
        if not self.looped:
            raise ValueError(
                f"model.outer_layers={self.outer_layers} at each end leaves none of "
                f"model.n_layers={self.n_layers} to loop; use at most {(self.n_layers - 1) // 2}"
            )
        return self
