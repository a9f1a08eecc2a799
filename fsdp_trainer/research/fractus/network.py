"""Builds the Fractus network. Weights have the original's names, with `layers` for `blocks`.

Exports carry this file and those that it imports, so they need only torch and import each other
by relative names. The residual stream, the phases and the carried state are fp32 in every
precision. Constants are made in the forward pass, since a backend may cast buffers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import LinearAttention, level_offsets
from .experts import Experts
from .routing import Kuramoto, gate_matrix, route


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight.float(), self.bias.float(), self.eps)


class FractusBlock(nn.Module):
    def __init__(self, config: Any, kuramoto: type[Kuramoto], experts: type[Experts]) -> None:
        super().__init__()
        c, width = config, config.d_model
        self.top_k, self.by_token = c.top_k, c.router == "token"
        self.norm_attn = Norm(width, c.norm_eps)
        self.attn = LinearAttention(width, c.n_heads, c.head_width, c.n_levels)
        self.norm_kur = Norm(width, c.norm_eps)
        self.kuramoto = kuramoto(c.n_oscillators, c.coupling_rank, width if self.by_token else None)
        self.norm_moe = Norm(width, c.norm_eps)
        self.moe = experts(c.n_experts, width, c.expert_width, c.expert_rank)

    def forward(
        self, h: Tensor, s: Tensor, z: Tensor, offsets: Tensor, spread: Tensor, gating: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns the stream, the next attention state, the routing angles, the chosen experts, and
        each row's mean direction as the router gets it."""
        assert s.dtype == gating.dtype == torch.float32, "the backend must not cast a block's input"
        attended, s, z = self.attn(self.norm_attn(h), s, z, offsets)
        h = h + attended
        with torch.autocast(h.device.type, enabled=False):
            deciding = self.norm_kur(h if self.by_token else h[:, -1:])
            angles = self.kuramoto(deciding.flatten(0, 1), spread)
            routed = route(angles.unflatten(0, (len(h), -1)), gating, self.top_k)
            direction = F.layer_norm(h, h.shape[-1:], eps=self.norm_kur.eps).mean(1)
        experts, gates = (t.expand(-1, h.shape[1], -1).flatten(0, 1) for t in routed)
        mixed = self.moe(self.norm_moe(h).flatten(0, 1), experts, gates)
        return h + mixed.view_as(h), s, z, angles, experts, direction


class Features(NamedTuple):
    hidden: Tensor
    """What the head reads, [rows, length, d_model]."""
    carry: dict[str, Tensor]
    load: Tensor
    """Each expert's mean gate, [blocks, rows, experts]."""
    counts: Tensor
    """Each expert's tokens, [blocks, experts]."""
    common: Tensor
    """The share of a row's normalised tokens that they have in common, [blocks, rows]."""


class Network(nn.Module):
    """Holds all but the head. A model inherits from it, so that weights' names have no prefix."""

    def build(
        self, sizes: Any, kuramoto: type[Kuramoto] = Kuramoto, experts: type[Experts] = Experts
    ) -> None:
        """Makes the layers. `sizes` has the attributes of a `FractusConfig`."""
        self.sizes = sizes
        # Handing over a weight skips the default initialiser, which is slow to load on meta.
        weight = torch.empty(sizes.vocab_size, sizes.d_model)
        self.observe = nn.Embedding(sizes.vocab_size, sizes.d_model, _weight=weight)
        blocks = (FractusBlock(sizes, kuramoto, experts) for _ in range(sizes.n_layers))
        self.layers = nn.ModuleList(blocks)
        # The original's checkpoints hold these, and no loss reaches them.
        self.confidence_head = nn.Linear(sizes.d_model, 1).requires_grad_(False)
        self.salience_head = nn.Linear(sizes.d_model, 1).requires_grad_(False)

    def initial_carry(self, rows: int) -> dict[str, Tensor]:
        sizes = self.sizes
        heads = (rows, sizes.n_layers, sizes.n_heads, sizes.head_width)
        shapes = {"thought": (rows, sizes.d_model), "s": (*heads, heads[-1]), "z": heads}
        return {
            name: torch.zeros(shape, dtype=torch.float32, device="cpu")
            for name, shape in shapes.items()
        }

    def run_blocks(self, tokens: Tensor, carry: dict[str, Tensor] | None = None) -> Features:
        sizes, device = self.sizes, tokens.device
        if carry is None:
            carry = {k: v.to(device) for k, v in self.initial_carry(len(tokens)).items()}
        offsets = level_offsets(sizes.n_levels, device)
        spread = torch.arange(sizes.n_oscillators, device=device).float() / sizes.n_oscillators
        gating = gate_matrix(sizes.n_experts).to(device, non_blocking=True)
        thought = F.pad(carry["thought"].unsqueeze(1), (0, 0, 0, tokens.shape[1] - 1))
        h = self.observe(tokens).float() + thought
        # Blocks first, so that each one's state is contiguous.
        states = (carry[name].transpose(0, 1).contiguous() for name in "sz")
        results = []
        for block, s, z in zip(self.layers, *states, strict=True):
            h, *others = block(h, s, z, offsets, spread, gating)
            results.append(others)
        s, z, angles, experts, directions = zip(*results, strict=True)
        following = {
            "thought": h[:, -1].detach().clone(),
            "s": torch.stack(s, 1).detach().mul_(sizes.state_decay),
            "z": torch.stack(z, 1).detach().mul_(sizes.state_decay),
        }
        with torch.autocast(device.type, enabled=False):
            load = (
                (torch.stack(angles).unflatten(1, (len(tokens), -1)) @ gating).softmax(-1).mean(2)
            )
        chosen = torch.stack(experts).flatten(1)
        counts = chosen.new_zeros(len(chosen), sizes.n_experts)
        counts.scatter_add_(1, chosen, torch.ones_like(chosen))
        common = torch.stack(directions).square().mean(2)
        return Features(h, following, load, counts, common)
