"""Another package's model and backend. It touches nothing of ours but the registries."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import nn

from fsdp_trainer.backends.native import NativeBackend
from fsdp_trainer.config.base import ModelSection
from fsdp_trainer.contracts import LanguageModel, Output
from fsdp_trainer.costs import StandIn, Traffic, ring
from fsdp_trainer.models.loss import Head
from fsdp_trainer.registry import BACKENDS, MODELS, Ability, BackendKind, ModelKind
from fsdp_trainer.tensors import Seeded, normal, replace_parameters, weight_shapes, whole_shard


class BigramConfig(ModelSection):
    kind: Literal["bigram"] = "bigram"
    """Predicts from the last token alone."""
    vocab_size: int | None = None
    """Rows of the embedding."""
    width: int = 16
    """Of the embedding."""


class Bigram(LanguageModel):
    def __init__(self, config):
        super().__init__()
        self.vocab_size = config.vocab_size
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.block = nn.Linear(config.width, config.width)
        self.head = Head(self.embed.weight)

    def forward(self, batch, carry=None):
        return Output(self.head(self.block(self.embed(batch.inputs)).tanh(), batch.targets))

    def blocks(self):
        return [self.block]

    def initial_weights(self, seed):
        return Seeded(weight_shapes(self), seed, lambda name, shape: normal(0.3))

    def flops_per_token(self, length):
        return 6.0 * sum(p.numel() for p in self.parameters())


class BigramKind(ModelKind):
    section = BigramConfig

    def build(self, section, module):
        with torch.device("meta"):
            return Bigram(section)


class AllReduce(NativeBackend):
    """Whole fp32 weights, and one blocking all-reduce for each gradient."""

    def __init__(self, model, setup):
        replace_parameters(model, lambda old: torch.empty(old.shape, device=setup.world.device))
        shards = {name: whole_shard(name, p) for name, p in model.named_parameters()}
        super().__init__(model, setup, shards)

    @torch.no_grad()
    def forward(self, micro):
        return self.model(micro.batch, micro.carry)

    def backward(self, micro, stage):
        output = self.model(micro.batch, micro.carry)
        micro.objective(output).backward()
        for param in self.model.parameters() if micro.last and dist.is_initialized() else ():
            dist.all_reduce(param.grad)
        return output


class AllReduceKind(BackendKind):
    name = "allreduce"
    abilities = frozenset({Ability.MATRICES, Ability.OWN_STEP})

    def make(self, model, setup):
        return AllReduce(model, setup)

    def stand_in(self, config, ranks):
        return StandIn(1)

    def traffic(self, config, sizes, ranks):
        return Traffic(after=2 * ring(4 * sizes.trainable, ranks))


MODELS.register(BigramKind())
BACKENDS.register(AllReduceKind())
