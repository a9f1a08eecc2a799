"""`backend.resident_blocks`, and mapped weights on their way to a GPU."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.check.compare import TOLERANCES, Variant
from fsdp_trainer.kernels import transfer
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder
from tests import runs
from tests.backends.test_streaming import EARLY, GPT, QWEN, as_on_a_gpu, compare, final_state
from tests.grids import chosen, grid
from tests.ranks import run_ranks

ONE, ALL = ({"name": "fsdp2", "offload": "all", "resident_blocks": n} for n in (1, 99))
CASES = {
    "accumulating": ("gpu", ONE, QWEN),
    "updating on the host": ("host", ONE, Variant("gpt", "adamw")),
    "on a cpu": ("cpu", ONE, GPT),
    "in backward": ("gpu", ONE, QWEN, *EARLY),
    "every block": ("host", ALL, QWEN),
}
ON_TWO = CASES | {"replicas": ("gpu", ONE | {"shard_size": 1}, QWEN)}
GRID = [*((1, case) for case in CASES), *((2, case) for case in ON_TWO)]
QUICK = [(1, "accumulating"), (1, "updating on the host"), (1, "in backward")]
RESIDENT = ("backend.offload=all", "backend.resident_blocks=1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resident")
    runs.write_tokens(folder / "tokens.npy")
    return folder


@pytest.fixture(scope="module")
def errors(request, folder):
    wanted = chosen(request, "ranks", "case")
    one, two = ({case: ON_TWO[case] for ranks, case in wanted if ranks == n} for n in (1, 2))
    return {2: two and run_ranks(compare, 2, folder, two)[0], 1: compare(folder, one)}


@pytest.mark.parametrize(("ranks", "case"), grid(GRID, QUICK))
def test_it_matches_plain_pytorch(errors, ranks, case):
    assert errors[ranks][case] < TOLERANCES["fp32"]


@pytest.mark.parametrize(
    ("update", "settings"),
    [("gpu", "optim.name=adamw8bit"), ("host", "optim.name=muon optim.grokfast=1")],
)
def test_both_parts_keep_every_bit_of_their_state(update, settings, folder, tmp_path):
    expected = final_state(folder, tmp_path / "plain", "backend.name=fsdp2", *settings.split())
    with as_on_a_gpu(update):
        found = final_state(folder, tmp_path / "resident", *RESIDENT, *settings.split())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_run_resumes_with_another_number_of_them(folder):
    data, lora = folder / "tokens.npy", ("adapter.kind=lora", "adapter.rank=2")
    with as_on_a_gpu("host"):
        runs.train(data, folder / "lora", *lora, *RESIDENT, "train.stop_after=2")
        runs.train(
            data, folder / "lora", *lora, *RESIDENT, "backend.resident_blocks=2", resume=True
        )
    runs.train(data, folder / "plain", *lora)
    np.testing.assert_allclose(runs.curve(folder / "lora"), runs.curve(folder / "plain"), 1e-4)


def test_zero_refuses_them():
    config = load_recipe("demo", [*RESIDENT, "backend.name=zero3"])
    with pytest.raises(UserError, match=r"backend.resident_blocks=1 .* backend.name=fsdp2"):
        builder.resolve_engine(config, 1, hardware.CPU)


class LateCopy:
    """Reads its sources as late as a GPU might."""

    def __init__(self, targets, sources, device):
        self.targets, self.left = targets, list(zip(targets, sources, strict=True))
        self.ended = SimpleNamespace(synchronize=self.wait)

    def wait(self):
        while self.left:
            torch.Tensor.copy_(*self.left.pop())
        return self.targets


@patch.object(transfer, "BackgroundCopy", LateCopy)
def test_a_staging_buffer_is_not_refilled_before_the_gpu_has_read_it():
    def block(n):
        return [
            torch.full((33 + n,), n, dtype=torch.uint8),
            torch.rand(5),
            torch.rand(7).bfloat16(),
        ]

    blocks = [block(n) for n in range(5)]
    staging = transfer.Staging([[odd, half] for odd, _, half in blocks], hardware.CPU)
    copies = [staging.prefetched(tensors) for tensors in blocks]
    buffers = {
        source.untyped_storage().data_ptr() for copy in copies[-2:] for _, source in copy.left
    }
    assert len(buffers) == 2 + 2  # Two of ours, and each block's pinned tensor as it is.
    torch.testing.assert_close([copy.wait() for copy in copies], blocks, rtol=0, atol=0)
