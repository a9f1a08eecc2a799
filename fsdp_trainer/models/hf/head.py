"""Computes the fused loss for a model whose forward pass is not ours.

The model runs as it always does, but its call of the head is answered with a few rows of known
numbers instead of logits. What it makes of them shows its scaling and soft cap, or shows that it
does something else and must be refused. The real head is then called once, for the loss.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.loss import LogitMap, Logits
from fsdp_trainer.kernels.scoring import score
from fsdp_trainer.runtime.private.torch import is_fake

# A soft cap leaves the first alone and saturates on the second.
_TINY, _HUGE = 2.0**-20, 2.0**40


def _refusal(cause: str) -> UserError:
    return UserError(
        f"model.fused_loss: this model's head cannot be fused with the loss, because {cause}. "
        "Set model.fused_loss=false to compute whole logits."
    )


def _probe(width: int, device: torch.device) -> Tensor:
    spread = torch.linspace(-80, 80, width, device=device)
    rows = (torch.full_like(spread, _TINY), torch.full_like(spread, _HUGE), spread)
    return torch.stack(rows).unsqueeze(0)


def _measure(answer: Tensor, width: int) -> LogitMap:
    probe = _probe(width, answer.device)
    if answer.shape != probe.shape:
        raise _refusal("the model reshapes its logits")
    if answer.requires_grad:
        raise _refusal("trained weights act on its logits")
    tiny, huge = answer[0, :2, 0].tolist()
    scale = 1.0 if math.isclose(tiny, _TINY, rel_tol=1e-6) else tiny / _TINY
    shape = LogitMap(scale, huge if 0 < huge < scale * _HUGE / 2 else None)
    if not torch.allclose(shape(probe), answer.float(), rtol=1e-5, atol=0):
        raise _refusal("the model does more to its logits than scale and cap them")
    return shape


class FusedHead(nn.Linear):
    """A model's own head is given this class, so that its names and ties stay as they are."""

    autocast_weights = ("weight",)
    runs_once = True
    """In a pass, so that offload can hold it on the GPU for that call alone."""
    _seen: list[Tensor] | None
    _shapes: dict[tuple[bool, bool], LogitMap]

    @classmethod
    def adopt(cls, head: Any) -> None:
        if type(head) is not nn.Linear:
            raise _refusal("it is not a plain linear layer")
        head.__class__ = cls
        vars(head).update(_seen=None, _shapes={})

    def __call__(self, hidden: Tensor, *rest: Any) -> Any:
        # Ahead of the hooks, so that a sharded weight is gathered for the loss alone.
        if self._seen is None:
            return super().__call__(hidden, *rest)
        self._seen.append(hidden)
        return _probe(self.out_features, hidden.device)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None = None,
        shape: LogitMap | None = None,
        extra: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if targets is None or shape is None:
            return super().forward(hidden)
        return score(Logits(hidden, self.weight, targets, self.bias, shape, extra))

    def loss(self, run_model: Callable[[], Any], targets: Tensor) -> tuple[Tensor, Any]:
        """Returns the summed loss, and the model's output, whose logits are not real."""
        seen = self._seen = []
        try:
            output = run_model()
        except (RuntimeError, IndexError) as error:
            if seen and not self._shapes:
                raise _refusal("the model combines its logits with other tensors") from error
            raise
        finally:
            self._seen = None
        if len(seen) != 1 or seen[0].shape[:-1] != targets.shape:
            raise _refusal("the model does not call it once, on every position")
        # Measuring waits for the device, so it is done once for each mode.
        mode = (self.training, torch.is_grad_enabled())
        if mode not in self._shapes and not is_fake(output.logits) and not output.logits.is_meta:
            self._shapes[mode] = _measure(output.logits, self.out_features)
        return self(seen[0], targets, self._shapes.get(mode, LogitMap())), output
