"""Implements a Llama-style decoder whose weights have transformers' Llama names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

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
from fsdp_trainer.distributed.sequences import check_heads
from fsdp_trainer.models.common.config import LlamaShape
from fsdp_trainer.models.common.layers import (
    Block,
    MakeLinear,
    RMSNorm,
    plain_linear,
    rotary_angles,
)
from fsdp_trainer.models.common.structure import matrix_flops
from fsdp_trainer.models.loss import Head
from fsdp_trainer.tensors import Draw, Seeded, constant, normal, weight_shapes


class _Trunk(nn.Module):
    def __init__(self, config: LlamaShape, vocab_size: int, linear: MakeLinear) -> None:
        super().__init__()
        # Handing over a weight skips the default initialiser, which is slow to load on meta.
        weight = torch.empty(vocab_size, config.d_model)
        self.embed_tokens = nn.Embedding(vocab_size, config.d_model, _weight=weight)
        self.layers = nn.ModuleList(Block(config, linear) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)


class GPT(LanguageModel):
    def __init__(self, config: LlamaShape, linear: MakeLinear = plain_linear) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.vocab_size = config.vocab_size
        self.model = _Trunk(config, config.vocab_size, linear)
        embedding = self.model.embed_tokens.weight
        assert isinstance(embedding, nn.Parameter)
        self.lm_head = Head(
            embedding if config.tie_embeddings else nn.Parameter(torch.empty(embedding.shape))
        )

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def check_isolation(self, length: int = 0) -> None:
        pass

    def check_sequence_split(self, ranks: int, length: int) -> None:
        check_heads(self.config.n_heads, ranks)

    def run_blocks(self, x: Tensor, *context: Tensor | None) -> Tensor:
        for block in self.model.layers:
            x = block(x, *context)
        return x

    def features(self, batch: Batch) -> Tensor:
        """Returns what the head reads, [rows, length, d_model]."""
        positions = lookback = batch.positions
        if positions is None:
            positions = torch.arange(batch.inputs.shape[1], device=batch.inputs.device)[None]
        head_size = self.config.d_model // self.config.n_heads
        cos, sin = rotary_angles(positions, head_size, self.config.rope_theta)
        x = self.run_blocks(self.model.embed_tokens(batch.inputs), cos, sin, lookback)
        out: Tensor = self.model.norm(x)
        return out

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        hidden = self.features(batch)
        if batch.targets is None:
            return Output(None, logits=self.lm_head(hidden[:, -1]))
        return Output(self.lm_head(hidden, batch.targets))

    def initial_weights(self, seed: int) -> TensorSource:
        def rule(name: str, shape: Shape) -> Draw:
            if len(shape) == 1:
                return constant(1.0)
            # Layers that write to the stream start smaller, so its variance ignores the depth.
            writes = name.endswith(("o_proj.weight", "down_proj.weight"))
            return normal(0.02 / math.sqrt(2 * self.config.n_layers) if writes else 0.02)

        return Seeded(weight_shapes(self), seed, rule)

    def flops_per_token(self, length: int) -> float:
        causal_attention = 6.0 * self.config.n_layers * self.config.d_model * length
        weights = (*self.model.layers.parameters(), self.lm_head.weight)
        return matrix_flops(weights) + causal_attention

    def export(self, weights: TensorSource) -> Export:
        return replace(super().export(weights), config=self.llama_config())

    def llama_config(self) -> Json:
        config = self.config
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "hidden_size": config.d_model,
            "intermediate_size": config.ff_width,
            "num_hidden_layers": config.n_layers,
            "num_attention_heads": config.n_heads,
            "num_key_value_heads": config.kv_heads,
            "hidden_act": "silu",
            "max_position_embeddings": None,  # The export fills in the trained length.
            "rms_norm_eps": config.norm_eps,
            "rope_theta": config.rope_theta,
            "tie_word_embeddings": config.tie_embeddings,
            "bos_token_id": None,
            "eos_token_id": None,
        }
