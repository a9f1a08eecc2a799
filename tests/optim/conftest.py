import pytest

from fsdp_trainer.optim import muon
from fsdp_trainer.runtime import hardware
from tests.kernels.forms import changed_spec, form  # noqa: F401


@pytest.fixture
def small_pieces(monkeypatch):
    """So that tiny tensors are cut in several, unevenly."""
    monkeypatch.setattr(muon, "STACK_ELEMENTS", 2500)
    with changed_spec(piece=2500):
        yield


@pytest.fixture(params=[True, False], ids=["cpu_with_bf16", "cpu_without_bf16"])
def either_cpu(request, monkeypatch):
    """Both kinds of CPU on either: torch emulates bf16 where the instructions are missing."""
    monkeypatch.setattr(hardware, "has_bf16", lambda device: request.param)
