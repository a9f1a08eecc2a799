import re
from pathlib import Path

from benchmarks import make_docs
from fsdp_trainer.bench.suite import Case, suite_names
from fsdp_trainer.bench.tables import save_table


def test_the_benchmark_page_is_current(tmp_path):
    text = make_docs.PAGE.read_text(encoding="utf-8")
    fresh = make_docs.render(make_docs.RESULTS, tmp_path / make_docs.PAGE.name)
    assert text == fresh, "run make docs"
    for picture in re.findall(r"^!\[.*\]\((.*)\)$", text, re.MULTILINE):
        assert (make_docs.PAGE.parent / picture).exists()


def test_a_scripts_table_comes_with_its_method_and_hardware(tmp_path):
    rows = [["a|b", 1 / 3, float("nan")]]
    save_table(
        tmp_path / "t.json", title="Title", method="How.", columns=["x", "y", "z"], rows=rows
    )
    text = make_docs.render(tmp_path, tmp_path / "page.md")
    assert re.search(r"## Title\n\nHow\. Measured on .* CPU cores .* torch \d", text)
    assert "| a\\|b | 0.3333 | - |" in text


def test_a_shared_method_and_machine_are_described_once(tmp_path):
    for name in "ab":
        save_table(tmp_path / f"{name}.json", title=name, method="How.", columns=["x"], rows=[[1]])
    text = make_docs.render(tmp_path, tmp_path / "page.md")
    assert (text.count("How."), text.count("CPU cores"), text.count("commit")) == (1, 1, 2)


def test_the_manual_names_every_suite_and_field():
    text = Path(make_docs.PAGE.parent, "benchmarking.md").read_text(encoding="utf-8")
    assert [name for name in [*suite_names(), *Case.model_fields] if f"`{name}`" not in text] == []
