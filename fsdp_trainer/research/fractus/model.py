"""Gives the Fractus network the trainer's interface."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import (
    Batch,
    Carry,
    Export,
    Json,
    LanguageModel,
    Output,
    Shape,
    TensorSource,
)
from fsdp_trainer.distributed.sequences import cannot_split
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.common.loads import summarise_loads
from fsdp_trainer.models.common.remote_code import with_code
from fsdp_trainer.models.loss import Head
from fsdp_trainer.research.fractus.attention import SPAN
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.fused import FusedExperts, FusedKuramoto
from fsdp_trainer.research.fractus.network import Network
from fsdp_trainer.tensors import Draw, Seeded, constant, normal, uniform, weight_shapes

_MATRICES = ("weight", "w_qkv", "w_out", "projection", "V1", "U1", "V2", "U2", "w1", "w2")


class Fractus(Network, LanguageModel):
    attention_gain = 0.1
    """Of its first output weights. Attention starts as a mean, the same for a row's tokens."""

    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.vocab_size = config.vocab_size
        self.build(config, FusedKuramoto, FusedExperts)
        assert isinstance(self.observe.weight, nn.Parameter)
        self.output_head = Head(self.observe.weight)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def expert_layers(self) -> Sequence[nn.Module]:
        return [block.get_submodule("moe") for block in self.layers]

    def check_sequence_split(self, ranks: int, length: int) -> None:
        raise cannot_split(self, "its linear attention carries a state along each row")

    def features(self, tokens: Tensor, carry: Carry | None = None) -> tuple[Tensor, Output]:
        """Returns what the head reads, [rows, length, d_model], and all output that is not the
        head's."""
        hidden, carry, load, counts, common = self.run_blocks(tokens, carry)
        if self.config.router == "chunk":
            # The original pools the rows, so its loss depends on which of them share a pass.
            load = load.mean(1, keepdim=True).expand_as(load)
        experts = self.config.n_experts
        aux = self.config.balance_weight * experts * (load - 1 / experts).square().sum()
        if self.config.router == "token":
            aux = aux + self.config.centring_weight * common.sum()
        return hidden, Output(None, aux, carry, {"expert_counts": counts.float()})

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.positions is not None:
            raise UserError(
                "data.isolate_documents: a fractus model carries its state across documents. "
                "Set it to false."
            )
        h, output = self.features(batch.inputs, carry)
        if batch.targets is None:
            return output._replace(logits=self.output_head(h[:, -1]))
        return output._replace(loss=self.output_head(h, batch.targets))

    def is_matrix(self, name: str, shape: Shape) -> bool:
        return len(shape) >= 2 and name.rpartition(".")[2] in _MATRICES

    def initial_weights(self, seed: int) -> TensorSource:
        special = {
            # The original's unit variance, on a tied embedding, starts far above a loss of ln V.
            "observe.weight": normal(0.02),
            "projection": normal(self.config.d_model**-0.5),
            "omega": uniform(-0.05, 0.05),
            "coupling_u": uniform(-1.0, 1.0),
            "coupling_lambda": uniform(0.01, 0.51),
        }

        def rule(name: str, shape: Shape) -> Draw:
            for ending, draw in special.items():
                if name.endswith(ending):
                    return draw
            if self.is_matrix(name, shape):
                bound = math.sqrt(2 / sum(shape[-2:]))
                bound *= self.attention_gain if name.endswith("w_out") else 1
                return uniform(-bound, bound)
            return constant(float(name.endswith(("weight", "scale1", "scale2"))))

        return Seeded(weight_shapes(self), seed, rule)

    def flops_per_token(self, length: int) -> float:
        c = self.config
        inner = c.n_heads * c.head_width
        half_expert = (c.d_model + c.expert_width) * c.expert_rank or c.d_model * c.expert_width
        attention = c.n_levels * inner * (min(length, SPAN) + 2 * c.head_width)
        block = 4 * c.d_model * inner + attention + 2 * c.top_k * half_expert
        return 6.0 * (c.n_layers * block + self.vocab_size * c.d_model)

    def summarise(self, stats: Mapping[str, Tensor]) -> Json:
        return summarise_loads(stats["expert_counts"].cpu())

    def export(self, weights: TensorSource) -> Export:
        sizes = self.config.model_dump(exclude={"init_from"})
        sizes["head_width"] = self.config.head_width
        config = {"vocab_size": self.vocab_size, "tie_word_embeddings": False, "sizes": sizes}
        modules = ("network", "attention", "routing", "experts")
        tensors = super().export(weights).tensors
        return with_code("Fractus", config, tensors, Path(__file__).parent, *modules)


def skeleton(config: FractusConfig) -> Fractus:
    """Returns the model without storage, for its shapes and initial weights."""
    with torch.device("meta"):
        return Fractus(config)
