"""Computes Fractus straight from its equations, for `check`, the tests and the benchmarks.

It has the original's two costs and no others. Each token gathers a copy of its experts' weights,
and the attention state S is materialised at every position. It shares no code with the package.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]
State = tuple[Tensor, list[tuple[Tensor, Tensor]]]
"""The last position's output, and each block's S and z."""

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@functools.cache
def expert_angles(count: int) -> list[float]:
    order = 2 * count
    farey = sorted(a / b for b in range(1, order + 1) for a in range(b + 1) if math.gcd(a, b) == 1)
    return [2 * math.pi * farey[e * len(farey) // count] for e in range(count)]


def norm(w: Weights, name: str, h: Tensor, config: Any) -> Tensor:
    return F.layer_norm(h, h.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], config.norm_eps)


def attention(w: Weights, x: Tensor, s0: Tensor, z0: Tensor, config: Any) -> tuple[Tensor, ...]:
    q, k, v = (
        (x @ weight + bias).unflatten(-1, (config.n_heads, -1))
        for weight, bias in zip(w["attn.w_qkv"], w["attn.b_qkv"], strict=True)
    )
    mix = last_s = last_z = x.new_zeros(())
    for level, share in enumerate(w["attn.level_logits"].softmax(0)):
        offset = GOLDEN_RATIO ** (-2 * level)
        queries, keys = F.elu(q + offset) + 1, F.elu(k + offset) + 1
        s = s0[:, None] + (keys[..., None] * v[..., None, :]).cumsum(1)
        z = z0[:, None] + keys.cumsum(1)
        read = (queries[..., None, :] @ s).squeeze(-2)
        mix = mix + share * read / (queries * z).sum(-1, keepdim=True)
        last_s = last_s + s[:, -1].detach() / config.n_levels
        last_z = last_z + z[:, -1].detach() / config.n_levels
    return mix.flatten(2) @ w["attn.w_out"] + w["attn.b_out"], last_s, last_z


def angle(w: Weights, x: Tensor, config: Any) -> Tensor:
    n, u = config.n_oscillators, w["kuramoto.coupling_u"]
    coupling = u @ w["kuramoto.coupling_lambda"].diag() @ u.T

    def slope(theta: Tensor) -> Tensor:
        pull = (coupling * (theta[..., None, :] - theta[..., :, None]).sin()).sum(-1)
        return w["kuramoto.omega"] - 0.01 * theta + pull

    start = 2 * math.pi * torch.arange(n, device=x.device) / n
    theta = 2 * math.pi * x.mean(-1, keepdim=True) + start
    if config.router == "token":
        theta = theta + x @ w["kuramoto.projection"]
    theta = theta % (2 * math.pi)
    k1 = slope(theta)
    k2 = slope(theta + 0.05 * k1)
    k3 = slope(theta + 0.05 * k2)
    k4 = slope(theta + 0.1 * k3)
    theta = (theta + 0.1 * (k1 + 2 * k2 + 2 * k3 + k4) / 6) % (2 * math.pi)
    return torch.atan2(theta.sin().sum(-1), theta.cos().sum(-1))


def experts(w: Weights, x: Tensor, chosen: Tensor, config: Any) -> Tensor:
    """Returns what each chosen expert makes of its token, as [rows, length, top_k, d_model]."""

    def own(name: str) -> Tensor:
        return w[f"moe.{name}"].index_select(0, chosen.flatten())

    def layer(x: Tensor, n: int) -> Tensor:
        if config.expert_rank:
            x = own(f"scale{n}") * (x @ own(f"V{n}")) @ own(f"U{n}").mT
        else:
            x = x @ own(f"w{n}")
        return x + own(f"b{n}")[:, None]

    x = x.flatten(0, 1).repeat_interleave(config.top_k, 0)[:, None]
    return layer(F.gelu(layer(x, 1), approximate="tanh"), 2).view(*chosen.shape, -1)


def block(w: Weights, h: Tensor, s: Tensor, z: Tensor, config: Any) -> tuple[Tensor, ...]:
    attended, s, z = attention(w, norm(w, "norm_attn", h, config), s, z, config)
    h = h + attended
    count = config.n_experts
    with torch.autocast(h.device.type, enabled=False):
        angles = angle(w, norm(w, "norm_kur", h, config), config)
        if config.router == "chunk":
            angles = angles[:, -1:].expand_as(angles)
        gates = (4 * (angles[..., None] - h.new_tensor(expert_angles(count))).cos()).softmax(-1)
    load = gates.mean((0, 1)) if config.router == "chunk" else gates.mean(1)
    balance = config.balance_weight * count * (load - 1 / count).square().sum(-1).mean()
    if config.router == "token":
        centred = h - h.mean(-1, keepdim=True)
        unit = centred / (centred.square().mean(-1, keepdim=True) + config.norm_eps).sqrt()
        common = unit.mean(1).square()
        balance = balance + config.centring_weight * common.mean()
    top, chosen = gates.topk(config.top_k)
    outputs = experts(w, norm(w, "norm_moe", h, config), chosen, config)
    return h + (outputs * (top / top.sum(-1, keepdim=True))[..., None]).sum(2), s, z, balance


def forward(
    weights: Weights, config: Any, tokens: Tensor, carry: State | None = None
) -> tuple[Tensor, Tensor, State]:
    """Returns the logits, the auxiliary loss (a mean over rows) and the next carry."""
    h = F.embedding(tokens, weights["observe.weight"])
    if carry is None:
        z = h.new_zeros(len(h), config.n_heads, config.head_width)
        s = h.new_zeros(*z.shape, config.head_width)
        carry = h.new_zeros(len(h), config.d_model), [(s, z)] * config.n_layers
    thought, states = carry
    h = torch.cat((h[:, :1] + thought[:, None], h[:, 1:]), 1)
    balance, following = h.new_zeros(()), []
    for index, (s, z) in enumerate(states):
        prefix = f"layers.{index}."
        own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        h, s, z, part = block(own, h, s, z, config)
        balance = balance + part
        following.append((s * config.state_decay, z * config.state_decay))
    return h @ weights["observe.weight"].T, balance, (h[:, -1].detach(), following)


def train(
    weights: Weights,
    config: Any,
    batches: Iterable[tuple[Tensor, Tensor]],
    optimizer: torch.optim.Optimizer,
    *,
    clip: float = 1.0,
    autocast: torch.dtype | None = None,
) -> Iterator[tuple[float, float, float]]:
    """Trains on (inputs, targets), and yields each step's loss, auxiliary loss and norm."""
    carry = None
    for inputs, targets in batches:
        with torch.autocast(inputs.device.type, autocast, enabled=autocast is not None):
            logits, aux, carry = forward(weights, config, inputs, carry)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        (loss + aux).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), aux.item(), grad_norm.item()
