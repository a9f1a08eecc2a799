"""Drives an optimizer over seeded weights and gradients, whole or as one rank's rows."""

import math

import torch

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import ParamGroup, Shard, StepPlan
from fsdp_trainer.optim import make_filter, make_optimizer
from fsdp_trainer.tensors import derive_seed

NAMES = ["adamw", "sgd", "adafactor", "adamw8bit", "muon"]
# On three ranks, all of these but `tall` are uneven, and `thin`, `pair` and `one` leave one empty.
MATRICES = {"tall": (96, 64), "wide": (20, 320), "thin": (2, 2048), "odd": (7, 5), "one": (1, 9)}
STACKS = {"stack": (5, 40, 24), "pair": (2, 6, 10)}
OTHERS = {"embedding": (67, 96)}
VECTORS = {"norm": (13,), "gate": (2,)}
SHAPES = MATRICES | STACKS | OTHERS | VECTORS
RATES = (0.02, 0.01, 0.03)
DECAYS = (0.1, 0.05, 0.0)


def make_groups(name):
    members = (MATRICES | STACKS, OTHERS, VECTORS)
    return [
        ParamGroup(tuple(names), decay, block_matrices=name == "muon" and at == 0)
        for at, (names, decay) in enumerate(zip(members, DECAYS, strict=True))
    ]


def draw(name, step, dtype=torch.float32):
    """Step 0 gives weights. Gradients differ in size by row and step, and bf16 holds them all."""
    generator = torch.Generator().manual_seed(derive_seed(name, step))
    values = torch.randn(SHAPES[name], generator=generator)
    if step:
        rows = torch.logspace(-1, 0, len(values)).view(-1, *[1] * (values.ndim - 1))
        values *= rows * (0.3, 0.1, 1.0)[step % 3]
    if step and name == "embedding":
        values[step::4] = 0
        values[-1] = 0
    return values.bfloat16().to(dtype)


def rows_of(name, whole, rank, ranks):
    most = -(-len(whole) // ranks)
    first = min(rank * most, len(whole))
    start = first * math.prod(whole.shape[1:])
    return Shard(name, tuple(whole.shape), start, whole[first : first + most].clone())


def stage(step, rates):
    return StepPlan(step, 0.0, rates[0], tuple(rates), 1, 1, 1)


class Run:
    def __init__(
        self, name, dtype=torch.float32, group=None, replicas=None, seed=0, device="cpu", **settings
    ):
        self.dtype, self.device = dtype, device
        self.place = (0, 1) if group is None else (group.rank(), group.size())
        self.params = {key: self.shard(key, 0) for key in SHAPES}
        config = OptimConfig(name=name, **settings)
        self.optimizer = make_optimizer(
            config, make_groups(name), self.params, seed=seed, group=group, replicas=replicas
        )
        self.filter = make_filter(config, self.params)

    def shard(self, name, step):
        return rows_of(name, draw(name, step, self.dtype).to(self.device), *self.place)

    def step(self, step, *, rates=RATES, divisor=1.0, skip=False, one_by_one=False):
        """A skipped step gets gradients of NaN."""
        scale = math.nan if skip else divisor
        grads = {name: self.shard(name, step).data * scale for name in SHAPES}
        flags = torch.tensor(scale, device=self.device), torch.tensor(skip, device=self.device)
        if self.filter:
            self.filter.apply(grads, *flags)
        for some in [{k: grads[k]} for k in reversed(grads)] if one_by_one else [grads]:
            self.optimizer.update(some, stage(step, rates), *flags)

    def steps(self, first, last, **options):
        for step in range(first, last + 1):
            self.step(step, **options)
        return self

    def shards(self):
        state = self.optimizer.state() + (self.filter.state() if self.filter else [])
        return [*self.params.values(), *state]

    def snapshot(self):
        return {shard.name: shard.data.clone() for shard in self.shards()}

    def weights(self):
        return {name: shard.data for name, shard in self.params.items()}


def reference(make, steps, shapes=SHAPES):
    """The fp32 weights that a torch optimizer reaches on the same gradients."""
    params = {name: torch.nn.Parameter(draw(name, 0)) for name in shapes}
    optimizer = make(
        [
            {"params": members, "lr": lr, "weight_decay": group.weight_decay}
            for group, lr in zip(make_groups(""), RATES, strict=True)
            if (members := [params[name] for name in group.names if name in shapes])
        ]
    )
    for step in range(1, steps + 1):
        for name, param in params.items():
            param.grad = draw(name, step)
        optimizer.step()
    return {name: param.detach() for name, param in params.items()}


def update_error(name, got, expected):
    """Relative to the distance that the weights should have moved."""
    return float((got.float() - expected).norm() / (expected - draw(name, 0)).norm())


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
