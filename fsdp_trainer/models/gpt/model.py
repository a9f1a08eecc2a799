"""Implements a Llama-style decoder, with the names of transformers' Llama and Qwen3."""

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
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.loss import Head
from fsdp_trainer.tensors import Draw, Seeded, constant, normal, weight_shapes

_QK_GAIN = 0.5
"""Attention starts almost uniform, as it does without QK norm. From a gain of 1 it learns later."""


class _Trunk(nn.Module):
    def __init__(
        self, config: LlamaShape, vocab_size: int, linear: MakeLinear, qk_norm: bool
    ) -> None:
        super().__init__()
        # Handing over a weight skips the default initialiser, which is slow to load on meta.
        weight = torch.empty(vocab_size, config.d_model)
        self.embed_tokens = nn.Embedding(vocab_size, config.d_model, _weight=weight)
        self.layers = nn.ModuleList(Block(config, linear, qk_norm) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)


class GPT(LanguageModel):
    def __init__(self, config: LlamaShape, linear: MakeLinear = plain_linear) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.vocab_size = config.vocab_size
        self.qk_norm = isinstance(config, GPTConfig) and config.qk_norm
        self.zero_init = isinstance(config, GPTConfig) and config.zero_init
        self.model = _Trunk(config, config.vocab_size, linear, self.qk_norm)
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
            writes = name.endswith(("o_proj.weight", "down_proj.weight"))
            # A tied head cannot be zero. Under a gain of 1 it starts by predicting its own input.
            if self.zero_init and (writes or name == "model.norm.weight"):
                return constant(0.0)
            if len(shape) == 1:
                return constant(_QK_GAIN if ".self_attn." in name else 1.0)
            # Layers that write to the stream start smaller, so its variance ignores the depth.
            return normal(0.02 / math.sqrt(2 * self.config.n_layers) if writes else 0.02)

        return Seeded(weight_shapes(self), seed, rule)

    def flops_per_token(self, length: int) -> float:
        causal_attention = 6.0 * self.config.n_layers * self.config.d_model * length
        weights = (*self.model.layers.parameters(), self.lm_head.weight)
        return matrix_flops(weights) + causal_attention

    def export(self, weights: TensorSource) -> Export:
        return replace(super().export(weights), config=self.llama_config())

    def llama_config(self) -> Json:
        config, family = self.config, "Qwen3" if self.qk_norm else "Llama"
        return {
            "architectures": [f"{family}ForCausalLM"],
            "model_type": family.lower(),
            # Qwen3's default is 128, whatever the width.
            **({"head_dim": config.d_model // config.n_heads} if self.qk_norm else {}),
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
