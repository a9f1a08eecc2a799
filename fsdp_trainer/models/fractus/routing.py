"""From a token to an angle, and from the angle to its experts. All of it is fp32."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdp_trainer.config.fractus import FractusConfig

_CONCENTRATION = 4.0
_DAMPING = 0.01
_STEP = 0.1


@functools.cache
def expert_phases(experts: int) -> tuple[float, ...]:
    """Where the experts sit on the circle: at evenly spaced terms of a Farey sequence."""
    order = 2 * experts
    a, b, c, d = 0, 1, 1, order
    fractions = [0.0]
    while c <= d:
        fractions.append(c / d)
        factor = (order + b) // d
        a, b, c, d = c, d, factor * c - a, factor * d - b
    return tuple(math.tau * fractions[e * len(fractions) // experts] for e in range(experts))


class Kuramoto(nn.Module):
    """Coupled oscillators that start at phases set by the token, and move for one RK4 step."""

    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.empty(config.n_oscillators))
        self.coupling_u = nn.Parameter(torch.empty(config.n_oscillators, config.coupling_rank))
        self.coupling_lambda = nn.Parameter(torch.empty(config.coupling_rank))
        self.projection = (
            nn.Parameter(torch.empty(config.d_model, config.n_oscillators))
            if config.router == "token"
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        """The oscillators' mean angle, [...], for features [..., d_model]."""
        omega, u = self.omega.float(), self.coupling_u.float()
        coupling = (u * self.coupling_lambda.float()) @ u.T

        def velocity(theta: Tensor) -> Tensor:
            # sin(b - a) = sin b cos a - cos b sin a, which spares the matrix of all pairs.
            sin, cos = theta.sin(), theta.cos()
            return omega - _DAMPING * theta + cos * (sin @ coupling) - sin * (cos @ coupling)

        spread = torch.arange(len(omega), device=x.device, dtype=x.dtype) / len(omega)
        theta = math.tau * (x.mean(-1, keepdim=True) + spread)
        if self.projection is not None:
            theta = theta + x @ self.projection.float()
        theta = theta % math.tau
        k1 = velocity(theta)
        k2 = velocity(theta + _STEP / 2 * k1)
        k3 = velocity(theta + _STEP / 2 * k2)
        k4 = velocity(theta + _STEP * k3)
        theta = theta + _STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return torch.atan2(theta.sin().sum(-1), theta.cos().sum(-1))


class Route(NamedTuple):
    experts: Tensor
    """[rows, positions, top_k]"""
    gates: Tensor
    """Of those experts; they sum to 1."""
    balance: Tensor
    """The balance loss, summed over rows."""


def route(angles: Tensor, phases: Tensor, config: FractusConfig) -> Route:
    """Von Mises gates for angles [rows, positions] over the experts at `phases`."""
    logits = _CONCENTRATION * (angles.unsqueeze(-1) - phases).cos()
    top, experts = logits.topk(config.top_k)
    load = logits.softmax(-1).mean(1)
    if config.router == "chunk":
        # The original pools the rows, so its loss depends on which of them share a pass.
        load = load.mean(0).expand_as(load)
    balance = config.n_experts * (load - 1 / config.n_experts).square().sum()
    return Route(experts, top.softmax(-1), balance)
