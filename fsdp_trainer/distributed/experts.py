"""Expert parallelism: each rank keeps some experts, and tokens travel to them. None is dropped."""

from __future__ import annotations

from typing import Any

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
    for layer in model.expert_layers():
        _Dispatch(layer, group)
    return list(model.expert_layers())


class _Dispatch:
    def __init__(self, layer: nn.Module, group: dist.ProcessGroup) -> None:
        self._group = group
        self._own = len(next(layer.parameters())) // group.size()
        replace_parameters(layer, lambda old: old.new_empty(self._own, *old.shape[1:]))
        layer.register_forward_pre_hook(self._send)
        layer.register_forward_hook(self._return)

    def _send(self, layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Sends the rows off, and returns those that arrive, each with its one expert and
        no gate."""
        x, chosen, gates = arguments
        ranks = self._group.size()
        owners, order = chosen.flatten().sort(stable=True)
        counts = owners.new_zeros(ranks * self._own).scatter_add_(
            0, owners, torch.ones_like(owners)
        )
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._group)
        # The one host wait: the all-to-all needs its sizes. A trace assumes even loads.
        totals = torch.stack((counts, arriving)).view(2, ranks, -1).sum(2)
        even = [len(part) for part in order.tensor_split(ranks)]
        sent, received = (even, even) if is_faking() else totals.tolist()
        self._call = order, gates, sent, received

        # Experts' gradients are averaged over fewer ranks than the others', so they are scaled
        # down on the way in to the experts, and what goes on to earlier layers is scaled up again.
        rows = x.index_select(0, order // chosen.shape[1])
        rows = exchange(rows, self._group, sent, received, grad_scale=ranks)
        experts = torch.arange(len(counts), device=x.device) % self._own
        experts = experts.repeat_interleave(arriving, output_size=len(rows))
        # One spare row, so that a rank with no tokens still runs the same backward pass.
        rows, experts = F.pad(rows, (0, 0, 0, 1)), F.pad(experts, (0, 1)).unsqueeze(1)
        return rows, experts, torch.ones_like(experts, dtype=rows.dtype)

    def _return(self, layer: nn.Module, _: Any, out: Tensor) -> Tensor:
        order, gates, sent, received = self._call
        del self._call
        out = exchange(out[:-1], self._group, received, sent, grad_scale=1 / self._group.size())
        out = out.index_select(0, order.argsort()).unflatten(0, gates.shape)
        return (out * gates.unsqueeze(-1)).sum(1).to(out.dtype)
