"""Watches the routers of a transformers MoE, and balances them as its family was trained.

The auxiliary loss is E * sum(f * p) over the E experts, where f is the share of tokens that choose
an expert and p its mean probability. f has no gradient. Once it is known for the global batch, the
loss is a sum over tokens, which micro-batches and ranks can split. Padding is never counted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import IGNORE, Json, Output
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.common.loads import summarise_loads
from fsdp_trainer.models.hf.configs import decoder_of
from fsdp_trainer.models.hf.experts import find_experts
from fsdp_trainer.runtime.private.torch import persistent_buffers, side_effects_in_checkpoints
from fsdp_trainer.runtime.private.transformers import balance_loss, router_modules
from fsdp_trainer.tensors import expert_stacks

_BIAS_RATE = 1e-3  # DeepSeek-V3's.
_BIASES = ("e_score_correction_bias", "expert_bias")
ANY_BIASES = (*_BIASES, "balancing_biases")
_LOADS = "expert_counts"

Seen = Mapping[nn.Module, Sequence[Tensor]]


# The hooks only keep references, and only in the first pass: a recomputed block finds None.
def _note_choices(experts: Any, args: tuple[Tensor, ...]) -> None:
    if experts.routing_log is not None:
        experts.routing_log.append(args[1])


def _note_logits(router: Any, args: Any, output: Any) -> None:
    if router.routing_log is not None:
        is_tuple = isinstance(output, tuple)
        router.routing_log.append(output[router.logits_index] if is_tuple else output)


def unpadded(targets: Tensor) -> Tensor:
    """Returns a mask that is true up to each row's last target."""
    return (targets != IGNORE).flip(1).cumsum(1).flip(1) > 0


def _count_top(logits: Tensor, real: Tensor, top_k: int) -> Tensor:
    """Counts each layer's choices of each expert. `bincount` would wait for the GPU."""
    chosen = logits.detach().topk(top_k, sorted=False).indices
    counts = chosen.new_zeros(len(logits), logits.shape[2])
    return counts.scatter_add_(1, chosen.flatten(1), real.expand_as(chosen).flatten(1))


def _loss(logits: Tensor, real: Tensor, counts: Tensor, top_k: int, pooled: bool) -> Tensor:
    """Returns these tokens' share of the loss of all the tokens that were counted."""
    mass = (logits.softmax(2, dtype=torch.float32) * real).sum(1)
    if pooled:
        mass, counts = mass.sum(0, keepdim=True), counts.sum(0, keepdim=True)
    tokens = (counts.sum(1, keepdim=True) / top_k).clamp(min=1)
    return (counts / tokens.square() * mass).sum() * (counts.shape[1] / len(counts))


def _has_usual_loss(model: Any) -> bool:
    """Compares its loss with ours, since a few families give the name to another function."""
    if (theirs := balance_loss(model)) is None:
        return False
    logits = torch.randn(2, 7, 4, generator=torch.Generator().manual_seed(0), device="cpu")
    real = logits.new_ones(7, 1, dtype=torch.int64)
    ours = _loss(logits, real, _count_top(logits, real, 2), 2, pooled=True)
    try:
        return bool(torch.isclose(theirs(logits.unbind(), 4, 2), ours))
    except (RuntimeError, ValueError, TypeError, IndexError):
        return False


def _loss_weight(model: Any) -> float | None:
    owners = (model, model.config.get_text_config(decoder=True))
    keys = ("router_aux_loss_coef", "aux_loss_coef")
    return next((getattr(o, key) for o in owners for key in keys if hasattr(o, key)), None)


def _biases_to_buffers(decoder: nn.Module) -> None:
    """Turns biases that are frozen parameters into buffers, or backends would round them."""
    for module in decoder.modules():
        for key, value in list(module.named_parameters(recurse=False)):
            if key in _BIASES:
                delattr(module, key)
                module.register_buffer(key, value.detach().float())


def _find_biases(decoder: nn.Module, layers: Sequence[nn.Module]) -> dict[int, tuple[Any, str]]:
    """Returns, by layer, the buffer that shifts its router's choice: a module, and its
    name there."""
    parents = {child: module for module in decoder.modules() for child in module.children()}
    return {
        at: (module, key)
        for at, experts in enumerate(layers)
        for module in parents[experts].modules()
        for key, value in persistent_buffers(module).items()
        if key in _BIASES and value.numel() == len(experts.get_parameter("down_proj"))
    }


