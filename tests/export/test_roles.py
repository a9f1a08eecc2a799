"""Weights are decayed, orthogonalised and adapted by what the model does with them."""

import pytest
import torch
from torch import nn

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.custom.model import wrap
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.optim.groups import make_groups
from fsdp_trainer.transforms.adapters import add_adapters
from tests.export.helpers import SIZES, export, save, tensors_of, train


def _model(kind, **changes):
    return HFModel(HFConfig(config={"model_type": kind, **SIZES, **changes}))


def _roles(model):
    groups = make_groups(model, OptimConfig(name="muon", weight_decay=0.1))
    return {
        name.rpartition("0.")[2]: "muon"
        if g.block_matrices
        else "decay"
        if g.weight_decay
        else None
        for g in groups
        for name in g.names
    }


def test_weight_decay_spares_norms_with_two_dimensions(tmp_path):
    save(tmp_path / "base", "cohere", use_qk_norm=True)
    runs = [train(tmp_path, {"optim.weight_decay": rate}, f"run{rate}").out for rate in (0, 0.5)]
    off, on = (tensors_of(export(run)) for run in runs)
    assert all(torch.equal(off[name], on[name]) == ("norm" in name) for name in off)


@pytest.mark.parametrize(
    ("kind", "changes", "roles"),
    [
        (
            "mamba",
            {},
            {"mixer.A_log": None, "mixer.conv1d.weight": "decay", "mixer.dt_proj.weight": "muon"},
        ),
        (
            "gpt_oss",
            {"num_local_experts": 4},
            {
                "mlp.experts.down_proj_bias": None,
                "mlp.experts.down_proj": "muon",
                "mlp.router.weight": "muon",
            },
        ),
        ("gpt2", {}, {"attn.c_attn.weight": "muon", "transformer.wpe.weight": "decay"}),
        ("rwkv", {}, {"attention.time_mix_key": None, "attention.key.weight": "muon"}),
    ],
)
def test_roles(kind, changes, roles):
    model = _model(kind, **changes)
    assert _roles(model).items() >= roles.items()


class _Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.mix = (nn.Parameter(torch.ones(4, 4)) for _ in range(2))
        self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.used(torch.einsum("blh,gh->blg", x * self.gain[0], self.mix.tanh()))


def _adapted(model, **settings):
    add_adapters(model, AdapterConfig(kind="lora", **settings))
    return {name.split(".")[-4] for name, p in model.named_parameters() if p.requires_grad}


def test_a_users_module_is_sorted_by_role_too():
    module = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(_Mixer()), nn.Linear(4, 9))
    roles = _roles(wrap(module))
    assert (roles["gain"], roles["mix"]) == (None, "muon")
    assert _adapted(wrap(module)) == {"used"}


def test_default_adapters_avoid_layers_whose_weights_are_read_directly():
    """Mamba multiplies by dt_proj's weight itself, and its fused kernel takes two more."""
    assert _adapted(_model("mamba")) == {"in_proj"}
    assert _adapted(_model("mamba"), targets=["x_proj"]) == {"x_proj"}
    called = {"in_proj", "x_proj", "out_proj"}
    assert _adapted(_model("mamba"), targets=[f"mixer.{name}" for name in called]) == called
    with pytest.raises(UserError, match="never calls dt_proj"):
        _adapted(_model("mamba"), targets=["dt_proj"])


_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 8}, "chunks"),
        ("llama4_text", {"floor_scale": 9, "intermediate_size_mlp": 8}, "temperature"),
        ("llama", {"rope_parameters": {**_LONG, "original_max_position_embeddings": 8}}, "rotary"),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
                "max_position_embeddings": 8,
            },
            "rotary",
        ),
    ],
)
def test_isolation_is_refused_at_the_length_where_it_stops_being_exact(kind, changes, cause):
    model = _model(kind, **changes)
    model.check_isolation(8)
    with pytest.raises(UserError, match=f"seq_len=8 its .*{cause}"):
        model.check_isolation(9)
