"""Shards each block as an FSDP2 unit of its own, and the rest of the model as one more."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from fsdp_trainer.backends.native import NativeBackend
from fsdp_trainer.backends.setup import Setup, UsageCheck, place_buffers
from fsdp_trainer.backends.update import require_host_collectives
from fsdp_trainer.config.capabilities import experts_outside_shards
from fsdp_trainer.contracts import LanguageModel, MicroBatch, Output, Shard, StepPlan
from fsdp_trainer.distributed.experts import split_experts
from fsdp_trainer.distributed.mesh import EXPERT, SHARD, WEIGHTS, Mesh
from fsdp_trainer.distributed.sequences import split_sequences
from fsdp_trainer.distributed.world import ensure_group
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels import documents
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.fsdp2 import move_hooks, set_shard
from fsdp_trainer.runtime.private.torch import initialise_fsdp, local_tensor
from fsdp_trainer.tensors import named_parameters, replace_parameters, self_contained


def _sharded(setup: Setup) -> Setup:
    """Returns the setup with the mesh's shard and expert axes."""
    world, size = setup.world, setup.config.backend.shard_size
    experts = setup.config.backend.expert_parallel
    ensure_group(world.device)
    if setup.config.backend.offload == "all":
        require_host_collectives(world.device)
    shards = world.local_size if size == "node" else size or world.size
    if shards % experts:
        raise UserError(experts_outside_shards(experts, shards))
    return replace(setup, world=replace(world, shard_size=shards // experts, expert_size=experts))


def _own_rows(name: str, param: Tensor, mesh: Mesh, is_split: bool) -> Shard:
    """A split stack of experts is this rank's part of the whole one, sharded in its turn."""
    rows, axes = len(param), (SHARD,) if is_split else WEIGHTS
    first = min(rows, -(-rows // mesh.size(*axes)) * mesh.index(*axes))
    if is_split:
        first, rows = first + rows * mesh.index(EXPERT), rows * mesh.size(EXPERT)
    start = first * math.prod(param.shape[1:])
    return Shard(name, (rows, *param.shape[1:]), start, local_tensor(param).detach())


def _gather_with_blocks(experts: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> None:
    """Gathers split experts when their block is called, outside its compiled or recomputed code."""
    holders = {layer: [b for b in blocks if layer in b.modules()] for layer in experts}
    for layer in filter(holders.get, experts):
        move_hooks(layer, holders[layer])
    # By itself FSDP2 would fetch only one of a block's units ahead.
    for earlier, block in pairwise(blocks if experts else ()):
        if isinstance(block, FSDPModule):
            units = [unit for unit in earlier.modules() if isinstance(unit, FSDPModule)]
            block.set_modules_to_backward_prefetch(cast(list[FSDPModule], units))


def _allocate(
    model: nn.Module, resident: Collection[nn.Module], split: Collection[Tensor], setup: Setup
) -> set[str]:
    """Gives each shard empty storage, or on the host its range of a file, and names the latter."""
    names, mapped = {param: name for name, param in named_parameters(model).items()}, set[str]()
    for module in model.modules():
        place = setup.world.device if module in resident else hardware.CPU
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        module.to_empty(device=place, recurse=False)
        for key, value in buffers.items():
            setattr(module, key, value)
        for param in module.parameters(recurse=False) if place == hardware.CPU else ():
            if (name := names[param]) in setup.mapped.shapes:
                rows = _own_rows(name, param, setup.world.mesh, param in split)
                whole = setup.mapped.mapped(name).view(-1)
                set_shard(param, whole[rows.start : rows.stop].view_as(rows.data))
                mapped.add(name)
    return mapped


class FSDP2(NativeBackend):
    def __init__(self, model: LanguageModel, setup: Setup) -> None:
        for name, param in named_parameters(model).items():
            if not param.ndim:
                raise UserError(f"model: FSDP2 cannot shard the scalar {name}. Use ddp or zero3.")
        setup = _sharded(setup)
        device, backend, mesh = setup.world.device, setup.config.backend, setup.world.mesh
        replace_parameters(model, lambda old: old.to("meta", setup.storage_dtype(old)))
        split_sequences(model, mesh, documents.padded)
        experts = split_experts(model, mesh)
        self._check_usage = UsageCheck(model)
        # Inputs are left alone: rotary angles and carries stay fp32.
        policy = MixedPrecisionPolicy(setup.dtype, torch.float32, cast_forward_inputs=False)
        if setup.config.base_precision == "bf16_pure":
            policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        blocks = self_contained(model.blocks(), model)  # The others stay in the root's group.
        kept = blocks[: backend.resident_blocks] if backend.offload == "all" else [model]
        resident = {module for unit in kept for module in unit.modules()}

        def shard(unit: nn.Module, **options: Any) -> None:
            if unit not in resident:  # streaming.py pins the shards instead.
                options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
            fully_shard(unit, mp_policy=policy, **options)

        for layer in experts:
            among = mesh.device_mesh(SHARD, replicated=True)
            shard(layer, mesh=among, reshard_after_forward=backend.reshard)
        among = mesh.device_mesh(*WEIGHTS, replicated=True)
        for block in blocks:
            shard(block, mesh=among, reshard_after_forward=backend.reshard)
        _gather_with_blocks(experts, model.blocks())
        # The head's backward pass comes straight after its forward pass.
        outer = [*self._head_units(model), model]
        for unit in outer:
            shard(unit, mesh=among, reshard_after_forward=False)
        self._root = cast(FSDPModule, model)
        self._units = cast(list[FSDPModule], [*outer, *blocks, *experts])
        self._reshard = backend.reshard

        split = {param for layer in experts for param in layer.parameters()}
        mapped = _allocate(model, resident, split, setup)
        place_buffers(model, device)
        initialise_fsdp(self._root)
        params = named_parameters(model)
        self._prepare_shards(blocks, {params[name] for name in mapped}, setup)
        on_device = {param for unit in kept for param in unit.parameters()}
        self._resident = {name for name, param in params.items() if param in on_device}
        shards = {n: _own_rows(n, p, mesh, p in split) for n, p in params.items()}
        super().__init__(model, setup, shards, mapped)

    def _head_units(self, model: LanguageModel) -> list[nn.Module]:
        return []

    def _prepare_shards(
        self, blocks: Sequence[nn.Module], mapped: Collection[Tensor], setup: Setup
    ) -> None:
        """A subclass may still move the shards' storage here, and no later."""

    def _local(self, grad: Tensor) -> Tensor:
        return local_tensor(grad)

    @torch.no_grad()
    def forward(self, micro: MicroBatch) -> Output:
        output: Output = self.model(micro.batch, micro.carry)
        # No backward pass follows to reshard, and gathered weights would be stale after an update.
        for unit in self._units:
            unit.reshard()
        return output

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        # Shards are reduced on every micro-batch, or each rank would hold whole gradients.
        self._root.set_requires_all_reduce(micro.last)
        self._root.set_reshard_after_backward(self._reshard or micro.last)
        output: Output = self.model(micro.batch, micro.carry)
        self._check_usage(micro.objective(output))
        self._differentiate(micro, output, plan)
        return output
