"""What ZeRO must get right that no short run on a CPU would show."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fsdp_trainer.backends.zero import internals
from fsdp_trainer.runtime import hardware


def test_no_gather_can_be_running_while_zero3_writes_its_working_weights(monkeypatch):
    optimizer, card = Mock(fp16_groups=[[], []]), torch.device("cuda", 0)
    monkeypatch.setattr(hardware, "synchronize", optimizer.wait)
    internals.publish_masters(optimizer, card)
    names = [name for name, _, _ in optimizer.mock_calls]
    writes = [at for at, name in enumerate(names) if name.startswith("_reassign")]
    assert len(writes) == 2
    assert names[writes[0] - 1] == names[writes[-1] + 1] == "wait"
    optimizer.wait.assert_called_with(card)


@pytest.mark.parametrize("saved", range(9))
def test_the_loss_scale_grows_at_the_same_steps_after_a_resume(saved):
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    whole, resumed = (
        SimpleNamespace(loss_scaler=DynamicLossScaler(8.0, 4, 1, 1, False)) for _ in range(2)
    )
    for _ in range(saved):
        whole.loss_scaler.update_scale(False)
    internals.set_loss_scale(resumed, *internals.loss_scale(whole))
    for _ in range(6):
        whole.loss_scaler.update_scale(False)
        resumed.loss_scaler.update_scale(False)
        assert resumed.loss_scaler.cur_scale == whole.loss_scaler.cur_scale
