"""Takes a step from reduced gradients: measures them, filters, clips, and calls the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fsdp_trainer.backends.scaling import each_norm
from fsdp_trainer.contracts import GradientFilter, Optimizer, StepPlan, Update
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware

Gradients = Mapping[str, Tensor]


def require_host_collectives(device: torch.device) -> None:
    """An offloaded update communicates on the host, which a group of the user's may not do."""
    if device != hardware.CPU and "cpu" not in torch.distributed.get_backend_config():
        raise UserError(
            "backend.offload: the process group cannot reduce tensors on the host. Create it "
            f"with backend={hardware.collective_backend(device)!r}."
        )


def apply_gradients(
    grads: Gradients,
    plan: StepPlan,
    optimizer: Optimizer,
    gradient_filter: GradientFilter | None,
    *,
    scale: Tensor,
    clip: float,
    whole_norm: Callable[[Gradients], Tensor],
    own_norms: Callable[[Gradients], dict[str, Tensor]] = each_norm,
) -> Update:
    """The gradients carry the loss scale `scale`, and `whole_norm` sums over all ranks."""
    norm = whole_norm(grads) / scale
    skip = ~norm.isfinite()
    if gradient_filter is not None:
        gradient_filter.apply(grads, scale, skip)
        norm = whole_norm(grads) / scale
        skip = skip | ~norm.isfinite()
    excess = ((norm + 1e-6) / clip).clamp(min=1) if clip else 1.0
    norms = own_norms(grads) if plan.measured else {}
    optimizer.update(grads, plan, scale * excess, skip)
    return Update(norm, skip, grad_norms=norms)
