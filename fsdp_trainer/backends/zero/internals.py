"""Wraps every private name of DeepSpeed that we use. pyproject.toml bounds its version for them.

Its public accessors gather whole tensors and leave working weights stale. A rank's part of any
weight is really one slice of a flat buffer, which is just what a `Shard` describes.
"""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Shape, Shard
from fsdp_trainer.distributed.world import World
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import whole_shard


def start(world: World) -> Any:
    """Returns the deepspeed module, set up to start without a compiler and to log only errors."""
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    place = {"RANK": world.rank, "LOCAL_RANK": world.device.index or 0, "WORLD_SIZE": world.size}
    for name, value in place.items():
        os.environ.setdefault(name, str(value))
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Otherwise repeated on every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if world.device == hardware.CPU:
        # It asks whether oneDNN has fp16, but torch has slower kernels for any CPU.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(verbose=False)
    return deepspeed


@dataclass(frozen=True)
class Slot:
    """Locates this rank's part of a trainable weight in a flat fp32 master buffer."""

    name: str
    shape: Shape
    start: int
    size: int
    master: Tensor
    offset: int

    def shard(self, flat: Tensor, suffix: str = "") -> Shard:
        """Returns the same place in any buffer laid out like `master`."""
        data = flat.detach()[self.offset : self.offset + self.size]
        return Shard(self.name + suffix, self.shape, self.start, data)


def _partition(param: Any, rank: int) -> tuple[int, int]:
    """Returns the start and size of a rank's range under ZeRO-3, less its padding."""
    each, total = param.partition_numel(), param.ds_numel
    start = min(total, rank * each)
    return start, min(each, total - start)


def slots(optimizer: Any, names: Mapping[nn.Parameter, str], rank: int) -> Iterator[Slot]:
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        flats = optimizer.fp32_partitioned_groups_flat
        for master, params in zip(flats, optimizer.fp16_groups, strict=True):
            offset = 0
            for p in params:
                yield Slot(names[p], tuple(p.ds_shape), *_partition(p, rank), master, offset)
                offset += p.partition_numel()
        return
    for at, master in enumerate(optimizer.single_partition_of_fp32_groups):
        low = rank * int(optimizer.partition_size[at])
        params = optimizer.round_robin_bit16_groups[at]
        for p, begin in zip(params, optimizer.round_robin_bit16_offsets[at], strict=True):
            start, stop = (
                min(max(edge - begin, 0), p.numel()) for edge in (low, low + len(master))
            )
            offset = max(0, begin + start - low)
            yield Slot(names[p], tuple(p.shape), start, stop - start, master, offset)


def working_shard(name: str, param: Any, rank: int) -> Shard:
    """Returns what this rank holds of the weight that the model computes with."""
    if not hasattr(param, "ds_tensor"):
        return whole_shard(name, param)
    start, size = _partition(param, rank)
    return Shard(name, tuple(param.ds_shape), start, param.ds_tensor.detach()[:size])


def release_gathered(optimizer: Any) -> None:
    """ZeRO-3 keeps small weights whole between steps, and would not see them being loaded."""
    if hasattr(optimizer, "_partition_all_parameters"):
        optimizer._partition_all_parameters()


def reduce_each_gradient_when_final(optimizer: Any) -> None:
    """Gives the weights of ZeRO-3's leaf modules the same hooks as any other weight.

    A leaf's own hook fires after each call's backward pass, and takes zeros for a gradient that is
    not there yet: too early for a block that is looped, or whose input needs no gradient.
    """
    if not getattr(optimizer, "leaf_parameters", None):
        return
    for hooks in (optimizer._grad_acc_hooks, optimizer._leaf_module_hooks):
        while hooks:
            hooks.pop().remove()
    for params in optimizer.leaf_parameters.values():
        for param in params:
            del param.ds_z3_leaf_module
    optimizer.create_reduce_and_remove_grad_hooks()


def skip_overflows(optimizer: Any) -> None:
    """By default, ZeRO-1 and 2 apply a NaN gradient in bf16, and fp16 raises at a scale of 1."""
    if optimizer.dtype == torch.bfloat16:
        optimizer.check_grad_overflow = True
    optimizer.loss_scaler.raise_error_at_min_scale = False


def step_result(optimizer: Any) -> tuple[Tensor, Tensor]:
    """Returns the last step's gradient norm, and whether the step was skipped."""
    skipped = bool(optimizer.overflow)
    norm = math.nan if skipped else optimizer._global_grad_norm
    return torch.as_tensor(norm).float(), torch.tensor(skipped)


def loss_scale(optimizer: Any) -> tuple[float, int] | None:
    """Returns a dynamic scale, and the good steps since it last changed."""
    scaler = optimizer.loss_scaler
    if not scaler.dynamic:
        return None
    return scaler.cur_scale, (scaler.cur_iter - scaler.last_overflow_iter - 1) % scaler.scale_window


def set_loss_scale(optimizer: Any, scale: float, good_steps: int) -> None:
    scaler = optimizer.loss_scaler
    scaler.cur_scale = scale
    scaler.last_overflow_iter = scaler.cur_iter - good_steps - 1


def forget_adam_step(inner: Any) -> None:
    """CPU Adam caches beta**step, which rounds differently from a resumed run's fresh value.

    Stepping a scratch tensor out of order makes it compute the power afresh every time.
    """
    if hasattr(inner, "ds_opt_adam"):
        scratch = [torch.zeros(1) for _ in range(4)]
        betas = inner.defaults["betas"]
        inner.ds_opt_adam.adam_update(inner.opt_id, 0, 0.0, *betas, 1.0, 0.0, False, *scratch)
