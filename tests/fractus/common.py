"""Small Fractus models, real text for them, and a plain loop."""

import functools
from pydoc_data.topics import topics

import torch

from fsdp_trainer.contracts import Batch
from fsdp_trainer.research.fractus.config import FractusConfig
from fsdp_trainer.research.fractus.model import skeleton
from tests.weights import materialise

VOCABULARY = 97
SMALL = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "n_layers": 2,
    "n_heads": 2,
    "n_oscillators": 8,
    "coupling_rank": 4,
    "n_experts": 4,
    "expert_width": 24,
    "expert_rank": 8,
    "state_decay": 0.5,
}


def small(**changes):
    return FractusConfig(**SMALL | changes)


def build(config, weights=None):
    model = skeleton(config)
    materialise(model, weights or model.initial_weights(0))
    return model


@torch.no_grad()
def disturb(model, std=0.1):
    """Moves every gain, scale and bias off its initial 1 or 0, where a mistake would not show."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += std * torch.randn(parameter.shape, generator=generator)
    return model


@functools.cache
def english():
    """Printable ASCII, shifted to fit the original checkpoint's 97 tokens."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    return torch.tensor(list(text[:300_000])).sub(32).clamp(0, VOCABULARY - 1)


def lanes(steps, rows=4, length=32, *, held_out=False):
    text = english()[-30_000:] if held_out else english()[:-30_000]
    text = text[: len(text) // rows * rows].view(rows, -1)
    for start in range(0, steps * length, length):
        window = text[:, start : start + length + 1]
        yield Batch(window[:, :-1], window[:, 1:])


def train(model, batches, optimizer):
    """Yields each step's mean loss and routing metrics, with its gradients still in place."""
    carry = None
    for batch in batches:
        optimizer.zero_grad()
        output = model(batch, carry)
        loss, carry = output.loss / batch.targets.numel(), output.carry
        (loss + output.aux / len(batch.inputs)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield {"loss": loss.item(), **model.summarise(output.stats)}


def logits_of(model, tokens, carry=None):
    hidden, output = model.features(tokens, carry)
    return model.output_head(hidden), output


@torch.no_grad()
def leak(model):
    """The most that changing one token moves the logits of an earlier position."""
    tokens = next(lanes(1, rows=2, length=24)).inputs
    before, worst = logits_of(model, tokens)[0], 0.0
    for position in (1, 11, 23):
        changed = tokens.clone()
        changed[:, position] = (changed[:, position] + 7) % VOCABULARY
        moved = (logits_of(model, changed)[0] - before).abs()
        assert moved[:, position].max() > 1e-2
        worst = max(worst, moved[:, :position].max().item())
    return worst
