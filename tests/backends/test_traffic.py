"""What keeps a GPU's step short and safe, as far as a CPU can show it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_trainer import load_recipe
from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.backends.zero import backend as zero
from fsdp_trainer.distributed.world import World
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.training import builder, loop
from tests import runs
from tests.grids import grid
from tests.ranks import run_ranks


class Casts(TorchDispatchMode):
    """Counts the casts of one weight."""

    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and args[0].data_ptr() == self.address
        return op(*args, **(kwargs or {}))


def train_counting_casts(folder, name, *overrides):
    settings = ["precision=bf16", "train.micro_batch=1", "optim.name=sgd", f"out={folder / name}"]
    config = load_recipe(runs.tiny(folder / "ids.npy"), [*settings, *overrides])
    with builder.training(config) as run:
        run.final_save = False
        with Casts(run.backend.model.blocks()[0].mlp.up_proj.weight) as casts:
            loop.train(run)
        return casts.count / config.train.steps


def misaligned_weights(folder, backend):
    """Its blocks have a weight of two elements, which shifts the next in a flat buffer."""
    settings = [f"backend.name={backend}", "precision=bf16", "train.steps=2", "eval.every=0"]
    sizes = ["data.seq_len=8", "model.d_model=16", "model.expert_width=16", "model.expert_rank=8"]
    config = load_recipe("fractus-tiny", [*settings, *sizes, f"out={folder / backend}"])
    offsets = []
    with builder.training(config) as run:
        for block in run.backend.model.blocks():
            block.register_forward_pre_hook(
                lambda block, _: offsets.extend(p.data_ptr() % 16 for p in block.parameters())
            )
        loop.train(run)
    return sum(map(bool, offsets)), len(offsets)


def on_ranks(folder):
    return {
        "once": train_counting_casts(folder, "once"),
        "each": train_counting_casts(folder, "each", "recompute=full"),
        **{name: misaligned_weights(folder, name) for name in ("zero1", "zero2", "zero3")},
    }


@pytest.fixture(scope="module", params=grid([1, 2], [2]))
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    runs.write_tokens(folder / "ids.npy")
    return folder, run_ranks(on_ranks, request.param, folder)[0]


def test_ddp_casts_a_weight_once_a_step_and_gets_autocasts_numbers(results):
    folder, found = results
    assert found["once"] == 1 and found["each"] >= 6
    np.testing.assert_allclose(runs.curve(folder / "once"), runs.curve(folder / "each"), 2e-3)


class WideRouter(nn.Module):
    """Turns autocast off around a linear layer, as many routers do."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(runs.VOCABULARY, 8)
        self.router, self.head = nn.Linear(8, 8), nn.Linear(8, runs.VOCABULARY)

    def forward(self, ids):
        with torch.autocast("cpu", enabled=False):
            x = self.router(self.embedding(ids))
        return self.head(x)


def test_a_users_module_keeps_its_fp32_weights(tmp_path):
    data = runs.write_tokens(tmp_path / "ids.npy")
    for precision in ("bf16", "fp32"):
        torch.manual_seed(0)
        runs.train(data, tmp_path / precision, f"precision={precision}", model=WideRouter())
    np.testing.assert_allclose(runs.curve(tmp_path / "bf16"), runs.curve(tmp_path / "fp32"), 1e-2)


@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3"])
def test_zero_hands_blocks_aligned_weights(results, backend):
    misaligned, seen = results[1][backend]
    assert misaligned == 0 < seen


@pytest.mark.parametrize("backend", ["zero1", "zero2", "zero3"])
def test_zero_overlaps_communication_on_a_gpu_unless_told_not_to(backend):
    def overlaps(*overrides):
        config = load_recipe(runs.tiny("x"), [f"backend.name={backend}", *overrides])
        with hardware.simulate(CARDS["rtx4080"]):
            setup = Setup(config, World(hardware.CPU, 0, 2))
            settings = zero.zero_settings(builder.build_model(config), setup)
        return settings["zero_optimization"]["overlap_comm"]

    assert overlaps()
    assert not overlaps("backend.deepspeed.zero_optimization.overlap_comm=false")
