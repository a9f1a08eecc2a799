"""Real worker processes. No timing is asserted."""

import json
import subprocess
import sys

import psutil
import pytest
import yaml

from fsdp_trainer.bench import launch
from fsdp_trainer.bench.results import comparisons, measured, read_results
from fsdp_trainer.bench.worker import WAITING
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.schema import Config
from tests.bench.made_up import TINY


def workers(parent):
    return [child for child in parent.children() if "fsdp_trainer.bench.worker" in child.cmdline()]


def suite(folder, **cases):
    groups = {"g": {"set": TINY | {"device": "cpu"}, "corpus_tokens": 10, "cases": cases}}
    (folder / "mine.yaml").write_text(yaml.dump({"groups": groups}, sort_keys=False))
    return ["bench", str(folder / "mine.yaml"), "--out", str(folder / "out")]


@pytest.mark.slow
def test_the_smoke_suite_and_its_report(tmp_path):
    assert main(["bench", "smoke", "--out", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["smoke.json"]
    results = read_results(tmp_path / "smoke.json")
    assert results["environment"]["versions"]["torch"]
    cases = measured(results)
    for name, one in cases.items():
        assert one.losses == pytest.approx(cases["gpt/plain"].losses, rel=1e-4)
        assert len(one.rates) == 2
        assert 0 < one.peak_less_idle < one.peak
        assert len(one.runs[0]["memory"]) == results["cases"][name]["world_size"]
    assert Config(**cases["gpt/fsdp2"].config).backend.name == "fsdp2"
    assert str(tmp_path) not in json.dumps(results)

    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 2 and "<td>plain</td>" in page


@pytest.mark.slow
def test_two_cases_take_turns(tmp_path, monkeypatch):
    turns, give_turn = [], launch.Launch.give_turn

    def watched(job):
        assert all(other.result or (other.folder / WAITING).exists() for other in turns)
        turns.append(job)
        give_turn(job)

    monkeypatch.setattr(launch.Launch, "give_turn", watched)
    monkeypatch.chdir(tmp_path)  # The references are found from any folder.
    ours = {"alternate": "steps"}
    main(suite(tmp_path, ours=ours, plain=ours | {"runner": "plain"}))
    assert "".join(job.case.runner[0] for job in turns) == "oppooppo"
    (pair,) = comparisons(measured(read_results(tmp_path / "out" / "mine.json")))
    assert len(pair.ratios) == 3
    assert pair.subject.losses == pytest.approx(pair.base.losses, rel=1e-4)


@pytest.mark.slow
def test_running_out_of_memory_is_a_result(tmp_path):
    huge = {"data": "text", "set": {"model.vocab_size": 2**24, "model.d_model": 2**20}}
    assert main(suite(tmp_path, capped={"cap_gib": 0.02, "ranks": 2}, huge=huge)) == 0
    cases = measured(read_results(tmp_path / "out" / "mine.json"))
    assert [one.status for one in cases.values()] == ["out of memory"] * 2
    assert not workers(psutil.Process())


def test_a_failure_is_recorded_with_its_cause_and_the_suite_goes_on(tmp_path):
    missing = {"data": "recipe", "set": {"data.train": str(tmp_path / "gone.npy")}}
    assert main(suite(tmp_path, slow={"timeout_s": 0.01}, missing=missing)) == 1
    slow, missing = measured(read_results(tmp_path / "out" / "mine.json")).values()
    assert "timeout_s" in slow.reason and "gone.npy" in missing.reason


@pytest.mark.slow
def test_workers_end_when_the_harness_is_killed(tmp_path):
    command = [sys.executable, "-m", "fsdp_trainer", *suite(tmp_path, long={"steps": 20_000})]
    harness = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while not (found := workers(harness)):
        assert not psutil.wait_procs([harness], 0.1)[0]
    harness.kill()
    harness.wait()
    for _ in range(1200):
        if psutil.wait_procs(found, 0.1)[0] or found[0].status() == psutil.STATUS_ZOMBIE:
            break
    else:
        found[0].kill()
        pytest.fail("the worker outlived its harness")
    assert not list(tmp_path.rglob("0.json"))
