"""SGD, which also applies other optimizers' directions.

`settings` are the learning rate, the weight decay and the momentum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.kernels.compiled import example_values, fusable
from fsdp_trainer.kernels.pieces import Number, Split
from fsdp_trainer.kernels.updates import common
from fsdp_trainer.kernels.updates.rounding import store
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.runtime.private.torch import fused_sgd_


def _fp32_cost(
    weights: list[Tensor],
    buffers: list[Tensor],
    grads: list[Tensor],
    divisor: Tensor | None,
    *_: Any,
) -> Cost:
    rewrites = divisor is not None and spec(divisor.device).asynchronous
    return common.multi_tensor_cost(weights, passes=3 + 2 * bool(buffers) + rewrites)


@operator(fake=lambda *_: None, cost=_fp32_cost, mutates=["weights", "buffers", "grads"])
def sgd_fp32(
    weights: list[Tensor],
    buffers: list[Tensor],
    grads: list[Tensor],
    divisor: Tensor | None,
    skip: Tensor,
    settings: list[float],
) -> None:
    """Calls torch's fused kernel on many weights. Without momentum there are no buffers."""
    (lr, decay, momentum), dampening = settings, 0.0
    if divisor is not None and not spec(divisor.device).asynchronous:
        # The kernel would write the divided gradients back. A CPU can read the divisor at no
        # cost, and fold it into the other factors.
        by, divisor = divisor.item(), None
        decay *= by
        lr, dampening = (lr, 1 - 1 / by) if buffers else (lr / by, 0.0)
    fused_sgd_(
        weights,
        grads,
        buffers,
        weight_decay=decay,
        momentum=momentum if buffers else 0.0,
        lr=lr,
        dampening=dampening,
        nesterov=False,
        maximize=False,
        is_first_step=False,  # The buffers start as zeros, which gives torch's first step.
        grad_scale=divisor,
        found_inf=skip.float(),
    )


def _example(device: torch.device) -> tuple[Any, ...]:
    weight, buffer, grad = example_values(device, 3, common.EXAMPLE_SIZE)
    (_, divisor, skip), noise = common.example_step(device), common.example_noise(device, 2)
    return weight, [buffer], grad, divisor, skip, *noise, [0.53, 0.11, 0.87]


@fusable(
    split=Split(["weight", "buffers", "grad"]),
    example=_example,
    cost=lambda weight, buffers, grad, *_: common.one_pass([weight, *buffers], [grad]),
    mutates=["weight", "buffers"],
)
def sgd_update(
    weight: Tensor,
    buffers: list[Tensor],
    grad: Tensor,
    divisor: Tensor,
    skip: Tensor,
    noise: Tensor,
    offsets: list[int],
    settings: list[Number],
) -> None:
    """Updates one flat weight of either type, with its momentum buffer or none."""
    lr, decay, momentum = settings
    direction = grad.float() / divisor + decay * weight.float()
    if buffers:
        direction = direction + momentum * buffers[0].float()
        store(buffers[0], direction, skip, noise, offsets[1])
    store(weight, weight.float() - lr * direction, skip, noise, offsets[0])
