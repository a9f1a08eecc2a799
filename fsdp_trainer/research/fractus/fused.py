"""Runs the layers for the trainer: on a GPU, with one launch for each of their costly parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, Kernel, operator
from fsdp_trainer.kernels.grouped import grouped_product, work_dtype
from fsdp_trainer.research.fractus.experts import Experts
from fsdp_trainer.research.fractus.routing import Kuramoto, mean_angle
from fsdp_trainer.runtime.device_spec import spec

TOKENS_PER_PROGRAM = 16
# The coupling matrix has to fit in a program's shared memory.
MAX_OSCILLATORS = 32


def _plain_backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    grads: tuple[Tensor, ...] = torch.func.vjp(mean_angle, *inputs)[1](grad)
    return grads


def _triton_forward(*tensors: Tensor) -> Tensor:
    from fsdp_trainer.research.fractus.kuramoto_triton import forward

    theta, omega, coupling = (t.contiguous() for t in tensors)
    return forward(theta, omega, coupling, TOKENS_PER_PROGRAM)


def _triton_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    from fsdp_trainer.research.fractus.kuramoto_triton import backward

    grad, theta, omega, coupling = (t.contiguous() for t in tensors)
    return backward(grad, theta, omega, coupling, TOKENS_PER_PROGRAM)


def _example(device: torch.device) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    shapes = ((21, 2), (21, 12), (12,), (12, 12))
    return tuple(
        torch.randn(shape, generator=generator, device="cpu").to(device) for shape in shapes
    )


FORWARD = Kernel("Kuramoto", mean_angle, _triton_forward, lambda on: _example(on)[1:], 1e-4)
BACKWARD = Kernel("Kuramoto gradient", _plain_backward, _triton_backward, _example, 1e-4)


def _forward_cost(theta: Tensor, omega: Tensor, coupling: Tensor) -> Cost:
    moved = 4 * (theta.numel() + 2 * len(theta) + omega.numel() + coupling.numel())
    return Cost(1, moved, 16.0 * len(theta) * coupling.numel())


def _backward_cost(grad: Tensor, theta: Tensor, omega: Tensor, coupling: Tensor) -> Cost:
    """Counts each program's sums over its tokens as scratch, which two more launches add up."""
    partial = 4 * -(-len(theta) // TOKENS_PER_PROGRAM) * (omega.numel() + coupling.numel())
    forward = _forward_cost(theta, omega, coupling)
    return Cost(3, 2 * (forward.bytes + partial), 4 * forward.flops, partial)


@operator(fake=lambda theta, *_: theta.new_empty(len(theta), 2), cost=_forward_cost)
def kuramoto(theta: Tensor, omega: Tensor, coupling: Tensor) -> Tensor:
    angles: Tensor = FORWARD(theta, omega, coupling)
    return angles


@operator(fake=lambda _, *inputs: tuple(t.new_empty(t.shape) for t in inputs), cost=_backward_cost)
def kuramoto_backward(
    grad: Tensor, theta: Tensor, omega: Tensor, coupling: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(grad.device.type, enabled=False):
        d_theta, d_omega, d_coupling = BACKWARD(grad, theta, omega, coupling)
    return d_theta, d_omega, d_coupling


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return kuramoto_backward(grad, *ctx.saved_tensors)


torch.library.register_autograd("fsdp_trainer::kuramoto", _backward, setup_context=_save)


class FusedKuramoto(Kuramoto):
    def mean_angle(self, theta: Tensor, omega: Tensor, coupling: Tensor) -> Tensor:
        fused = spec(theta.device).triton and len(omega) <= MAX_OSCILLATORS
        return (kuramoto if fused else mean_angle)(theta, omega, coupling)


class FusedExperts(Experts):
    def work_dtype(self, rows: int) -> torch.dtype:
        return work_dtype(self.w1 if self.dense else self.V1, rows)

    def product(self, x: Tensor, stack: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        return grouped_product(x, stack, ends, transposed)

    def lookup(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Callable[[Tensor], Tensor]:
        if not spec(rows.device).asynchronous:
            return super().lookup(rows, owners, ends)
        # As a product with ones it is one launch each way, casts included.
        ones = rows.new_ones(len(rows), 1)
        return lambda stack: grouped_product(ones, stack.view(len(stack), 1, -1), ends, False)
