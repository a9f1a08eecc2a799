"""The expected numbers, from plain fp32 loops: transformers' models, and Fractus's direct form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer.bench.references import fractus_direct
from fsdp_trainer.config.schema import Config
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import read_whole

# Primes and near-primes, so that hardly any world size divides a weight or the batch.
VOCABULARY, WIDTH, HEADS, KV_HEADS, FF_WIDTH, LAYERS = 131, 42, 3, 1, 61, 2
LENGTH, STEPS = 16, 5
CLIP, DECAY, BETAS, MOMENTUM = 0.5, 0.1, (0.9, 0.95), 0.9
RATES = {"sgd": 0.2, "adamw": 3e-3}
# Widths that a GPU's grouped products take. Five of the experts will get no token.
FRACTUS = {"kind": "fractus", "vocab_size": VOCABULARY, "d_model": 48, "n_heads": 3}
FRACTUS |= {"n_experts": 7, "expert_width": 32, "expert_rank": 8}
# Two ranks divide its heads and its experts.
_SPLITTABLE = {"num_attention_heads": 6, "num_experts": 6, "num_experts_per_tok": 2}
_SPLITTABLE |= {"moe_intermediate_size": 24}
_ANGLE = 0.45
"""Between the first two experts' angles, and far from any other's."""

Curve = list[tuple[float, float]]
"""Each step's loss and gradient norm."""


def make_model(family: str) -> Any:
    """`llama`, `qwen3` or `qwen3_moe`, with tied embeddings and the same weights on every call."""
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
    if family == "qwen3_moe":
        config.update(_SPLITTABLE)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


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
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": DECAY},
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


def fractus_weights(config: Config) -> dict[str, Tensor]:
    """Our initial weights, with each block's oscillators in phase and its experts stronger.

    Phases that cancel have no stable mean, so from a fresh start rounding alone changes the
    routing. Fresh experts add too little to the gradient's norm for a fault of theirs to show.
    """
    source = plain_model(config).initial_weights(config.seed)
    weights = {name: read_whole(source, name).clone() for name in source.shapes}
    for name, weight in weights.items():
        if name.endswith("norm_kur.bias"):
            weight.fill_(1)
        elif name.endswith("kuramoto.projection"):
            width, count = weight.shape
            spread = 2 * torch.pi * torch.arange(count) / count
            weight.copy_((_ANGLE - spread) / width)
        elif ".moe.scale" in name:
            weight.mul_(3)
    return weights


def fractus_loop(config: Config, batches: Sequence[tuple[Tensor, Tensor]]) -> Curve:
    weights = {name: weight.requires_grad_() for name, weight in fractus_weights(config).items()}
    optimizer = torch.optim.SGD(weights.values(), RATES["sgd"], MOMENTUM)
    steps = fractus_direct.train(weights, config.model, batches, optimizer, clip=CLIP)
    return [(loss, norm) for loss, _, norm in steps]
