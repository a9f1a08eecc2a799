"""Order, interruption and --against, with made-up runs in place of processes."""

import copy
import json

import pytest
import yaml

from fsdp_trainer.bench import launch, runners
from fsdp_trainer.bench.results import comparisons, measured, read_results
from fsdp_trainer.cli.main import main
from tests.bench.made_up import TINY, made_run


class Bench:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "out" / "mine.json"
        self.seconds, self.plain_loss, self.stop_at = 1.0, 4.0, None
        self.reference_seconds, self.reference_fails = 1.0, False
        self.write()

    def write(self, reference=None, **defaults):
        reference = reference or {"runner": "plain"}
        groups = {"a": {"cases": {"ours": {}, "plain": reference}}, "b": {"repeats": 1}}
        shared = {"set": TINY, "repeats": 2, "corpus_tokens": 10, **defaults}
        (self.folder / "mine.yaml").write_text(yaml.dump({"defaults": shared, "groups": groups}))

    def run(self, jobs):
        if len(self.ran) == self.stop_at:
            raise KeyboardInterrupt
        self.ran.append("+".join(job.case.runner for job in jobs))
        for job in jobs:
            ours, config = job.case.runner == "ours", job.case.config().model_dump(mode="json")
            seconds = [9, *[self.seconds if ours else self.reference_seconds] * 3]
            job.result = made_run(seconds, loss=4.0 if ours else self.plain_loss)
            job.result["config"] = config
            if not ours and self.reference_fails:
                job.result = {"status": "failed", "reason": "a rank crashed"}
                (job.folder / launch.LOG).write_text("Traceback")

    def __call__(self, *flags):
        self.ran = []
        return main(["bench", f"{self.folder}/mine.yaml", "--out", str(self.path.parent), *flags])

    def counts(self):
        cases = json.loads(self.path.read_text())["cases"]
        return {name: len(entry["runs"]) for name, entry in cases.items()}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    monkeypatch.setattr(launch, "run", made.run)
    return made


def test_cases_take_turns_and_an_interrupted_suite_carries_on(bench):
    bench.stop_at = 3
    assert (bench(), bench.ran) == (130, ["ours", "plain", "plain"])
    assert list(bench.path.parent.iterdir()) == [bench.path]
    bench.stop_at = None
    assert (bench(), bench.ran) == (0, ["ours", "ours"])
    assert bench.counts() == {"a/ours": 2, "a/plain": 2, "b/ours": 1}
    assert (bench(), len(bench.ran)) == (0, 5), "a finished suite is measured anew"


def test_runs_with_other_settings_are_not_carried_on(bench):
    bench.stop_at = 3
    bench()
    bench.write(steps=4)
    bench.stop_at = None
    assert (bench(), len(bench.ran)) == (0, 5)


def test_only_adds_to_the_results(bench, capsys):
    assert (bench("--only", "b"), bench.counts()) == (0, {"b/ours": 1})
    assert bench("--only", "*/pl*", "--repeats", "3") == 0
    assert bench.counts() == {"a/plain": 3, "b/ours": 1}
    assert bench("--only", "c") == 2
    bench.path.write_text(bench.path.read_text().replace('"cores": ', '"cores": 9'))
    assert bench("--only", "b") == 2
    assert "other hardware" in capsys.readouterr().err


def test_against_fails_on_a_regression_of_ours(bench, capsys):
    bench()
    assert bench("--against", str(bench.path)) == 0
    bench.seconds = 2.0
    assert bench("--against", str(bench.path.parent)) == 1
    said = capsys.readouterr().out
    assert "regression: a/ours: 50.0 tok/s, down from 100" in said
    assert "regression: a/plain" not in said
    bench.write(steps=4)
    assert (bench("--against", str(bench.path)), bench.ran) == (2, [])


def test_a_reference_with_another_first_loss_fails_the_suite(bench, capsys):
    bench.plain_loss = 4.1
    assert bench() == 1
    assert "its first loss is not that of a/plain" in capsys.readouterr().out


def test_cases_that_alternate_steps_run_again_together_if_one_failed(bench):
    bench.write(alternate="steps", repeats=1)
    bench.reference_fails, bench.stop_at = True, 1
    assert (bench(), bench.ran) == (130, ["ours+plain"])
    bench.reference_fails, bench.stop_at = False, None
    assert (bench(), bench.ran) == (0, ["ours+plain", "ours"])
    (pair,) = comparisons(measured(read_results(bench.path)))
    assert len(pair.ratios) == 3
    bench("--only", "a/ours")
    (pair,) = comparisons(measured(read_results(bench.path)))
    assert pair.interval is None, "steps that were measured apart are no pairs"


def test_stored_results_of_an_earlier_release_still_open(bench):
    bench.write(alternate="steps", repeats=1)
    bench.seconds = 1.25
    bench()
    results = json.loads(bench.path.read_text()) | {"version": 2}
    for entry in results["cases"].values():
        entry["spec"]["revision"] = None
    results["cases"]["a/abc"] = copy.deepcopy(results["cases"]["a/plain"])
    results["cases"]["a/abc"]["spec"] |= {"runner": "release", "revision": "abc"}
    bench.path.write_text(json.dumps(results))
    pairs = comparisons(measured(read_results(bench.path)))
    found = {(pair.subject.name, pair.base.name): pair.speed for pair in pairs}
    assert found == pytest.approx({("a/ours", "a/plain"): 0.8, ("a/ours", "a/abc"): 0.8})
    assert main(["report", str(bench.path), "--out", str(bench.folder / "report.html")]) == 0
    assert "fsdp-trainer at abc" in (bench.folder / "report.html").read_text()


def test_a_wheel_skips_the_references_and_says_why(bench, capsys, monkeypatch):
    monkeypatch.setattr(runners, "ROOT", bench.folder)
    assert bench() == 0
    assert "plain" not in bench.ran
    assert "a/plain: skipped: needs a clone of fsdp-trainer" in capsys.readouterr().out


def test_results_of_format_1_are_compared_with(bench, capsys):
    bench()
    results = json.loads(bench.path.read_text()) | {"version": 1}
    del results["environment"]["cpu_has_bf16"]
    for entry in results["cases"].values():
        del entry["spec"]["alternate"], entry["config"]["memory"]["host_cache_mib"]
    (bench.folder / "old.json").write_text(json.dumps(results))
    bench.seconds = 2.0
    assert bench("--against", str(bench.folder / "old.json")) == 1
    printed = capsys.readouterr()
    assert "down from 100" in printed.out and "other hardware" not in printed.err
