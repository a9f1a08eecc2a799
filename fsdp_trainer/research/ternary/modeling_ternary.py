"""Runs the ternary model in transformers. Exports carry this file; the trainer never imports it.

It is transformers' Llama with other linear layers, and with its middle blocks looped.
`num_hidden_layers` counts each pass through a block, since each needs a slot in the cache.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from .quantise import eight_bits, from_bytes, ternarise


class TernaryExportConfig(LlamaConfig):
    model_type = "ternary"


class RoundingLinear(nn.Module):
    """Quantises in the type that the run computed in, which decides codes on the threshold."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.rounded_in = nn.Parameter(torch.empty(shape)), dtype

    def forward(self, x: Tensor) -> Tensor:
        codes, gamma = ternarise(self.weight.detach().to(self.rounded_in))
        weight = codes.to(x.dtype) * gamma
        if torch.is_grad_enabled():
            weight = weight + (self.weight - self.weight.detach())
        return F.linear(eight_bits(x), weight)


class PackedLinear(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.weight: Any = nn.Module()
        self.weight.register_buffer("codes", torch.empty(-(-shape.numel() // 4), dtype=torch.uint8))
        self.weight.register_buffer("gamma", torch.empty(()))
        self.weight.register_buffer("shape", torch.empty(2, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        codes = from_bytes(self.weight.codes, self.shape.numel()).view(self.shape)
        return F.linear(eight_bits(x), codes.to(x.dtype) * self.weight.gamma)


class TernaryForCausalLM(LlamaForCausalLM):
    config_class = TernaryExportConfig
    # Multi-token prediction serves only training.
    _keys_to_ignore_on_load_unexpected = [r"mtp_heads\."]

    def __init__(self, config: TernaryExportConfig) -> None:
        super().__init__(config)
        layers, dtype = self.model.layers, getattr(torch, config.quantise_dtype)
        del layers[config.blocks :]
        for name, layer in list(layers.named_modules()):
            if isinstance(layer, nn.Linear):
                shape = layer.weight.shape
                new = PackedLinear(shape) if config.packed else RoundingLinear(shape, dtype)
                layers.set_submodule(name, new)
        if config.packed:
            self.register_buffer("ternary_packing_version", torch.empty(1, dtype=torch.int64))
        layers[config.looped[0]].register_forward_pre_hook(self._loop, with_kwargs=True)

    def _loop(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Makes all passes through the middle blocks but the last, which Llama then makes."""
        config, (entry, *others) = self.config, args
        middle = [self.model.layers[index] for index in config.looped]
        x = entry
        for first_slot in range(config.blocks, config.num_hidden_layers, len(middle)):
            for slot, block in enumerate(middle, first_slot):
                own, block.self_attn.layer_idx = block.self_attn.layer_idx, slot
                try:
                    x = block.forward(x, *others, **kwargs)
                finally:
                    block.self_attn.layer_idx = own
            x = x + entry.to(x.device)
        return (x, *others), kwargs
