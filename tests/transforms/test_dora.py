"""DoRA's cached norms, against peft, which takes them in every call."""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.transforms import dora
from tests.models.common import assert_same_gradients, make_batch, plain_loss
from tests.models.test_adapters import _pair


def test_norms_are_taken_once_a_step_outside_compiled_code():
    graphs, batch = [], make_batch()
    ours, peft = _pair("qwen3", AdapterConfig(kind="dora", rank=4))
    theirs = peft.get_base_model()
    torch.compiler.reset()
    compiled = partial(torch.compile, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for block in ours.blocks():
        block.forward = compiled(partial(checkpoint, block.forward, use_reentrant=False))
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (ours, theirs)]
    for _step in range(3):
        ours.weights_changed()
        with patch.object(dora, "_row_norms", wraps=dora._row_norms) as norms:
            for _micro_batch in range(2):
                wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
                assert_same_gradients(ours, ours(batch).loss, theirs, wanted)
        assert norms.call_count == 2 * 7
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert len(graphs) == 2  # The first block's input needs no gradient.
