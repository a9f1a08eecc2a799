"""Our attention inside transformers' models, against those models on one document at a time."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_trainer.contracts import Batch
from fsdp_trainer.models.custom.model import wrap
from fsdp_trainer.models.hf import tuning
from tests.models.common import assert_same_gradients, filled, make_batch, plain_loss, reference

ROWS = [(7, 1, 8), (3, 13)]
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
MODELS = [
    ("qwen3", {}, True),
    ("qwen3", WINDOW, True),
    ("mixtral", {"sliding_window": 5}, True),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, True),
    ("gpt_neox", {}, True),
    ("gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}, False),
]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **kwargs or {})


def _packed():
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ROWS])
    return Batch(*make_batch(2, 16)[:2], positions)


@pytest.mark.parametrize(("kind", "changes", "fused"), MODELS)
def test_packed_documents_are_trained_as_if_each_stood_alone(kind, changes, fused):
    theirs, batch = reference(kind, **changes), _packed()
    ours = filled(wrap(reference(kind, **changes)))
    wanted = sum(
        plain_loss(theirs(inputs[None]).logits, targets[None])
        for row, lengths in enumerate(ROWS)
        for inputs, targets in zip(*(t[row].split(lengths) for t in batch[:2]), strict=True)
    )
    assert_same_gradients(ours, ours(batch).loss, theirs, wanted)
    with Operators() as seen:
        ours(batch)
    assert seen.names.count("fsdp_trainer::document_attention") == (2 if fused else 0)


@pytest.mark.parametrize(("kind", "changes", "fused"), MODELS)
def test_whole_rows(kind, changes, fused):
    theirs, batch = reference(kind, **changes), make_batch()
    ours = filled(wrap(reference(kind, **changes)))
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, ours(batch).loss, theirs, wanted)


@pytest.mark.parametrize("isolated", [False, True])
def test_no_value_is_read_on_the_host(isolated):
    model, batch = reference("qwen3", **WINDOW), _packed()
    tuning.tune(model)
    tuning.call(model, batch.inputs, batch.positions)
    with Operators() as seen:
        tuning.call(model, batch.inputs, batch.positions if isolated else None)
    assert not {"aten::_local_scalar_dense", "aten::is_nonzero"} & set(seen.names)


def test_a_tuned_model_still_generates_with_padding_and_a_cache():
    theirs, ours = (reference("qwen3", **WINDOW) for _ in range(2))
    tuning.tune(ours)
    inputs = make_batch().inputs
    mask = (torch.arange(inputs.shape[1]) >= torch.arange(3)[:, None]).long()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = (
        m.generate(inputs, attention_mask=mask, **options).logits for m in (ours, theirs)
    )
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
