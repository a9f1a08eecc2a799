"""Takes the optimizer step for DDP and FSDP2, and sees a rank's rows as plain tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from fsdp_trainer.backends.scaling import LossScale, each_norm, squared_norm
from fsdp_trainer.backends.setup import MakeOptimizer, Setup, objective
from fsdp_trainer.backends.update import apply_gradients
from fsdp_trainer.contracts import (
    GradientFilter,
    LanguageModel,
    MicroBatch,
    Optimizer,
    Output,
    Shard,
    StepPlan,
    TensorSource,
    Update,
)
from fsdp_trainer.distributed.mesh import WEIGHTS
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels import transfer
from fsdp_trainer.storage.mapping import page_in
from fsdp_trainer.tensors import Layered, fill, named_buffers, named_parameters, whole_shard


class NativeBackend:
    """A subclass replicates or shards the model, then passes each parameter's local shard."""

    def __init__(
        self,
        model: LanguageModel,
        setup: Setup,
        shards: Mapping[str, Shard],
        mapped: Collection[str] = (),
    ) -> None:
        """`mapped` names the shards that it has taken from `setup.mapped`."""
        self.model = model
        self._mapped, self._files = mapped, setup.mapped
        self._world, self._clip = setup.world, setup.config.optim.clip
        self._shards, self._group = shards, setup.world.mesh.group(*WEIGHTS)
        self._trainable = {n: p for n, p in named_parameters(model).items() if p.requires_grad}
        streamed_to = transfer.update_device(setup.config, setup.world.device)
        self._streams_update = streamed_to is not None
        self._update_device = streamed_to or next(iter(shards.values())).data.device
        self._scale = LossScale(setup.config, setup.world.device)
        self._optimizer: Optimizer | None = None
        self._filter: GradientFilter | None = None
        if setup.make_optimizer is not None:
            trained = {name: shards[name] for name in self._trainable}
            self._optimizer, self._filter = self._make_optimizer(setup.make_optimizer, trained)
        self._in_backward = setup.config.optim.in_backward and self._optimizer is not None
        self._stepped: dict[str, Tensor] = {}
        if self._in_backward:
            self._hook_gradients(self._trainable)

    def _make_optimizer(
        self, make: MakeOptimizer, shards: Mapping[str, Shard]
    ) -> tuple[Optimizer, GradientFilter | None]:
        return make(shards, self._world.mesh)

    def _hook_gradients(self, params: Mapping[str, nn.Parameter]) -> None:
        for name, param in params.items():
            param.register_post_accumulate_grad_hook(partial(self._step_early, name))

    def _local(self, grad: Tensor) -> Tensor:
        return grad

    def _clear_gradients(self) -> None:
        for param in self._trainable.values():
            param.grad = None

    def _differentiate(self, micro: MicroBatch, output: Output, plan: StepPlan) -> None:
        self._plan = plan
        (objective(micro, output, self._world) * self._scale.value).backward()

    def _step_early(self, name: str, param: nn.Parameter) -> None:
        assert param.grad is not None
        self._step_one(name, self._local(param.grad))
        param.grad = None

    def _step_one(self, name: str, grad: Tensor) -> None:
        assert self._optimizer is not None
        if name in self._stepped:
            raise UserError(
                f"optim.in_backward: {name} got its gradient in two parts, because its block runs "
                "more than once. Set optim.in_backward=false."
            )
        grads = {name: grad}
        one = torch.ones((), device=self._update_device)
        if self._filter is not None:
            self._filter.apply(grads, one, one == 0)
        self._stepped[name] = squared_norm(grads.values(), self._update_device)
        self._optimizer.update(grads, self._plan, one, one == 0)

    def _squared_norm(self, grads: Mapping[str, Tensor]) -> Tensor:
        return squared_norm(grads.values(), self._update_device)

    def _norm(self, square: Tensor) -> Tensor:
        if self._group is not None:
            torch.distributed.all_reduce(square, group=self._group)
        return square.sqrt()

    def _each_norm(self, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return each_norm(grads)

    @torch.no_grad()
    def update(self, plan: StepPlan) -> Update:
        assert self._optimizer is not None
        if self._mapped:
            self._files.require_unchanged()
        self.model.weights_changed()
        if self._in_backward:
            norm = self._norm(torch.stack(list(self._stepped.values())).sum())
            norms = {name: s.sqrt() for name, s in self._stepped.items()} if plan.measured else {}
            self._stepped.clear()
            return Update(norm, ~norm.isfinite(), grad_norms=norms)
        params = self._trainable.items()
        grads = {name: self._local(p.grad) for name, p in params if p.grad is not None}
        update = apply_gradients(
            grads,
            plan,
            self._optimizer,
            self._filter,
            scale=self._scale.value.to(self._update_device),
            clip=self._clip,
            whole_norm=lambda grads: self._norm(self._squared_norm(grads)),
            own_norms=self._each_norm,
        )
        self._scale.update(update.skipped)
        del grads
        self._clear_gradients()
        return update

    def weights(self) -> list[Shard]:
        buffers = [whole_shard(name, value) for name, value in named_buffers(self.model).items()]
        return [*self._shards.values(), *buffers]

    def weights_changed(self) -> None:
        self.model.weights_changed()

    def load_weights(self, source: TensorSource) -> None:
        copied = [shard for shard in self.weights() if shard.name not in self._mapped]
        fill(copied, Layered(self._files, source))
        page_in([self._shards[name].data for name in self._shards if name in self._mapped])
        self.model.weights_changed()

    def optimizer_state(self) -> list[Shard]:
        parts = (self._optimizer, self._filter, self._scale)
        return [shard for part in parts if part is not None for shard in part.state()]

    def load_optimizer_state(self, source: TensorSource) -> None:
        fill([shard for shard in self.optimizer_state() if shard.name in source.shapes], source)

    def close(self) -> None:
        self._clear_gradients()
