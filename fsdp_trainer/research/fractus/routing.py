"""Maps a token to an angle, and the angle to its experts, all in fp32.

An angle is held as its cosine and sine, so that its logits for all experts are one product.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn

DAMPING = 0.01
STEP = 0.1
_CONCENTRATION = 4.0


@functools.cache
def expert_phases(experts: int) -> tuple[float, ...]:
    """Returns where the experts sit on the circle: at evenly spaced terms of a Farey sequence."""
    order = 2 * experts
    a, b, c, d = 0, 1, 1, order
    fractions = [0.0]
    while c <= d:
        fractions.append(c / d)
        factor = (order + b) // d
        a, b, c, d = c, d, factor * c - a, factor * d - b
    return tuple(math.tau * fractions[e * len(fractions) // experts] for e in range(experts))


def gate_matrix(experts: int) -> Tensor:
    """Returns a CPU matrix [2, experts] from an angle to von Mises logits, 4 cos(angle - phase)."""
    phases = torch.tensor(expert_phases(experts), dtype=torch.float32, device="cpu")
    return _CONCENTRATION * torch.stack((phases.cos(), phases.sin()))


def mean_angle(theta: Tensor, omega: Tensor, coupling: Tensor) -> Tensor:
    """Returns [tokens, 2], after one RK4 step of the Kuramoto equation from theta [tokens,
    oscillators]."""

    def velocity(theta: Tensor) -> Tensor:
        # sin(b - a) = sin b cos a - cos b sin a, which spares the matrix of all pairs.
        sin, cos = theta.sin(), theta.cos()
        return omega - DAMPING * theta + cos * (sin @ coupling) - sin * (cos @ coupling)

    k1 = velocity(theta)
    k2 = velocity(theta + STEP / 2 * k1)
    k3 = velocity(theta + STEP / 2 * k2)
    k4 = velocity(theta + STEP * k3)
    theta = theta + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return nn.functional.normalize(torch.stack((theta.cos().sum(1), theta.sin().sum(1)), 1))


class Kuramoto(nn.Module):
    """Moves coupled oscillators for one step, from phases that the token sets."""

    def __init__(self, oscillators: int, rank: int, width: int | None) -> None:
        super().__init__()
        self.omega = nn.Parameter(torch.empty(oscillators))
        self.coupling_u = nn.Parameter(torch.empty(oscillators, rank))
        self.coupling_lambda = nn.Parameter(torch.empty(rank))
        self.projection = nn.Parameter(torch.empty(width, oscillators)) if width else None

    def mean_angle(self, theta: Tensor, omega: Tensor, coupling: Tensor) -> Tensor:
        return mean_angle(theta, omega, coupling)

    def forward(self, x: Tensor, spread: Tensor) -> Tensor:
        """Returns the mean angle [tokens, 2] for x [tokens, width].

        `spread` is the start, in turns.
        """
        u = self.coupling_u.float()
        coupling = (u * self.coupling_lambda.float()) @ u.T
        theta = math.tau * (x.mean(1, keepdim=True) + spread)
        if self.projection is not None:
            theta = torch.addmm(theta, x, self.projection.float())
        return self.mean_angle(theta % math.tau, self.omega.float(), coupling)


def route(angles: Tensor, gate_matrix: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Returns each angle's experts and their gates, which sum to 1; both [..., top_k]."""
    top, experts = (angles @ gate_matrix).topk(top_k)
    return experts, top.softmax(-1)
