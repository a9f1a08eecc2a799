"""The Hub refuses every request until its window of five minutes ends, on a made-up clock."""

from types import SimpleNamespace

import pytest

from fsdp_trainer.data import files, hub
from fsdp_trainer.data.files import RETRY_SECONDS

WINDOW = 300


@pytest.fixture
def slept(no_waiting, monkeypatch):
    slept = []
    monkeypatch.setattr(files, "RETRY_SECONDS", RETRY_SECONDS)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=slept.append))
    return slept


def limited(slept, says_how_long, answer):
    def ask(*_, **__):
        if (left := WINDOW - int(sum(slept))) <= 0:
            return answer
        refusal = OSError("429 Too Many Requests")
        headers = {"RateLimit": f'"api";r=0;t={left}'} if says_how_long else {}
        refusal.response = SimpleNamespace(status_code=429, headers=headers)
        raise FileNotFoundError("as the Hub's file system reports it") from refusal

    return ask


@pytest.mark.parametrize("says_how_long", [False, True])
def test_a_read_outlasts_the_window(slept, says_how_long):
    assert files.retrying("hf://datasets/a/b", limited(slept, says_how_long, b"text")) == b"text"
    assert (slept == [WINDOW]) == says_how_long


@pytest.mark.parametrize("says_how_long", [False, True])
def test_finding_a_data_set_outlasts_the_window(slept, says_how_long, monkeypatch):
    splits = {"train": ["hf://datasets/a/b/train.jsonl"]}
    head = limited(slept, says_how_long, SimpleNamespace(sha="a" * 40))
    builder = SimpleNamespace(config=SimpleNamespace(data_files=splits))
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", head)
    monkeypatch.setattr("datasets.load_dataset_builder", lambda *_, **__: builder)
    assert hub.splits_of("a/b", None, None, "data.train") == splits
    assert (slept == [WINDOW]) == says_how_long
