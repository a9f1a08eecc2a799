"""Steps ZeRO's masters with the run's own optimizer and filter, as on any other backend.

DeepSpeed's step would clip before the filter, show one flat buffer at a time, and copy the
gradients three times. So this one reads them where they were reduced, and DeepSpeed's only clears
them afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.backends.scaling import squared_norm
from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.update import apply_gradients, require_host_collectives
from fsdp_trainer.backends.zero import internals
from fsdp_trainer.backends.zero.internals import Slot
from fsdp_trainer.backends.zero.rows import OnRows, Rows
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Shard, StepPlan, TensorSource, Update
from fsdp_trainer.distributed.mesh import WEIGHTS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import fill


def is_elementwise(optim: OptimConfig) -> bool:
    """Tells whether any range will do in place of rows, so that nothing is traded."""
    return optim.name in ("adamw", "sgd")


def widens_gradients(config: Config) -> bool:
    """Muon and Grokfast overwrite a gradient, with values that fp16 may not hold."""
    return config.precision == "fp16" and (config.optim.name == "muon" or config.optim.grokfast > 0)


class OwnStep:
    def __init__(self, engine: Any, slots: Sequence[Slot], setup: Setup) -> None:
        assert setup.make_optimizer is not None
        self._engine, self._slots, self._config = engine, slots, setup.config
        self._world, self._device = setup.world, slots[0].master.device
        if self._device != setup.world.device:
            require_host_collectives(setup.world.device)
        if is_elementwise(setup.config.optim):
            slots = [replace(slot, shape=(math.prod(slot.shape),)) for slot in slots]
        mesh = replace(setup.world, shard_size=setup.world.size).mesh
        self._rows = Rows(slots, mesh.group(*WEIGHTS))
        optimizer, self._filter = setup.make_optimizer(self._rows.shards, mesh)
        self._optimizer = OnRows(optimizer, self._rows)
        internals.only_clear_gradients(engine.optimizer)

    def _gradients(self) -> dict[str, Tensor]:
        if self._device != self._world.device:  # They may still be on their way to the host.
            hardware.synchronize(self._world.device)
        grads = self._rows.gather(internals.gradients(self._engine.optimizer, self._slots))
        if widens_gradients(self._config):
            return {name: grad.float() for name, grad in grads.items()}
        return grads

    def _norm(self, grads: Mapping[str, Tensor]) -> Tensor:
        return self._world.sum(squared_norm(grads.values(), self._device)).sqrt()

    @torch.no_grad()
    def update(self, plan: StepPlan) -> Update:
        zero = self._engine.optimizer
        update = apply_gradients(
            self._gradients(),
            plan,
            self._optimizer,
            self._filter,
            scale=torch.full((), float(zero.loss_scale), device=self._device),
            clip=self._config.optim.clip,
            whole_norm=self._norm,
        )
        self._engine.step()
        skipped = bool(update.skipped)
        zero.loss_scaler.update_scale(skipped)
        if not skipped:
            internals.publish_masters(zero, self._world.device)
        return update

    def state(self) -> list[Shard]:
        shards = [*self._optimizer.state(), *(self._filter.state() if self._filter else ())]
        if not is_elementwise(self._config.optim):
            return shards
        # The optimizer saw flat weights. All its state but the counts has the true weight's shape.
        shapes = {slot.name: slot.shape for slot in self._slots}
        return [
            replace(shard, shape=shapes[shard.name.rpartition("/")[0]]) if shard.shape else shard
            for shard in shards
        ]

    def load(self, source: TensorSource) -> None:
        fill([shard for shard in self.state() if shard.name in source.shapes], source)
