"""Real processes: resident memory on ranks, --fit among ranks, and an allocator that refuses."""

import ctypes
import gc
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fsdp_trainer.cli.main import main
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop
from tests.planner.test_plan import SMALL, tensors_predicted
from tests.ranks import run_ranks
from tests.runs import SMALL_GPT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="reads and limits memory as on Linux"
)

WIDE = ["model.d_model=512", "model.n_layers=3", "data.seq_len=8", "train.micro_batch=1"]
BACKENDS = ("ddp", "fsdp2", "zero2", "zero3")
# 16 rows of these need about 200 MiB of activations, and the process 115 MiB.
LONG = f"{SMALL_GPT} device=cpu precision=fp32 eval.every=0 train.steps=1 model.n_layers=2"
PLAIN = f"{LONG} data.seq_len=256 train.global_batch=16 backend.name=ddp recompute=none"


def configure(backend, *overrides):
    return load_recipe(SMALL_GPT, [*SMALL, *WIDE, f"backend.name={backend}", *overrides])


def growth(config):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    idle = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    with builder.training(config) as run:
        run.final_save = False
        loop.train(run)
    return hardware.peak_resident_bytes() - idle


def on_ranks(folder):
    hardware.matmul_ceiling = lambda *_: 1.0
    # It pages in the code for large products, which would otherwise count as growth.
    assert main(["train", *PLAIN.split(), "train.micro_batch=4", f"out={folder}/first"]) == 0
    peaks = {}
    for backend in BACKENDS:
        # A tiny run first, which imports the engine and pages its code in.
        growth(
            configure(backend, "model.d_model=8", "model.n_layers=1", f"out={folder}/{backend}0")
        )
        peaks[backend] = growth(configure(backend, f"out={folder}/{backend}"))
    return peaks


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    with pytest.MonkeyPatch.context() as patch:
        # Tensors this small would stay in the heap, as a full-size model's do not.
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        return run_ranks(on_ranks, 2, str(folder), fresh=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_plan_matches_resident_memory_on_two_ranks(backend, launch, apart):
    real = max(peaks[backend] for peaks in launch)
    predicted = apart(tensors_predicted, configure(backend), 2).device_peak
    assert predicted == pytest.approx(real, rel=0.1)


@pytest.mark.slow
def test_ranks_train_with_the_settings_that_fit(tmp_path):
    assert run_ranks(
        main, 2, ["train", *PLAIN.split(), f"out={tmp_path}/fit", "--fit", "190MB"]
    ) == [0, 0]
    config = load_recipe(tmp_path / "fit")
    assert 1 < config.train.micro_batch < 8
    assert (config.train.global_batch, config.recompute, config.precision) == (16, "none", "fp32")
    assert list((tmp_path / "fit" / "checkpoints").iterdir())


LIMITED = """
import resource, sys, psutil
import fsdp_trainer.api
from fsdp_trainer.cli.main import main
limit = psutil.Process().memory_info().data + (700 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_running_out_of_memory_gives_the_plan_and_a_setting(tmp_path):
    rows = ["data.seq_len=64", "train.global_batch=4096", "train.micro_batch=4096"]
    command = [sys.executable, "-c", LIMITED, "train", *LONG.split(), *rows, f"out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    message = done.stderr[done.stderr.index("error: Out of memory") :]
    assert len(message.splitlines()) == 3
    assert "Try train.micro_batch=2048" in message
    activations = float(re.search(r"activations ([\d.]+)", message)[1])
    # Each block keeps at least its gate, its up and their product.
    assert activations * 2**30 > 2 * 3 * 4096 * 64 * 344 * 4
