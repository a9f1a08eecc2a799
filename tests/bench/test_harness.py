"""Order, interruption and --against, with made-up runs in place of processes."""

import json

import pytest
import yaml

from fsdp_trainer.bench import launch
from fsdp_trainer.cli.main import main
from tests.bench.made_up import TINY, made_run


class Bench:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "out" / "mine.json"
        self.seconds, self.plain_loss, self.stop_at = 1.0, 4.0, None
        self.write()

    def write(self, **defaults):
        groups = {"a": {"cases": {"ours": {}, "plain": {"runner": "plain"}}}, "b": {"repeats": 1}}
        shared = {"set": TINY, "repeats": 2, "corpus_tokens": 10, **defaults}
        (self.folder / "mine.yaml").write_text(yaml.dump({"defaults": shared, "groups": groups}))

    def run_once(self, case, config, folder, cap):
        if len(self.ran) == self.stop_at:
            raise KeyboardInterrupt
        self.ran.append(case.runner)
        loss = 4.0 if case.runner == "ours" else self.plain_loss
        return made_run([9, self.seconds], loss=loss) | {"config": config.model_dump(mode="json")}

    def __call__(self, *flags):
        self.ran = []
        return main(["bench", f"{self.folder}/mine.yaml", "--out", str(self.path.parent), *flags])

    def counts(self):
        cases = json.loads(self.path.read_text())["cases"]
        return {name: len(entry["runs"]) for name, entry in cases.items()}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    monkeypatch.setattr(launch, "run_once", made.run_once)
    return made


def test_cases_take_turns_and_an_interrupted_suite_carries_on(bench):
    bench.stop_at = 3
    assert (bench(), bench.ran) == (130, ["ours", "plain", "ours"])
    assert list(bench.path.parent.iterdir()) == [bench.path]
    bench.stop_at = None
    assert (bench(), bench.ran) == (0, ["plain", "ours"])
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
