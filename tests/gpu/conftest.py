"""Each part stores its table in the folder $RESULTS, whenever a row changes."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from fsdp_trainer.bench.tables import ROOT, save_table
from fsdp_trainer.check.measure import planned
from fsdp_trainer.reporting.document import Table, print_table
from fsdp_trainer.reporting.text import gib, rate
from fsdp_trainer.runtime import hardware
from tests.gpu.running import TOY

RESULTS = Path(os.environ.get("RESULTS") or ROOT / "runs" / ("gpu-toy" if TOY else "gpu"))
COLUMNS = ("Test or run", "Result", "tok/s", "Predicted tok/s", "Peak memory", "Predicted peak")
METHOD = (
    "One run each under an allocator cap of 13.6 GiB, beside what plan predicts for its config. "
    "tok/s is the median of the steps after the warm-up."
) + " A rehearsal at toy size on a CPU." * TOY


class Part:
    def __init__(self, path, tests):
        self.name = "gpu-" + path.stem.removeprefix("test_").replace("_", "-")
        self.outcomes = dict.fromkeys(tests, "not finished")
        self.runs, self.failures = [], {}

    def rows(self):
        tests = [[name, outcome, "", "", "", ""] for name, outcome in self.outcomes.items()]
        return tests + self.runs

    def store(self):
        table = {"title": f"make {self.name}", "method": METHOD, "columns": COLUMNS}
        save_table(RESULTS / f"{self.name}.json", **table, rows=self.rows(), data=self.failures)


@pytest.fixture(scope="module", autouse=True)
def part(request):
    if not TOY and not hardware.count_gpus():
        pytest.skip("needs a CUDA or ROCm card; GPU_TESTS=toy runs it at toy size on the CPU")
    tests = [item.name for item in request.session.items if item.path == request.path]
    (own := Part(request.path, tests)).store()
    with pytest.MonkeyPatch.context() as patch:
        if not TOY:
            patch.delenv("OMP_NUM_THREADS")  # The host fills and updates full-size weights.
        yield own
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print()
        print_table(Table(COLUMNS, own.rows()).compact())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (own := (item.funcargs or {}).get("part")) and (call.when == "call" or not report.passed):
        cause = "" if report.passed else ": " + str(call.excinfo.value).partition("\n")[0][:200]
        own.outcomes[item.name] = f"{report.outcome} after {call.duration:.0f} s{cause}"
        if report.failed:
            own.failures[item.name] = report.longreprtext
        own.store()
    return report


@pytest.fixture
def log(part):
    return RESULTS / f"{part.name}.txt"


@pytest.fixture(scope="module")
def apart():
    """A run claims the card and caps its allocator, which the test process must not inherit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def report(part, tmp_path):
    """Adds a run to the table, and returns its plan if it is ours."""

    def add(label, run):
        row = [label, "measured", rate(run.speed), "", gib(run.peak_less_idle), ""]
        part.runs.append(row)
        part.store()
        answer = planned(run, tmp_path) if run.case.runner == "ours" else {}
        row[3], row[5] = rate(answer.get("tok_per_s")), gib(answer.get("device_peak_bytes"))
        return answer

    return add
