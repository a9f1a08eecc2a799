# mypy: ignore-errors
"""Computes `routing.mean_angle` in Triton, and its gradient, which recomputes the four stages.

Oscillators are padded to a power of two. The padding is coupled to nothing, and left out of sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsdp_trainer.research.fractus import routing

# They stand after the tensor in a product, or the interpreter takes that for a constant too.
DAMPING, STEP = tl.constexpr(routing.DAMPING), tl.constexpr(routing.STEP)
OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _velocity(theta, omega, coupling):
    sin, cos = tl.sin(theta), tl.cos(theta)
    return omega - theta * DAMPING + cos * _dot(sin, coupling) - sin * _dot(cos, coupling)


@triton.jit
def _velocity_backward(grad, theta, coupling, d_omega, d_coupling):
    """Returns theta's gradient, and the two running sums with this stage's part added."""
    sin, cos = tl.sin(theta), tl.cos(theta)
    d_sin = _dot(grad * cos, tl.trans(coupling)) - grad * _dot(cos, coupling)
    d_cos = grad * _dot(sin, coupling) - _dot(grad * sin, tl.trans(coupling))
    d_coupling += _dot(tl.trans(sin), grad * cos) - _dot(tl.trans(cos), grad * sin)
    return d_sin * cos - d_cos * sin - grad * DAMPING, d_omega + tl.sum(grad, 0), d_coupling


@triton.jit
def _load(thetas, omegas, couplings, rows, tokens, N: tl.constexpr, PADDED: tl.constexpr):
    i, j = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    theta = tl.load(thetas + rows[:, None] * N + j, (rows[:, None] < tokens) & (j < N), 0.0)
    coupling = tl.load(couplings + i * N + j, (i < N) & (j < N), 0.0)
    return theta, tl.load(omegas + j, j < N, 0.0), coupling, j < N


@triton.jit
def _step(first, omega, coupling):
    """Returns where the second, third and fourth stages are evaluated, and where the step ends."""
    k1 = _velocity(first, omega, coupling)
    second = first + k1 * STEP / 2
    k2 = _velocity(second, omega, coupling)
    third = first + k2 * STEP / 2
    k3 = _velocity(third, omega, coupling)
    fourth = first + k3 * STEP
    k4 = _velocity(fourth, omega, coupling)
    return second, third, fourth, first + (k1 + 2 * k2 + 2 * k3 + k4) * STEP / 6


@triton.jit
def _mean(theta, real):
    x = tl.sum(tl.where(real, tl.cos(theta), 0.0), 1)
    y = tl.sum(tl.where(real, tl.sin(theta), 0.0), 1)
    length = tl.maximum(tl.sqrt(x * x + y * y), 1e-12)
    return x / length, y / length, length


@triton.jit
def forward_program(
    thetas,
    omegas,
    couplings,
    out,
    tokens,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first, omega, coupling, real = _load(thetas, omegas, couplings, rows, tokens, N, PADDED)
    _, _, _, last = _step(first, omega, coupling)
    x, y, _ = _mean(last, real)
    tl.store(out + 2 * rows, x, rows < tokens)
    tl.store(out + 2 * rows + 1, y, rows < tokens)


@triton.jit
def backward_program(
    grads,
    thetas,
    omegas,
    couplings,
    d_thetas,
    d_omegas,
    d_couplings,
    tokens,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    program = tl.program_id(0)
    rows = program * ROWS + tl.arange(0, ROWS)
    first, omega, coupling, real = _load(thetas, omegas, couplings, rows, tokens, N, PADDED)
    second, third, fourth, last = _step(first, omega, coupling)
    x, y, length = _mean(last, real)
    d_x = tl.load(grads + 2 * rows, rows < tokens, 0.0)
    d_y = tl.load(grads + 2 * rows + 1, rows < tokens, 0.0)
    d_angle = (x * d_y - y * d_x) / length
    along = x[:, None] * tl.cos(last) + y[:, None] * tl.sin(last)
    grad = tl.where(real, d_angle[:, None] * along, 0.0)

    d_omega, d_k = tl.zeros((PADDED,), tl.float32), tl.zeros((PADDED, PADDED), tl.float32)
    outer, inner = grad * STEP / 6, grad * STEP / 3
    d4, d_omega, d_k = _velocity_backward(outer, fourth, coupling, d_omega, d_k)
    d3, d_omega, d_k = _velocity_backward(inner + d4 * STEP, third, coupling, d_omega, d_k)
    d2, d_omega, d_k = _velocity_backward(inner + d3 * STEP / 2, second, coupling, d_omega, d_k)
    d1, d_omega, d_k = _velocity_backward(outer + d2 * STEP / 2, first, coupling, d_omega, d_k)

    n = tl.arange(0, PADDED)
    i, j = n[:, None], n[None, :]
    d_theta = grad + d1 + d2 + d3 + d4
    tl.store(d_thetas + rows[:, None] * N + j, d_theta, (rows[:, None] < tokens) & real)
    tl.store(d_omegas + program * N + n, d_omega, n < N)
    tl.store(d_couplings + (program * N + i) * N + j, d_k, (i < N) & real)


def _sizes(theta: Tensor, rows: int) -> tuple[int, ...]:
    # 16 is the least that `tl.dot` takes.
    return *theta.shape, max(16, triton.next_power_of_2(theta.shape[1])), rows


def forward(theta: Tensor, omega: Tensor, coupling: Tensor, rows: int) -> Tensor:
    out, grid = theta.new_empty(len(theta), 2), (triton.cdiv(len(theta), rows),)
    forward_program[grid](theta, omega, coupling, out, *_sizes(theta, rows), **OPTIONS)
    return out


def backward(
    grad: Tensor, theta: Tensor, omega: Tensor, coupling: Tensor, rows: int
) -> tuple[Tensor, ...]:
    programs, d_theta = triton.cdiv(len(theta), rows), torch.empty_like(theta)
    # A sum for each program, since atomic additions would not be reproducible.
    sums = [theta.new_empty(programs, *t.shape) for t in (omega, coupling)]
    tensors = (grad, theta, omega, coupling, d_theta, *sums)
    backward_program[(programs,)](*tensors, *_sizes(theta, rows), **OPTIONS)
    return d_theta, *(part.sum(0) for part in sums)