class Routers:
    """Implements `contracts.LoadBalancer`. Build it before the model's experts are sharded."""

    def __init__(self, model: Any, balance: str) -> None:
        """Takes `balance` as in `HFConfig`."""
        decoder, text = decoder_of(model), model.config.get_text_config(decoder=True)
        self._layers = find_experts(decoder)
        self._sizes = [len(experts.down_proj) for experts in self._layers]
        _biases_to_buffers(decoder)
        moves_bias = balance in ("auto", "layers")
        self._biases = _find_biases(decoder, self._layers) if moves_bias else {}
        self._top_k: int = getattr(model, "num_experts_per_tok", 0) or getattr(
            text, "num_experts_per_tok", 0
        )
        self._weight, self._pooled = _loss_weight(model) or 0.0, balance != "layers"
        routers, usual = router_modules(decoder) if self._top_k else {}, _has_usual_loss(model)
        asked = balance == "layers" or getattr(text, "output_router_logits", False)
        wanted = balance not in ("none", "rows") and (asked or not self._biases)
        self.has_loss = bool(wanted and routers and usual and self._weight)
        if balance == "layers" and not self.has_loss:
            raise UserError(
                f"model.balance=layers: {type(model).__name__} has no auxiliary loss of the usual "
                "form, or its weight is 0. Set model.balance=auto."
            )
        is_mixture = bool(self._layers or routers)
        names = (name.rpartition(".")[2] for name in decoder.state_dict())
        self.has_fixed_bias = (
            moves_bias and not self._biases and any(n in ANY_BIASES for n in names)
        )
        self.cannot_balance = wanted and is_mixture and not (self.has_loss or self._biases)
        # Experts outside the interface are counted by their routers, if of the usual kind.
        counts_logits = not self._layers and (usual or balance_loss(model) is None)
        self._routers = routers if self.has_loss or counts_logits else {}
        self._step: tuple[int, Callable[[Tensor], Tensor]] | None = None
        self._watched, self.only_counting = [*self._layers, *self._routers], False
        for experts in self._layers:
            vars(experts)["routing_log"] = None
            experts.register_forward_pre_hook(_note_choices)
        for router, index in self._routers.items():
            vars(router).update(routing_log=None, logits_index=index)
            router.register_forward_hook(_note_logits)

    @contextmanager
    def recording(self) -> Iterator[Seen]:
        """Records what each watched module is given, or gives, during a forward pass."""
        seen: dict[nn.Module, list[Tensor]] = {module: [] for module in self._watched}
        for module, notes in seen.items():
            vars(module)["routing_log"] = notes
        try:
            with side_effects_in_checkpoints() if seen else nullcontext():
                yield seen
        finally:
            for module in seen:
                vars(module)["routing_log"] = None

    @contextmanager
    def in_step(
        self, rows: int, total: Callable[[Tensor], Tensor], only_counting: bool = False
    ) -> Iterator[None]:
        self._step, self.only_counting = (rows, total), only_counting
        try:
            yield
        finally:
            self._step, self.only_counting = None, False

    def output(self, loss: Tensor, seen: Seen, real: Tensor) -> Output:
        """Adds the auxiliary loss and the loads. `real` is what `unpadded` gives.

        Outside a step, the auxiliary loss is that of these rows alone.
        """
        stats, aux, rows, real = None, None, len(real), real.long().reshape(-1, 1)
        if self._routers:
            logits = torch.stack([t.flatten(0, -2) for m in self._routers for t in seen[m]])
            # As in transformers, by the logits: a router's jitter or bias may choose otherwise.
            counts = _count_top(logits, real, self._top_k)
            stats = {_LOADS: counts}
        if self.has_loss:
            if self._step is not None:
                rows, counts = self._step[0], self._step[1](counts)
            aux = rows * self._weight * _loss(logits, real, counts, self._top_k, self._pooled)
        if self._layers:
            stats = {_LOADS: self._loads(seen, real)}
        return Output(loss, aux, stats=stats)

    def _loads(self, seen: Seen, real: Tensor) -> Tensor:
        """Returns [layers, experts]. A layer may have fewer experts, or run more than once."""
        loads = real.new_zeros(len(self._layers), max(self._sizes))
        for load, layer in zip(loads, self._layers, strict=True):
            for chosen in seen[layer]:
                load.scatter_add_(0, chosen.flatten().long(), real.expand_as(chosen).flatten())
        return loads

    def summarise(self, stats: Mapping[str, Tensor]) -> Json:
        loads = stats[_LOADS].cpu()
        sizes = self._sizes or [loads.shape[1]] * len(loads)
        return summarise_loads(load[:size] for load, size in zip(loads, sizes, strict=True))

    @property
    def has_bias(self) -> bool:
        """Says whether any bias moves. Frozen experts keep theirs, which adapters do not save."""
        stacks = (each for at in self._biases for each in expert_stacks(self._layers[at]).values())
        return any(owner.get_parameter(key).requires_grad for owner, key in stacks)

    @torch.no_grad()
    def update(self, stats: Mapping[str, Tensor], skipped: Tensor) -> None:
        rate = _BIAS_RATE * ~skipped.to(stats[_LOADS].device, non_blocking=True)
        for at, (module, key) in self._biases.items():
            load = stats[_LOADS][at, : self._sizes[at]]
            getattr(module, key).add_((load.sum() - load * len(load)).sign() * rate)


def row_loss(model: Any) -> Callable[[Sequence[Tensor], int], Tensor] | None:
    """Returns transformers' balance loss, taken row by row, if the model's config asks for one.

    It serves `model.balance=rows` and routers that cannot be watched. It takes the layers' logits
    and the number of rows, and sums over the rows.
    """
    weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
    if not getattr(model.config.get_text_config(decoder=True), "output_router_logits", False):
        return None
    balance = balance_loss(model)
    if balance is None or weight is None or not hasattr(model, "num_experts_per_tok"):
        raise UserError(
            f"model.config.output_router_logits: {type(model).__name__} has no balance loss "
            "of the usual form. Set it to false to train without one."
        )
    experts, top_k = model.num_experts, model.num_experts_per_tok

    def loss(logits: Sequence[Tensor], rows: int) -> Tensor:
        layers = [t.float().reshape(rows, -1, t.shape[-1]) for t in logits]
        by_row = [balance(tuple(t[row] for t in layers), experts, top_k) for row in range(rows)]
        return (weight * torch.stack(by_row)).sum()

    return loss
