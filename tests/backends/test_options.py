"""Recomputation, compilation, 16 bits on more ranks, and stepping inside the backward pass."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from fsdp_trainer import UserError
from fsdp_trainer.check.compare import Comparison, Variant
from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed.world import connect
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks

ON_TWO = {
    **{
        f"{backend} recompute={mode}": ({"name": backend}, model, f"recompute={mode}")
        for backend in runs.BACKENDS
        for mode, model in (("selective", "gpt"), ("full", "qwen3"))
    },
    **{f"{b} compiled": ({"name": b}, "gpt", "compile=true") for b in runs.BACKENDS},
    "zero3 with torch's Adam": (
        {"name": "zero3", "offload": "all"},
        "gpt",
        "backend.cpu_adam=false",
    ),
    "zero3 releasing every weight": (
        {"name": "zero3"},
        "qwen3",
        'backend.deepspeed={"zero_optimization": {"stage3_param_persistence_threshold": 0, '
        '"reduce_bucket_size": 1000, "sub_group_size": 3000}}',
    ),
    "zero2 with small buckets": (
        {"name": "zero2"},
        "qwen3",
        'backend.deepspeed={"zero_optimization": {"reduce_bucket_size": 1000}}',
    ),
}
QUICK = [
    *(f"{backend} recompute=selective" for backend in ("ddp", "zero2")),
    *(f"{backend} recompute=full" for backend in ("fsdp2", "zero1", "zero3")),
    "zero3 with torch's Adam",
    "zero3 releasing every weight",
    "zero2 with small buckets",
]
EARLY = ("optim.clip=0", "train.micro_batch=5")


def _errors(folder, cases):
    comparison = Comparison(connect(Config()), folder)
    return {
        name: comparison.error(backend, Variant(model, "adamw"), overrides)
        for name, (backend, model, *overrides) in cases.items()
    }


def _on_two(folder, data, names):
    runs.train(data, folder / "early", *EARLY, "optim.in_backward=true", "backend.name=fsdp2")
    errors = _errors(folder, {name: ON_TWO[name] for name in names})
    with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        errors |= _errors(folder, {"traced": ON_TWO["fsdp2 compiled"]})
    return errors


@pytest.fixture(scope="module")
def two(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    data = runs.write_tokens(folder / "tokens.npy")
    return folder, data, run_ranks(_on_two, 2, folder, data, chosen(request, "case"))[0]


@pytest.mark.parametrize("case", grid(ON_TWO, QUICK))
def test_option_matches_plain_pytorch(two, case):
    assert two[2][case] < 1e-4


def test_traced_blocks_match_plain_pytorch_before_code_is_generated(two):
    assert two[2]["traced"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("reshard", grid([True, False], [True]))
def test_hybrid_sharding_on_two_groups_of_two(tmp_path, reshard):
    cases = {reshard: ({"shard_size": 2, "reshard": reshard}, "gpt")}
    assert max(run_ranks(_errors, 4, tmp_path, cases)[0].values()) < 1e-4


def test_stepping_in_the_backward_pass_changes_no_number(two):
    folder, data, _ = two
    runs.train(data, folder / "usual", *EARLY)
    runs.train(data, folder / "alone", *EARLY, "optim.in_backward=true")
    for name in ("alone", "early"):
        np.testing.assert_allclose(runs.curve(folder / name), runs.curve(folder / "usual"), 1e-4)


def test_a_bad_gradient_in_the_backward_pass_stops_without_saving(two, tmp_path):
    huge = ("optim.name=sgd", "optim.lr=1e30", "log.every=0", "checkpoint.every=1")
    with pytest.raises(UserError, match="in_backward had already applied it"):
        runs.train(two[1], tmp_path, *EARLY, "optim.in_backward=true", *huge)
    assert runs.saved_steps(tmp_path) == []  # Already the first update ruins the weights.
