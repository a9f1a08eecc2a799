import pytest

from fsdp_trainer.bench.harness import check_cases
from fsdp_trainer.bench.suite import load_suite, suite_names
from fsdp_trainer.cli.main import main
from fsdp_trainer.runtime import hardware


@pytest.mark.parametrize("name", suite_names())
def test_a_packaged_suite_is_valid_and_compares_equal_work(name):
    suite = load_suite(name)
    check_cases(suite, list(suite.cases))
    for reference, case in suite.cases.items():
        if case.runner != "ours":
            theirs = case.config()
            ours = suite.cases[reference.rpartition("/")[0] + "/ours"].config()
            getattr(theirs.model, "config", {}).pop("experts_implementation", None)
            assert (theirs.model, theirs.data, theirs.optim) == (ours.model, ours.data, ours.optim)
            assert theirs.train.global_batch == ours.train.global_batch


def test_the_gpu_suite_is_fit_and_reference_under_the_cap():
    cases = load_suite("gpu").cases
    assert len(cases) == len(load_suite("fit").cases) + len(load_suite("reference").cases)
    assert {case.cap_gib for case in cases.values()} == {13.6}


def test_the_gpu_suite_skips_without_one(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(hardware, "count_gpus", lambda: 0)
    assert main(["bench", "gpu", "--out", str(tmp_path)]) == 0
    assert "needs a CUDA or ROCm card" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_case_adds_to_its_group_and_the_defaults(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: {steps: 7, set: {seed: 1, optim.lr: 1e-3, data.seq_len: 8}}\n"
        "groups: {g: {steps: 5, set: {seed: 2}, cases: {a: {set: {data.seq_len: 16}}, b: }}}"
    )
    configs = [case.config() for case in load_suite(str(tmp_path / "mine.yaml")).cases.values()]
    found = [(c.train.steps, c.seed, c.optim.lr, c.data.seq_len) for c in configs]
    assert found == [(6, 2, 1e-3, 16), (6, 2, 1e-3, 8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groups: {g: {repeat: 2}}", "Did you mean repeats?"),
        ("groups: {g: {set: {optim.lrr: 1}}}", "optim.lr"),
        ("groups: {g: {against: [other]}}", "other is not a case"),
        ("groups: {g: {cases: [a]}}", "`cases` maps names"),
        ("groups: {g: {set: [seed=1]}}", "are mappings"),
        ("groups: {g: {warmup: 0}}", "would time the start-up"),
        ("groups: {g: {runner: plain, set: {gradient.mode: mezo}}}", "gradient.mode=mezo"),
        ("groups: {g: {runner: plain, ranks: 3}}", "a multiple of ranks"),
        ("groups: {g: {}}", "model.vocab_size"),
        ("include: [mine.yaml]", "includes itself"),
        ("version: 2", "newer"),
        ("title: empty", "no cases"),
    ],
)
def test_a_mistake_in_a_suite_is_explained(text, message, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(text)
    assert main(["bench", str(tmp_path / "mine.yaml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
