"""The expected numbers: transformers' models in a plain fp32 loop, with none of our code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Primes and near-primes, so that hardly any world size divides a weight or the batch.
VOCABULARY, WIDTH, HEADS, KV_HEADS, FF_WIDTH, LAYERS = 131, 42, 3, 1, 61, 2
LENGTH, STEPS = 16, 5
CLIP, DECAY, BETAS, MOMENTUM = 0.5, 0.1, (0.9, 0.95), 0.9
RATES = {"sgd": 0.2, "adamw": 3e-3}

Curve = list[tuple[float, float]]
"""Each step's loss and gradient norm."""


def make_model(family: str) -> Any:
    """`llama` or `qwen3`, with tied embeddings and the same weights on every call."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=FF_WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=WIDTH // HEADS,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def make_batches(rows: int) -> list[tuple[Tensor, Tensor]]:
    """Inputs and targets. Rows keep different numbers of targets, and one keeps none."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for step in range(STEPS):
        tokens = (torch.rand(rows, LENGTH + 1, generator=generator) ** 3 * VOCABULARY).long()
        kept = torch.randint(1, LENGTH + 1, (rows, 1), generator=generator)
        kept[step % rows] = 0
        batches.append((tokens[:, :-1], tokens[:, 1:].where(torch.arange(LENGTH) < kept, -100)))
    return batches


def plain_loop(model: Any, batches: Sequence[tuple[Tensor, Tensor]], optimizer_name: str) -> Curve:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    rate = RATES[optimizer_name]
    optimizer = (
        torch.optim.SGD(groups, rate, MOMENTUM)
        if optimizer_name == "sgd"
        else torch.optim.AdamW(groups, rate, BETAS)
    )
    curve = []
    for inputs, targets in batches:
        loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        curve.append((loss.item(), norm.item()))
    return curve
