"""Wraps the private names of FSDP2 that streaming relies on. `root` has been initialised."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

Arrival = Callable[[], Sequence[Tensor]]
"""Gives copies that are on their way to the device."""


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    # Older torch has at most one group for a unit.
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _offloaded_groups(root: nn.Module) -> list[Any]:
    groups = (g for unit in root.modules() if isinstance(unit, FSDPModule) for g in _groups(unit))
    return [group for group in groups if isinstance(group.offload_policy, CPUOffloadPolicy)]


def move_hooks(unit: Any, callers: Sequence[nn.Module]) -> None:
    """Gathers, frees and reduces a unit's weights around the calls of these modules instead."""
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    for caller in callers:
        caller.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
        caller.register_forward_hook(state._post_forward)


def set_shard(param: Any, data: Tensor) -> None:
    """Comes before FSDP2 is initialised, which copies the data if it has to pad it."""
    param._local_tensor = data


def padded_shards(unit: nn.Module, params: Container[Tensor]) -> list[Tensor]:
    """Returns the flat storage of those of the unit's parameters, as `fetch` would get it."""
    every = (each for group in _groups(unit) for each in group.fsdp_params)
    return [each._sharded_param_data for each in every if each.sharded_param in params]


def reallocate_shards(
    root: nn.Module, allocate: Callable[[Tensor], Tensor], but: Container[Tensor]
) -> None:
    """Allocates new storage for each offloaded shard and its padding. The values are not kept."""
    for group in _offloaded_groups(root):
        for param in (each for each in group.fsdp_params if each.sharded_param not in but):
            data = param._sharded_param_data = allocate(param._sharded_param_data)
            local = param.sharded_param._local_tensor
            param.sharded_param._local_tensor = data[: local.numel()].view(local.shape)


def take_gradients(root: nn.Module, take: Callable[[nn.Parameter, Tensor], Tensor | None]) -> None:
    """Replaces FSDP2's copy of each reduced gradient to the host, and its sum there, which block.

    `take` gets this rank's rows on the device, under the stream that reduced them, which the
    backward pass waits for at its end. What it returns becomes the parameter's `grad`.
    """

    def assign(param: nn.Parameter, wrap: Callable[[Tensor], Tensor], grad: Tensor) -> Any:
        kept = take(param, grad)
        return None if kept is None else wrap(kept)

    def reduce(params: list[Any], post_backward: Callable[..., None], *args: Any) -> None:
        before = [each.sharded_param.grad for each in params]
        for each in params:
            each.offload_to_cpu, each.sharded_param.grad = False, None
        try:
            post_backward(*args)
        finally:
            for each, grad in zip(params, before, strict=True):
                each.offload_to_cpu = True
                if each.sharded_param.grad is None:
                    each.sharded_param.grad = grad

    for group in _offloaded_groups(root):
        group.post_backward = partial(reduce, group.fsdp_params, group.post_backward)
        for each in group.fsdp_params:
            each.to_sharded_dtensor = partial(assign, each.sharded_param, each.to_sharded_dtensor)


def fetch_on_request(
    unit: nn.Module, fetch: Callable[[list[Tensor]], Arrival], pending: dict[Any, Arrival]
) -> None:
    """Starts `fetch` when FSDP2 asks for the unit's weights, and gathers from its result.

    With nobody to gather from, FSDP2 would copy them only when the unit is about to run. Whatever
    the caller drops from `pending` is still copied in that way.
    """

    def request(group: Any, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        idle = group._all_gather_result is None
        unshard(*args, **kwargs)
        if idle and group._all_gather_result is not None:
            pending[group] = fetch([each._sharded_param_data for each in group.fsdp_params])

    def gather(group: Any, wait_for_unshard: Callable[[], None]) -> None:
        stored = [each._sharded_param_data for each in group.fsdp_params]
        copies = pending.pop(group)() if group in pending else stored
        for each, data in zip(group.fsdp_params, copies, strict=True):
            each._sharded_param_data = data
        try:
            wait_for_unshard()
        finally:
            for each, data in zip(group.fsdp_params, stored, strict=True):
                each._sharded_param_data = data

    for group in _groups(unit):
        group.unshard = partial(request, group, group.unshard)
        group.wait_for_unshard = partial(gather, group, group.wait_for_unshard)
