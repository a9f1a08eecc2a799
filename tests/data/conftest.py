import pytest

from tests.data.helpers import shrink


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.files.RETRY_SECONDS", (0, 0, 0))
