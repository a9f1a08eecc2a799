"""Wraps every private name of DeepSpeed that we use. pyproject.toml bounds its version for them.

Its public accessors gather whole tensors and leave working weights stale. A rank's part of any
weight is really one slice of a flat buffer, which is just what a `Shard` describes.
"""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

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
    edges: tuple[int, ...]
    """Rank r holds the elements from `edges[r]` to `edges[r + 1]`."""
    rank: int
    master: Tensor
    offset: int

    @property
    def start(self) -> int:
        return self.edges[self.rank]

    @property
    def size(self) -> int:
        return self.edges[self.rank + 1] - self.start

    def shard(self, flat: Tensor, suffix: str = "") -> Shard:
        """Returns the same place in any buffer laid out like `master`."""
        data = flat.detach()[self.offset : self.offset + self.size]
        return Shard(self.name + suffix, self.shape, self.start, data)


def _is_stage3(optimizer: Any) -> bool:
    return hasattr(optimizer, "fp32_partitioned_groups_flat")


def _edges(size: int, begin: int, each: int, ranks: int) -> tuple[int, ...]:
    """Cuts a tensor that lies at `begin` in a buffer, of which every rank takes `each`."""
    return tuple(min(max(rank * each - begin, 0), size) for rank in range(ranks + 1))


def slots(optimizer: Any, names: Mapping[nn.Parameter, str], world: World) -> Iterator[Slot]:
    rank = world.rank
    if _is_stage3(optimizer):
        flats = optimizer.fp32_partitioned_groups_flat
        for master, params in zip(flats, optimizer.fp16_groups, strict=True):
            offset = 0
            for p in params:
                edges = _edges(p.ds_numel, 0, p.partition_numel(), world.size)
                yield Slot(names[p], tuple(p.ds_shape), edges, rank, master, offset)
                offset += p.partition_numel()
        return
    for at, master in enumerate(optimizer.single_partition_of_fp32_groups):
        params = optimizer.round_robin_bit16_groups[at]
        for p, begin in zip(params, optimizer.round_robin_bit16_offsets[at], strict=True):
            edges = _edges(p.numel(), begin, len(master), world.size)
            offset = max(0, begin - rank * len(master))
            yield Slot(names[p], tuple(p.shape), edges, rank, master, offset)


def gradients(optimizer: Any, slots: Sequence[Slot]) -> dict[str, Tensor]:
    """Returns each slot's range of the reduced gradient, where DeepSpeed left it."""
    if slots[0].master.grad is not None:  # Offloaded gradients are already flat and fp32.
        return {slot.name: slot.shard(cast(Tensor, slot.master.grad)).data for slot in slots}
    # Otherwise each master has a list of pieces, laid out like it, with padding among them.
    pieces = {}
    for at, master in enumerate(dict.fromkeys(slot.master for slot in slots)):
        listed = optimizer.averaged_gradients[at]
        stops = accumulate(piece.numel() for piece in listed)
        for stop, piece in zip(stops, listed, strict=True):
            pieces[id(master), stop - piece.numel()] = piece.detach()
    nothing = listed[0].new_empty(0)
    return {
        s.name: pieces[id(s.master), s.offset].reshape(-1)[: s.size] if s.size else nothing
        for s in slots
    }


def only_clear_gradients(optimizer: Any) -> None:
    """Sends every step down DeepSpeed's branch for an overflow, less its change of scale."""

    def overflow(*_: Any, **__: Any) -> None:
        optimizer.overflow = True

    if _is_stage3(optimizer):
        optimizer._overflow_check_and_loss_scale_update = overflow
    else:
        optimizer.check_grad_overflow, optimizer.check_overflow = True, overflow
    optimizer._update_scale = lambda _: None


@torch.no_grad()
def publish_masters(optimizer: Any, device: torch.device) -> None:
    """Makes every rank's working weights follow the masters, as the end of a step does."""
    if not _is_stage3(optimizer):
        optimizer.update_lp_params()
        return
    release_gathered(optimizer)
    # Gathers run on their own stream. Earlier ones may still be reading the working weights, and
    # later ones would not wait for these copies.
    hardware.synchronize(device)
    for at in range(len(optimizer.fp16_groups)):
        optimizer._reassign_or_swap_out_partitioned_parameters(at)
    hardware.synchronize(device)
    optimizer._post_step(())


def working_shard(name: str, param: Any, world: World) -> Shard:
    """Returns what this rank holds of the weight that the model computes with."""
    if not hasattr(param, "ds_tensor"):
        return whole_shard(name, param)
    edges = _edges(param.ds_numel, 0, param.partition_numel(), world.size)
    start, stop = edges[world.rank : world.rank + 2]
    return Shard(name, tuple(param.ds_shape), start, param.ds_tensor.detach()[: stop - start])


def release_gathered(optimizer: Any) -> None:
    """ZeRO-3 keeps small weights whole between steps, and would not see them being loaded."""
    # With nothing to train, what would be the optimizer is its `parameter_offload` itself.
    gatherer = getattr(optimizer, "parameter_offload", optimizer)
    if hasattr(gatherer, "partition_all_parameters"):
        gatherer.partition_all_parameters()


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
    good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
    # After a whole window the scale has yet to grow, so that count must not become 0.
    return scaler.cur_scale, (good_steps - 1) % scaler.scale_window + 1 if good_steps else 0


def set_loss_scale(optimizer: Any, scale: float, good_steps: int) -> None:
    scaler = optimizer.loss_scaler
    scaler.cur_scale = scale
    scaler.last_overflow_iter = scaler.cur_iter - good_steps - 1


def forget_adam_step(adam: Any) -> None:
    """CPU Adam caches beta**step, which rounds differently from a resumed run's fresh value.

    Stepping a scratch tensor out of order makes it compute the power afresh every time.
    """
    scratch = [torch.zeros(1) for _ in range(4)]
    betas = adam.defaults["betas"]
    adam.ds_opt_adam.adam_update(adam.opt_id, 0, 0.0, *betas, 1.0, 0.0, False, *scratch)
