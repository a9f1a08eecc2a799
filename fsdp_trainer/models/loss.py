"""Implements the output layer of our own models, and of a user's `LanguageModel`."""

from torch import Tensor, nn

from fsdp_trainer.kernels.loss import Logits
from fsdp_trainer.kernels.scoring import score


class Head(nn.Module):
    """Owns the output weight, so that sharded backends gather it for the loss as for any layer."""

    autocast_weights = ("weight",)

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        extra: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Returns the summed loss, or without targets the logits."""
        if targets is None:
            return nn.functional.linear(hidden.to(self.weight.dtype), self.weight).float()
        return score(Logits(hidden, self.weight, targets, extra=extra))
