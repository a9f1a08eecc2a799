"""Zeroth-order backpropagation: finite differences carry the gradient across each branch.

A branch runs as usual on detached inputs, so its output and its weights' local gradients are exact.
A function spliced in behind it hands those inputs an estimate instead of their gradient. It reads
the weights from the module during the backward pass, when a sharded backend has gathered them anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fsdp_trainer.config.gradient import GradientConfig
from fsdp_trainer.contracts import (
    Accumulate,
    Backend,
    LanguageModel,
    MicroBatch,
    Output,
    StepPlan,
    Totals,
    Update,
)
from fsdp_trainer.kernels.attention import visible
from fsdp_trainer.research.noise import Noise, normal_table, sign_table
from fsdp_trainer.tensors import derive_seed

_DEFAULT_EPS = 0.1

Function = Callable[..., Tensor]
"""A branch in fp32. Its inputs are [probes, rows, ...], and so is its output."""


class _Branch:
    """Probes the MLP, which has one input and one score for each token."""

    inputs = 1

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        self.attached: Sequence[Tensor] = ()
        """The inputs of the call in progress, before they were detached."""

    @contextmanager
    def in_fp32(self, *context: Any) -> Iterator[Function]:
        weights = {key: p.detach().float() for key, p in self.module.named_parameters()}
        training = self.module.training
        self.module.eval()  # Adapters have dropout. This also keeps ZBP out of its own probes.
        try:
            yield lambda z: torch.func.functional_call(self.module, weights, (z,))
        finally:
            self.module.train(training)

    def credit(self, scores: Tensor, inputs: Sequence[Tensor], *context: Any) -> list[Tensor]:
        """Returns, for each input, the sum of the scores that each of its vectors can have
        moved."""
        return [scores]


class _Attention(_Branch):
    """q, k and v are probed together, with one score for each head and position."""

    inputs = 3

    @contextmanager
    def in_fp32(self, *context: Any) -> Iterator[Function]:
        (lookback,) = context

        def attend(*qkv: Tensor) -> Tensor:
            probes, rows = qkv[0].shape[:2]
            lookbacks = None if lookback is None else lookback.repeat(probes, 1)
            out: Tensor = self.module.forward(*(x.flatten(0, 1) for x in qkv), lookbacks)
            return out.unflatten(0, (probes, rows))

        yield attend

    def credit(self, scores: Tensor, inputs: Sequence[Tensor], *context: Any) -> list[Tensor]:
        (lookback,) = context
        shared = scores.unflatten(2, (inputs[1].shape[1], -1)).sum(3)
        if lookback is None:
            later = shared.flip(-1).cumsum(-1).flip(-1)
        else:
            later = torch.einsum("prhq,rqk->prhk", shared, visible(lookback)[:, 0].float())
        return [scores, later, later]


class _Splice(torch.autograd.Function):
    """Passes `out` and its gradient through, and gives `inputs` what `estimate` makes of it."""

    @staticmethod
    def forward(ctx: Any, estimate: Callable[..., Any], out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.estimate = estimate
        ctx.save_for_backward(*inputs)
        return out.view_as(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with torch.autocast(v.device.type, enabled=False):
            grads = ctx.estimate([x.float() for x in inputs], v.float())
        return None, v, *(g.to(x.dtype) for g, x in zip(grads, inputs, strict=True))


@dataclass
class _Step:
    number: int
    first_row: int = 0
    products: dict[str, Tensor] = field(default_factory=dict)
    """By branch: estimate . truth, estimate . estimate and truth . truth, over micro-batches."""


class ZBP:
    def __init__(self, config: GradientConfig, model: LanguageModel, seed: int) -> None:
        self._config = config
        self._seed = seed
        self._noise = Noise(normal_table() if config.probe == "gaussian" else sign_table())
        self._step: _Step | None = None
        self._branches: list[_Branch] = []
        for index, block in enumerate(model.blocks()):
            self._branches += [
                _Attention(f"attention_{index}", block.get_submodule("self_attn.attend")),
                _Branch(f"mlp_{index}", block.get_submodule("mlp")),
            ]
        for branch in self._branches:
            branch.module.register_forward_pre_hook(partial(self._detach, branch))
            branch.module.register_forward_hook(partial(self._splice, branch), prepend=True)

    def step(
        self, backend: Backend, plan: StepPlan, accumulate: Accumulate
    ) -> tuple[Totals, Update]:
        self._step = step = _Step(plan.step)

        def backward(micro: MicroBatch) -> Output:
            step.first_row = micro.first_row
            return backend.backward(micro, plan)

        try:
            totals = accumulate(backward)
        finally:
            self._step = None
        update = backend.update(plan)
        if not step.products:
            return totals, update
        names = [branch.name for branch in self._branches if branch.name in step.products]
        products = torch.stack([step.products[name] for name in names])
        if dist.is_initialized():
            dist.all_reduce(products)
        cosines = {f"cosine_{n}": _cosine(p) for n, p in zip(names, products, strict=True)}
        return totals, replace(update, metrics={**update.metrics, **cosines})

    def _detach(self, branch: _Branch, module: nn.Module, args: tuple[Any, ...]) -> Any:
        active = self._step is not None and module.training and torch.is_grad_enabled()
        branch.attached = args[: branch.inputs] if active else ()
        return (*(x.detach() for x in branch.attached), *args[len(branch.attached) :])

    def _splice(self, branch: _Branch, _: nn.Module, args: tuple[Any, ...], out: Tensor) -> Any:
        inputs, branch.attached = branch.attached, ()
        if self._step is None or not any(x.requires_grad for x in inputs):
            return out
        estimate = partial(self._estimate, self._step, branch, args[branch.inputs :])
        return _Splice.apply(estimate, out, *inputs)

    def _estimate(
        self, step: _Step, branch: _Branch, context: Sequence[Any], inputs: list[Tensor], v: Tensor
    ) -> list[Tensor]:
        config, eps = self._config, self._config.eps or _DEFAULT_EPS
        count = 0 if config.zero_estimate else config.n_probes
        sums = [torch.zeros_like(x) for x in inputs]
        with branch.in_fp32(*context) as f:
            for first in range(0, count, config.probe_chunk):
                numbers = range(first, min(first + config.probe_chunk, count))
                pairs = [
                    (x, self._probes(step, (branch.name, i), numbers, x))
                    for i, x in enumerate(inputs)
                ]
                change = f(*(x.add(u, alpha=eps) for x, u in pairs))
                change -= f(*(x.sub(u, alpha=eps) for x, u in pairs))
                scores = change.mul_(v).sum(-1) / (2 * eps * count)
                credits = branch.credit(scores, inputs, *context)
                for total, (_, u), credit in zip(sums, pairs, credits, strict=True):
                    total += u.mul_(credit.unsqueeze(-1)).sum(0)
            if config.log_cosine:
                products = _products(sums, _true_gradient(f, inputs, v))
                step.products[branch.name] = products + step.products.get(branch.name, 0.0)
        return sums

    def _probes(self, step: _Step, site: object, numbers: range, like: Tensor) -> Tensor:
        """Returns [probes, *like.shape].

        A row's probes depend on its place in the global batch alone.
        """
        size = like[0].numel()
        words = -(-size // self._noise.per_word)
        arange = partial(torch.arange, device=like.device)
        rows = arange(step.first_row, step.first_row + len(like))
        streams = rows * self._config.n_probes + arange(numbers.start, numbers.stop)[:, None]
        seed = derive_seed(self._seed, "zbp", step.number, site)
        values = self._noise.words(seed, streams[..., None] * words + arange(words))
        return values[..., :size].unflatten(-1, like.shape[1:])


def _true_gradient(f: Function, inputs: Sequence[Tensor], v: Tensor) -> Sequence[Tensor]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(f(*(x[None] for x in leaves)), leaves, v[None])


def _products(estimate: Sequence[Tensor], truth: Sequence[Tensor]) -> Tensor:
    # In fp64, because squares of gradients can leave fp32's range at either end.
    a, b = (torch.cat([x.flatten() for x in side]).double() for side in (estimate, truth))
    return torch.stack((a @ b, a @ a, b @ b))


def _cosine(products: Tensor) -> Tensor:
    return (products[0] / (products[1] * products[2]).sqrt().clamp(min=1e-300)).float()
