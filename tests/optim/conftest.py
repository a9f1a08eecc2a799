import pytest

from fsdp_trainer.optim import pieces


@pytest.fixture
def small_pieces(monkeypatch):
    """So that tiny tensors are cut in several, unevenly."""
    monkeypatch.setattr(pieces, "CPU_PIECE", 2500)
