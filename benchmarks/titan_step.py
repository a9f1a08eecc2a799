"""Registers `titan`, a model whose step does the work that torchtitan's Llama did when timed.

That is more than `gpt` does: norms and rotations in fp32 with no fused kernel, repeated key heads,
whole logits, and activation checkpointing that repeats every second matrix product.
"""

from collections import Counter
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fsdp_trainer.contracts import Output
from fsdp_trainer.models.common.config import LlamaShape
from fsdp_trainer.models.common.layers import Block
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.registry import MODELS, ModelKind


def _norm(x, module):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + module.eps).rsqrt()).to(
        x.dtype
    ) * module.weight


def _contexts():
    products = Counter()

    def keeps(context, operator, *args, **kwargs):
        name = operator.overloadpacket.__name__
        if name in ("mm", "_scaled_mm"):
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return "attention" in name

    return create_selective_checkpoint_contexts(keeps)


class TitanBlock(Block):
    def forward(self, x, cos, sin, lookback):
        run = partial(checkpoint, self._layers, use_reentrant=False, context_fn=_contexts)
        return run(x, cos.repeat_interleave(2, -1))

    def _layers(self, x, angles):
        attention, normed = self.self_attn, _norm(x, self.input_layernorm)
        q, k, v = (
            project(normed).unflatten(-1, (-1, attention.head_size))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = ((t.float() * angles).to(t.dtype) for t in (q, k))  # Costs as a complex product.
        k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
        heads = F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), is_causal=True
        )
        x = x + attention.o_proj(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(_norm(x, self.post_attention_layernorm))


class Titan(GPT):
    def __init__(self, section):
        super().__init__(section)
        for block in self.blocks():
            block.__class__ = TitanBlock

    def forward(self, batch, carry=None):
        logits = F.linear(self.features(batch), self.lm_head.weight).flatten(0, 1)
        return Output(F.cross_entropy(logits.float(), batch.targets.flatten(), reduction="sum"))


class TitanConfig(LlamaShape):
    kind: Literal["titan"] = "titan"


class TitanKind(ModelKind):
    section = TitanConfig

    def build(self, section, module):
        with torch.device("meta"):
            return Titan(section)


MODELS.register(TitanKind())
