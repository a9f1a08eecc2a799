import pytest

from fsdp_trainer import hardware
from tests.gpu.scale import TOY


@pytest.fixture(autouse=True)
def needs_a_card():
    if not TOY and not hardware.count_gpus():
        pytest.skip("needs a CUDA or ROCm card; GPU_TESTS=toy runs it at toy size on the CPU")
