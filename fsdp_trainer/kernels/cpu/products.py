"""16-bit matrix products on a CPU that has no instructions for them.

torch's own kernels are 5 to 50 times slower there than its fp32 ones. These widen the operands a
tile at a time, sum in fp32 and round once, as bf16 hardware does. They are registered for torch's
operators, so they also serve the backward pass, compiled blocks and other libraries' models.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.overrides import overriding, torch_kernel
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.torch import CPU_ATTENTION_BACKWARD

_SIDE = 1024
WORKSPACE_BYTES = 3 * _SIDE * _SIDE * 4
"""One fp32 tile for each operand and one for their product."""
_NARROW = (torch.bfloat16, torch.float16)
# Below this many multiplications, a call from Python costs more than it saves.
_SMALL = 1 << 17
_PRODUCTS = (
    *("mm", "mm.out", "addmm", "addmm.out", "addmm_"),
    *("bmm", "bmm.out", "baddbmm", "baddbmm.out", "baddbmm_"),
)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _widen(tile: Tensor, space: Tensor) -> Tensor:
    """A transposed tile stays transposed, since copying across strides is slow."""
    space = space[: tile.numel()]
    if tile.stride(-2) < tile.stride(-1):
        return space.view(tile.mT.shape).mT.copy_(tile)
    return space.view(tile.shape).copy_(tile)


class _Tiles:
    def __init__(self) -> None:
        # Allocated once, because fresh pages would cost more than the widening.
        self._spaces = torch.empty(3, _SIDE * _SIDE, dtype=torch.float32, device="cpu").unbind()
        self._lock = threading.Lock()
        self._baddbmm = torch_kernel("baddbmm_", hardware.CPU)

    def multiply(
        self, out: Tensor, addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
    ) -> None:
        """Sets out = beta * addend + alpha * a @ b, all with a batch dimension."""
        (count, m, k), n = a.shape, b.shape[-1]
        batches = _spans(count, max(1, _SIDE * _SIDE // max(m * k, k * n, m * n)))
        left, right, total = self._spaces
        with self._lock:
            for batch, rows, cols in itertools.product(batches, _spans(m, _SIDE), _spans(n, _SIDE)):
                tile = out[batch, rows, cols]
                wide = total[: tile.numel()].view(tile.shape)
                if beta:
                    wide.copy_(addend[batch, rows, cols])
                for inner in _spans(k, _SIDE):
                    x, y = _widen(a[batch, rows, inner], left), _widen(b[batch, inner, cols], right)
                    self._baddbmm(wide, x, y, beta=1 if inner.start else beta, alpha=alpha)
                tile.copy_(wide)


def _product(tiles: _Tiles, name: str) -> Callable[..., Any]:
    dimensions = 3 if name.startswith("b") else 2

    def kernel(original: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
        *addends, a, b = args
        out = args[0] if name.endswith("_") else options.get("out")
        # What does not fit is left to torch, which resizes `out` or says what is wrong.
        if not (
            a.dtype in _NARROW
            and a.ndim == b.ndim == dimensions
            and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
            and a.numel() * b.shape[-1] >= _SMALL
            and all(t.dtype == a.dtype for t in args)
            and (out is None or (out.dtype, out.shape) == (a.dtype, (*a.shape[:-1], b.shape[-1])))
        ):
            return original(*args, **options)
        if out is None:
            out = a.new_empty(*a.shape[:-1], b.shape[-1])
        addend, beta = (addends[0].expand_as(out), options.get("beta", 1)) if addends else (out, 0)
        result, addend, a, b = (t if dimensions == 3 else t[None] for t in (out, addend, a, b))
        tiles.multiply(result, addend, a, b, beta, options.get("alpha", 1))
        return out

    return kernel


def _attention_backward(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Takes one row at a time. torch's forward kernel is fast as it is."""
    tensors, settings = args[:6], args[6:]
    if tensors[1].dtype not in _NARROW:
        return original(*args, **options)
    # In the layout of torch's kernel, which compiled code expects.
    grads = tuple(t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in tensors[1:4])
    mask, rows = options.get("attn_mask"), len(tensors[1])
    for row in _spans(rows, 1):
        if mask is not None:
            options["attn_mask"] = mask.expand(rows, -1, -1, -1)[row] if mask.ndim == 4 else mask
            options["attn_mask"] = options["attn_mask"].float()
        wide = original(*(t[row].float() for t in tensors), *settings, **options)
        for grad, part in zip(grads, wide, strict=True):
            grad[row] = part
    return grads


def fp32_products(device: torch.device) -> AbstractContextManager[None]:
    """Holds for the whole process. It does nothing on a GPU, or on a CPU with bf16."""
    if hardware.gpu(device) or hardware.has_bf16(device):
        return nullcontext()
    tiles, backward = _Tiles(), CPU_ATTENTION_BACKWARD.name().removeprefix("aten::")
    kernels = {name: _product(tiles, name) for name in _PRODUCTS}
    return overriding(device, kernels | {backward: _attention_backward})
