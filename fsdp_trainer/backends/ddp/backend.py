"""Runs DDP on fp32 weights under autocast, or on 16-bit weights without it."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_trainer.backends.ddp.casts import WeightCasts
from fsdp_trainer.backends.native import NativeBackend
from fsdp_trainer.backends.setup import Setup, UsageCheck, place_buffers
from fsdp_trainer.contracts import LanguageModel, MicroBatch, Output, StepPlan
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import named_parameters, replace_parameters, whole_shard


class DDP(NativeBackend):
    def __init__(self, model: LanguageModel, setup: Setup) -> None:
        config, device = setup.config, setup.world.device
        mapped = setup.mapped.shapes if device == hardware.CPU else {}
        names = {param: name for name, param in named_parameters(model).items()}

        def storage(old: nn.Parameter) -> Tensor:
            if names[old] in mapped:
                return setup.mapped.mapped(names[old])
            return torch.empty(old.shape, dtype=setup.storage_dtype(old), device=device)

        replace_parameters(model, storage)
        place_buffers(model, device)
        shards = {name: whole_shard(name, p) for name, p in named_parameters(model).items()}
        super().__init__(model, setup, shards, mapped)
        self._dtype = setup.dtype
        self._mixed = config.base_precision in ("bf16", "fp16")
        # Full activation checkpointing keeps no 16-bit weights, and ZBP probes the fp32 ones.
        trains = setup.make_optimizer is not None
        recasts = trains and self._mixed and config.accumulation(setup.world.size) > 1
        plain = config.recompute in ("none", "selective") and config.gradient.mode == "bp"
        casts_once = recasts and plain and config.adapter.kind == "none" and model.casts_early
        self._casts = WeightCasts(model, setup.dtype) if casts_once else None
        self._check_usage = UsageCheck(model)
        self._replicated: DistributedDataParallel | None = None
        self._buckets_final = False
        if setup.world.size > 1 and trains:
            self._release_gradients()
            self._replicated = DistributedDataParallel(
                model, init_sync=False, gradient_as_bucket_view=True
            )
            self._replicated.broadcast_buffers = False  # As an argument, it warns in torch 2.13.

    def _release_gradients(self) -> None:
        """Sets zeros that take no memory. DDP points them at its buckets whenever it makes those.

        A gradient of None would be accumulated beside the buckets, in as much memory again.
        """
        for param in self._trainable.values():
            param.grad = param.new_zeros(()).expand_as(param)

    def _clear_gradients(self) -> None:
        if self._replicated is None:
            super()._clear_gradients()
        elif self._buckets_final:
            torch._foreach_zero_([p.grad for p in self._trainable.values() if p.grad is not None])
        else:
            # DDP makes its buckets anew after the first step, in the order that it has now seen.
            self._release_gradients()
            self._buckets_final = True

    def _autocast(self) -> torch.autocast:
        # The cache would keep a 16-bit copy of every weight, even of recomputed blocks.
        dtype = self._dtype if self._mixed else None
        return torch.autocast(self._world.device.type, dtype, self._mixed, cache_enabled=False)

    @torch.no_grad()
    def forward(self, micro: MicroBatch) -> Output:
        with self._autocast():
            output: Output = self.model(micro.batch, micro.carry)
        return output

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        replicated = self._replicated
        with (
            nullcontext() if replicated is None or micro.last else replicated.no_sync(),
            nullcontext() if self._casts is None else self._casts.used(micro.last),
        ):
            with self._autocast():
                output: Output = (replicated or self.model)(micro.batch, micro.carry)
            if replicated is not None:
                self._check_usage(micro.objective(output))
            self._differentiate(micro, output, plan)
        return output
