"""The gradient of a 16-bit embedding, summed in fp32.

torch rounds the sum to 16 bits as it goes, so a frequent token's gradient stops growing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fsdp_trainer.kernels.overrides import overriding


def _gradient(
    original: Callable[..., Tensor], grad: Tensor, ids: Tensor, rows: int, padding: int, mean: bool
) -> Tensor:
    if grad.itemsize > 2 or not ids.numel():
        return original(grad, ids, rows, padding, mean)
    # A sum for each token, and not for each row of the table. Equal ids share the first one's.
    ids = ids.flatten()
    slots = torch.searchsorted(ids.sort().values, ids)
    sums = original(grad.reshape(len(ids), -1).float(), slots, len(ids), -1, mean).to(grad.dtype)
    table = grad.new_zeros(rows, grad.shape[-1])
    table.index_put_([ids], sums.index_select(0, slots))
    if padding >= 0:
        table[padding].zero_()
    return table


def fp32_embedding_sums(device: torch.device) -> AbstractContextManager[None]:
    return overriding(device, {"embedding_dense_backward": _gradient})
