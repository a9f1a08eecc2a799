"""Computes the expected numbers with plain fp32 loops over transformers' models and Fractus."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer.check import fractus_direct
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import read_whole

# Primes and near-primes, so that hardly any world size divides a weight or the batch.
VOCABULARY, WIDTH, HEADS, KV_HEADS, FF_WIDTH, LAYERS = 131, 42, 3, 1, 61, 2
LENGTH, STEPS = 16, 5
CLIP, DECAY, BETAS, MOMENTUM = 0.5, 0.1, (0.9, 0.95), 0.9
RATES = {"sgd": 0.2, "adamw": 3e-3, "adamw8bit": 1e-3, "adafactor": 1e-3}
WIDE_RATE = 1e-3
"""AdamW's for the wide models. At 3e-3, plain PyTorch's own bf16 strays 3% from its fp32."""
# Sizes that NF4, 8-bit moments and a GPU's attention take, and rows that span several tiles.
_WIDE: dict[str, float] = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "head_dim": 32,
}
_WIDE |= {"num_key_value_heads": 2, "num_experts": 6, "num_experts_per_tok": 2}
_WIDE |= {"moe_intermediate_size": 32, "initializer_range": 0.05}
WIDE_LENGTH, RANK, ALPHA = 80, 8, 2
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
    """Builds `llama`, `qwen3` or `qwen3_moe`, with tied embeddings and fixed weights."""
    return _model(family, _SPLITTABLE if family == "qwen3_moe" else {})


def make_wide_model(family: str) -> Any:
    return _model(family, _WIDE)


def _model(family: str, changes: dict[str, Any]) -> Any:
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
    config.update(changes)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def make_qlora_model() -> Any:
    """Its matrices are rounded to NF4's levels but stay in fp32, under peft's random adapters."""
    from peft import LoraConfig, inject_adapter_in_model
    from torchao.quantization import to_nf4

    model, levels = make_wide_model("qwen3"), to_nf4(torch.ones(64).bfloat16(), 64, 1).nf4
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            groups = weight.detach().bfloat16().view(-1, 64)
            scales = groups.abs().amax(1, keepdim=True)
            codes = ((groups / scales).unsqueeze(2) - levels).abs().argmin(2)
            weight.data = (levels[codes].float() * scales).view(weight.shape)
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=".*_proj", init_lora_weights=False)
    return inject_adapter_in_model(lora, model)


def make_batches(rows: int, length: int = LENGTH) -> list[Batch]:
    """Rows keep different numbers of targets, and one keeps none."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for step in range(STEPS):
        tokens = (torch.rand(rows, length + 1, generator=generator) ** 3 * VOCABULARY).long()
        kept = torch.randint(1, length + 1, (rows, 1), generator=generator)
        kept[step % rows] = 0
        targets = tokens[:, 1:].where(torch.arange(length) < kept, IGNORE)
        batches.append(Batch(tokens[:, :-1], targets))
    return batches


def make_conversations(rows: int) -> list[Batch]:
    """Packs several conversations in each row. Their first tokens are not trained on."""
    generator, places = torch.Generator().manual_seed(1), torch.arange(WIDE_LENGTH)
    batches = []
    for inputs, targets, _ in make_batches(rows, WIDE_LENGTH):
        assert targets is not None
        begins = torch.rand(inputs.shape, generator=generator) < 0.05
        positions = places - (places * begins).cummax(1).values
        batches.append(Batch(inputs, targets.where(positions > 3, IGNORE), positions))
    return batches


def _logits(model: Any, inputs: Tensor, positions: Tensor | None) -> Any:
    if positions is None:
        return model(inputs).logits
    distance = (places := torch.arange(inputs.shape[1])).unsqueeze(1) - places
    seen = (distance >= 0) & (distance <= positions.unsqueeze(2))
    return model(inputs, position_ids=positions, attention_mask=seen.unsqueeze(1)).logits


def rate(optimizer: str, is_wide: bool) -> float:
    return WIDE_RATE if is_wide and optimizer == "adamw" else RATES[optimizer]


def _optimizer(model: Any, name: str) -> Any:
    """8-bit moments are held against exact ones."""
    from transformers.optimization import Adafactor

    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if name == "sgd":
        return torch.optim.SGD(groups, RATES[name], MOMENTUM)
    if name == "adafactor":
        return Adafactor(groups, RATES[name], scale_parameter=False, relative_step=False)
    is_wide = model.config.hidden_size == _WIDE["hidden_size"]
    return torch.optim.AdamW(groups, rate(name, is_wide), BETAS)


def plain_loop(model: Any, batches: Sequence[Batch], optimizer_name: str) -> Curve:
    optimizer, curve = _optimizer(model, optimizer_name), []
    for inputs, targets, positions in batches:
        assert targets is not None
        loss = F.cross_entropy(_logits(model, inputs, positions).flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        curve.append((loss.item(), norm.item()))
    return curve


def fractus_weights(config: Config) -> dict[str, Tensor]:
    """Returns our initial weights, with the oscillators in phase and the experts stronger.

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


def fractus_loop(config: Config, batches: Sequence[Batch]) -> Curve:
    weights = {name: weight.requires_grad_() for name, weight in fractus_weights(config).items()}
    optimizer = torch.optim.SGD(weights.values(), RATES["sgd"], MOMENTUM)
    pairs: list[Any] = [batch[:2] for batch in batches]
    steps = fractus_direct.train(weights, config.model, pairs, optimizer, clip=CLIP)
    return [(loss, norm) for loss, _, norm in steps]
