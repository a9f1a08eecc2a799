import json
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from fsdp_trainer.cli.main import main
from fsdp_trainer.reporting.document import Table, to_markdown

MARKUP = '<b>bold<b> *a* `b` $c^$ [d](e) | "f" &amp; _g_'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def make_run(folder, speed, peak, last_loss=2.0):
    folder.mkdir()
    shared = {"kind": "train", "peak_mem_bytes": peak, "expert_histogram": [1, 3]}
    records = [
        shared | {"step": 1, "tokens": 10, "loss": 5.0, "tok_per_s": 1},
        shared | {"step": 2, "tokens": 20, "loss": last_loss, "tok_per_s": speed},
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in records))
    (folder / "config.yaml").write_text(f"seed: 0\ntrain:\n  micro_batch: {speed}\n")
    return str(folder)


def test_runs_are_compared_on_one_self_contained_page(tmp_path):
    runs = make_run(tmp_path / "a", 100, 4 << 30), make_run(tmp_path / MARKUP, 150, 1 << 30, None)
    assert main(["report", *runs, "--out", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    assert {"1.50×", "0.25×", "nan", "train.micro_batch", "Experts", runs[1]} <= set(page.texts)
    assert "seed" not in page.texts
    assert not page.tags & {"b", "script", "link"}
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 2


def test_a_report_shows_rollbacks_blocks_and_time(tmp_path):
    def record(step, compute):
        norms = {"grad_norm/block_0": 1.0, "update_norm/block_0": None}
        times = {"time/data": 0.1, "time/compute": compute}
        return {"kind": "train", "step": step, "tokens": step, "loss": 1.0, **norms, **times}

    rollback = {"kind": "rollback", "step": 2, "onset": 7, "reason": MARKUP, "restored": 1}
    rollback |= {"skip_at": 4, "batches": 6, "dropped": [record(2, 9), record(8, 9)]}
    lines = [record(1, 50), rollback, record(2, 0.6), record(5, 0.2)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    outcome = "Went back to step 1, and skipped 6 batches at step 4."
    # Compute takes (0.6 + 3 * 0.2) / 4 s.
    assert {MARKUP, outcome, "Blocks", "400.0 ms", "25.0%", "75.0%"} <= set(page.texts)
    assert "b" not in page.tags and len(page.sources) == 2


def test_markdown_has_its_pictures_beside_it(tmp_path):
    assert main(["report", make_run(tmp_path / "a", 9, 1), "--out", str(tmp_path / "r.md")]) == 0
    page = Page(MarkdownIt().render((tmp_path / "r.md").read_text()))
    assert [(tmp_path / name).read_bytes()[1:4] for name in page.sources] == [b"PNG"] * 2


@pytest.mark.parametrize(("out", "theirs"), [("r.md", "r-2.png"), ("r.md",) * 2, ("r.html",) * 2])
def test_a_file_that_is_not_a_report_is_never_replaced(tmp_path, capsys, out, theirs):
    run, folder = make_run(tmp_path / "a", 9, 1), tmp_path / "docs"
    folder.mkdir()
    (folder / theirs).write_text("# Training report")
    assert main(["report", run, "--out", str(folder / out)]) == 2
    assert theirs in capsys.readouterr().err
    assert {p.name: p.read_text() for p in folder.iterdir()} == {theirs: "# Training report"}


def test_a_report_is_replaced_only_by_a_whole_one(tmp_path, monkeypatch):
    def full_disk(path, *_, **__):
        path.write_bytes(b"")
        raise OSError(28, "No space left on device")

    def report(run):
        status = main(["report", run, "--out", str(tmp_path / "docs/r.md")])
        return status, {path.name: path.read_bytes() for path in (tmp_path / "docs").iterdir()}

    first, second = make_run(tmp_path / "a", 9, 1), make_run(tmp_path / "b", 7, 1, 3.0)
    _, old = report(first)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_text", full_disk)
        assert report(second) == (2, old)
    status, new = report(second)
    assert status == 0 and new.keys() == old.keys() and new["r.png"] != old["r.png"]


@pytest.mark.parametrize("text", [MARKUP, "# a", "- a", "1. a", "12. a", "a\\", "max_grad_norm"])
def test_text_stays_text_in_markdown(text):
    page = Page(MarkdownIt().enable("table").render(to_markdown([text, Table(["x"], [[text]])])))
    assert page.texts.count(text) == 2
    assert page.tags == {"p", "table", "thead", "tbody", "tr", "th", "td"}


def test_mistakes_name_the_file(tmp_path, capsys):
    (tmp_path / "new.json").write_text('{"version": 99}')
    (tmp_path / "other.json").write_text("[]")
    for name, cause in {"new.json": "newer", "other.json": "not bench", "none": "neither"}.items():
        assert main(["report", str(tmp_path / name)]) == 2
        message = capsys.readouterr().err
        assert name in message and cause in message
    assert main(["report", make_run(tmp_path / "a", 1, 1), "--out", str(tmp_path / "r.pdf")]) == 2
    assert ".html or .md" in capsys.readouterr().err


@pytest.mark.parametrize("high", [0.5, 500])
def test_a_scale_of_norms_has_plain_numbers(high):
    from matplotlib.figure import Figure

    from fsdp_trainer.reporting.diagnosis import _norm_panel

    records = [{"step": 1, "grad_norm/block_0": 0.1}, {"step": 2, "grad_norm/block_0": high}]
    _norm_panel("", "grad_norm/", records, (figure := Figure()).subplots())
    figure.draw_without_rendering()
    labels = [text.get_text() for text in figure.axes[1].get_yticklabels(which="both")]
    assert len([float(text.replace("−", "-")) for text in labels if text]) > 2
