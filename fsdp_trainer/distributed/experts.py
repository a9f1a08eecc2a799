"""Expert parallelism: each rank keeps some experts, and tokens travel to them. None is dropped."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.contracts import HasExperts
from fsdp_trainer.distributed.exchange import exchange
from fsdp_trainer.distributed.mesh import EXPERT, Mesh
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.torch import is_faking
from fsdp_trainer.tensors import replace_parameters


def check_experts(model: HasExperts, ranks: int) -> None:
    setting = f"backend.expert_parallel={ranks}"
    counts = {len(p) for layer in model.expert_layers() for p in layer.parameters()}
    if not counts:
        raise UserError(
            f"{setting}: this model has no stacked experts, or they run on transformers' own code: "
            "with model.config.experts_implementation, or a last norm. Set it to 1."
        )
    if uneven := [count for count in counts if count % ranks]:
        raise UserError(f"{setting} must divide the model's {uneven[0]} experts.")


def split_experts(model: HasExperts, mesh: Mesh) -> list[nn.Module]:
    """Cuts a meta model's expert layers to this rank's experts, and returns those that were cut."""
    if (group := mesh.group(EXPERT)) is None:
        return []
    layers, ranks = list(model.expert_layers()), group.size()
    for layer in layers:
        own = len(next(layer.parameters())) // ranks
        replace_parameters(layer, lambda old: old.new_empty(len(old) // ranks, *old.shape[1:]))
        layer.forward = _Dispatch(layer.forward, group, own).forward
    return layers


class _Dispatch:
    """Takes the place of a layer's `forward`, which then sees only the rows for its own experts.

    It keeps nothing between calls and never branches on a size, so a block compiles as one graph
    that serves every routing.
    """

    def __init__(self, experts: Callable[..., Tensor], group: dist.ProcessGroup, own: int) -> None:
        self._experts, self._group, self._own = experts, group, own

    def _sizes(self, leaving: Tensor, arriving: Tensor, rows: int) -> list[list[int]]:
        """Counts the rows for each rank and from each. It is the layer's one wait for the GPU."""
        ranks = self._group.size()
        if not torch.compiler.is_compiling() and is_faking():  # `plan` assumes even loads.
            return 2 * [[(rows + rank) // ranks for rank in range(ranks)]]
        return torch.stack((leaving, arriving)).view(2, ranks, -1).sum(2).cpu().tolist()

    def forward(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        group, ranks = self._group, self._group.size()
        owners, order = chosen.flatten().sort(stable=True)
        leaving = owners.new_zeros(ranks * self._own)
        leaving = leaving.scatter_add(0, owners, torch.ones_like(owners))
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=group)
        sent, received = self._sizes(leaving, arriving, len(order))

        # Experts' gradients are averaged over fewer ranks than the others', so they are scaled
        # down on the way in to the experts, and what goes on to earlier layers is scaled up again.
        rows = x.index_select(0, order // chosen.shape[1])
        rows = exchange(rows, group, sent, received, grad_scale=ranks)
        experts = torch.arange(len(leaving), device=x.device) % self._own
        experts = experts.repeat_interleave(arriving, output_size=rows.shape[0])
        # One spare row, so that a rank with no tokens still runs the same backward pass.
        rows, experts = F.pad(rows, (0, 0, 0, 1)), F.pad(experts, (0, 1)).unsqueeze(1)
        out = self._experts(rows, experts, torch.ones_like(experts, dtype=rows.dtype))

        out = exchange(out[:-1], group, received, sent, grad_scale=1 / ranks)
        out = out.index_select(0, order.argsort()).unflatten(0, gates.shape)
        return (out * gates.unsqueeze(-1)).sum(1).to(out.dtype)
