from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from fsdp_trainer import hardware
from fsdp_trainer.bench.tables import ROOT, save_table
from fsdp_trainer.reporting.document import Table, print_table
from fsdp_trainer.reporting.text import gib, rate
from tests.gpu.running import TOY, plan

COLUMNS = ("Run", "tok/s", "Predicted tok/s", "Peak memory", "Predicted peak")
METHOD = (
    "One run each under an allocator cap of 13.6 GiB, beside what plan predicts for its config. "
    "tok/s is the median of the steps after the warm-up."
)


@pytest.fixture(autouse=True)
def needs_a_card():
    if not TOY and not hardware.count_gpus():
        pytest.skip("needs a CUDA or ROCm card; GPU_TESTS=toy runs it at toy size on the CPU")


@pytest.fixture(scope="module")
def apart():
    """A run claims the card and caps its allocator, which the test process must not inherit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def rows(request):
    """Printed after a file's last test, and stored in runs/gpu/."""
    found, part = [], request.path.stem.removeprefix("test_")
    yield found
    if found:
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print()
            print_table(Table(COLUMNS, found))
    if found and not TOY:
        path, title = ROOT / "runs" / "gpu" / f"gpu-{part}.json", f"make gpu-{part}"
        save_table(path, title=title, method=METHOD, columns=COLUMNS, rows=found)


@pytest.fixture
def report(rows, tmp_path):
    """Adds a run to the table, and returns its plan if it is ours."""

    def add(label, run):
        answer = plan(run, tmp_path) if run.case.runner == "ours" else {}
        speeds = rate(run.speed), rate(answer.get("tok_per_s"))
        rows.append([label, *speeds, gib(run.peak_less_idle), gib(answer.get("device_peak_bytes"))])
        return answer

    return add
