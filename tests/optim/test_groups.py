import pytest
import torch

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.optim import make_groups


@pytest.fixture
def model():
    with torch.device("meta"):
        return GPT(GPTConfig(vocab_size=9, d_model=8, n_layers=3, n_heads=2, tie_embeddings=False))


def by_name(model, **settings):
    groups = make_groups(model, OptimConfig(**settings))
    names = [name for group in groups for name in group.names]
    assert sorted(names) == sorted(n for n, p in model.named_parameters() if p.requires_grad)
    return {name: group for group in groups for name in group.names}


def test_norms_are_not_decayed(model):
    groups = by_name(model, weight_decay=0.1)
    assert len(set(groups.values())) == 2
    for name, group in groups.items():
        assert group.weight_decay == (0 if "norm" in name else 0.1)


def test_muon_takes_only_the_matrices_in_blocks(model):
    for name, group in by_name(model, name="muon").items():
        assert group.block_matrices == ("_proj" in name)


def test_rates_decay_from_the_top(model):
    scales = {"embed": 0.125, "layers.0": 0.25, "layers.1": 0.5}
    for name, group in by_name(model, layer_decay=0.5).items():
        assert group.lr_scale == next((s for part, s in scales.items() if part in name), 1.0)


def test_frozen_weights_are_left_out(model):
    model.model.embed_tokens.requires_grad_(False)
    assert "model.embed_tokens.weight" not in by_name(model)


def test_a_tied_embedding_has_the_lowest_rate_and_thaws_with_the_head(model):
    name = "model.embed_tokens.weight"
    assert by_name(model, layer_decay=0.5)[name].depth == 3
    model.lm_head.weight = model.model.embed_tokens.weight
    group = by_name(model, layer_decay=0.5)[name]
    assert (group.depth, group.lr_scale) == (0, 0.125)
