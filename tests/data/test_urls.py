"""No value of a URL's query is stored or printed, unless it is known to be harmless."""

import io

import pytest

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.credentials import scrub_text

URL = "https://example.invalid/a.jsonl"


@pytest.mark.parametrize(
    "query", ["jwt=made.up", "download=true&t=made", "made", "made==", "a[0]=made", "dl=1;k=made"]
)
def test_an_unknown_value_is_refused_and_hidden(query):
    with pytest.raises(UserError, match="credential") as refusal:
        load_recipe("demo", {"data.train": f"{URL}?{query}"})
    assert "made" not in str(refusal.value) + scrub_text(f"{URL}?{query}: cannot be read.")


def test_a_query_is_hidden_without_its_host():
    said = scrub_text("retries exceeded with url: /a.jsonl?raw=1&id=made: no answer")
    assert said == "retries exceeded with url: /a.jsonl?raw=1&id=REDACTED: no answer"


@pytest.mark.parametrize(
    "text", [f"{URL}?download=true", f"{URL}?raw=1&ref=main: gone.", "shard_?.bin", "Why?x Is a=b?"]
)
def test_harmless_text_stays(text):
    assert load_recipe("demo", {"data.train": text}).data.train == scrub_text(text) == text


def test_prepare_neither_stores_nor_prints_a_query(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fsdp_trainer.data.files.open_raw", lambda _: io.BytesIO(b"some text"))
    urls = [f"memory://host/{name}.txt?sig=so/made" for name in ("train", "val")]
    assert main(["prepare", *urls, "--tokenizer", "bytes", "--out", str(tmp_path)]) == 0
    said = "".join(capsys.readouterr())
    assert "validation data: val.txt" in said
    assert "made" not in said + (tmp_path / "manifest.json").read_text()


def test_a_query_that_is_declared_public_stays():
    assert scrub_text(f"{URL}?id=7&token=made", True) == f"{URL}?id=7&token=REDACTED"
    keys = {"data.train": f"{URL}?id=7", "data.public_queries": True}
    assert load_recipe("demo", keys).data.train == f"{URL}?id=7"
    with pytest.raises(UserError, match="credential"):
        load_recipe("demo", {**keys, "data.train": f"{URL}?id=7&token=made"})
