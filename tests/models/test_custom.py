"""The three sorts of module that the Python API takes."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fsdp_trainer
from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.common.structure import find_blocks
from fsdp_trainer.models.custom.model import copy_back, wrap
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.tensors import InMemory, named_buffers, named_parameters
from tests.models.common import (
    VOCAB,
    assert_same_gradients,
    filled,
    make_batch,
    plain_loss,
    reference,
)


class Bigram(nn.Module):
    def __init__(self, box=lambda logits: logits):
        super().__init__()
        self.box = box
        self.embed = nn.Embedding(VOCAB, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(8, VOCAB)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(8))
        self.register_buffer("gain", torch.rand(8), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) * self.gain + self.shift
        for layer in self.layers:
            x = x + layer(x)
        return self.box(self.head(x))


def _gpt():
    return GPT(GPTConfig(vocab_size=VOCAB, d_model=16, n_layers=3, n_heads=2))


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (Bigram, lambda model, batch: plain_loss(model(batch.inputs), batch.targets)),
        (
            lambda: Bigram(lambda logits: SimpleNamespace(logits=logits)),
            lambda model, batch: plain_loss(model(batch.inputs).logits, batch.targets),
        ),
        (
            lambda: reference("qwen3", num_hidden_layers=3),
            lambda model, batch: plain_loss(model(batch.inputs).logits, batch.targets),
        ),
        (lambda: filled(_gpt(), seed=5), lambda model, batch: model(batch).loss),
    ],
)
def test_a_copy_is_trained_and_its_weights_go_back(make, loss):
    module, batch = make(), make_batch()
    classes = [type(part) for part in module.modules()]
    model = wrap(module)
    assert all(p.is_meta for p in model.parameters()) and model.third_party
    assert model.vocab_size == VOCAB and len(model.blocks()) == 3
    assert_same_gradients(filled(model), model(batch).loss, module, loss(module, batch))
    assert model(Batch(batch.inputs, None)).logits.shape == (3, VOCAB)

    before = loss(module, batch)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert loss(module, batch) == before
    copy_back(module, InMemory({**named_parameters(model), **named_buffers(model)}))
    torch.testing.assert_close(loss(module, batch), model(batch).loss)
    assert loss(module, batch) < before
    assert classes == [type(part) for part in module.modules()]


def test_frozen_parameters_stay_frozen():
    module = Bigram()
    module.embed.requires_grad_(False)
    frozen = [name for name, p in named_parameters(wrap(module)).items() if not p.requires_grad]
    assert frozen == ["embed.weight"]


def test_a_language_model_on_meta_keeps_its_own_first_weights():
    with torch.device("meta"):
        module = _gpt()
    assert filled(wrap(module))(make_batch()).loss == filled(module)(make_batch()).loss


def test_layers_that_share_weights_are_not_blocks():
    module = Bigram()
    module.layers[2][0].weight = module.layers[0][0].weight
    assert find_blocks(module) == [module.layers[1]]


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(UserError, match="returned a tuple"):
        wrap(Bigram(lambda logits: (logits,)))
    with pytest.raises(UserError, match=r"returned \[1, 67\]"):
        wrap(Bigram(lambda logits: logits[:, -1]))
    with pytest.raises(UserError, match="meta device"):
        wrap(Bigram().to("meta"))
    with pytest.raises(UserError, match="trainable"):
        wrap(Bigram().requires_grad_(False))
    with pytest.raises(UserError, match="isolate_documents"):
        filled(wrap(Bigram()))(make_batch()._replace(positions=torch.arange(5).repeat(3, 2)))


@pytest.mark.parametrize("make", [Bigram, lambda: reference("qwen3")])
def test_the_python_api_takes_the_step_that_a_plain_loop_takes(tmp_path, make):
    ours = make()
    theirs, tokens = copy.deepcopy(ours), torch.arange(40) * 7 % VOCAB
    np.save(tmp_path / "tokens.npy", tokens.numpy().astype(np.uint16))
    plain_sgd = {"name": "sgd", "momentum": 0, "weight_decay": 0, "clip": 0, "warmup": 0}
    recipe = {
        "out": str(tmp_path / "run"),
        "device": "cpu",
        "precision": "fp32",
        "data": {"train": str(tmp_path / "tokens.npy"), "seq_len": 8, "shuffle": False},
        "train": {"steps": 1, "global_batch": 2},
        "optim": {**plain_sgd, "lr": 0.1, "schedule": "constant"},
        "eval": {"every": 0},
    }
    fsdp_trainer.train(recipe, model=ours)
    output = theirs(tokens[:16].view(2, 8))
    (plain_loss(getattr(output, "logits", output), tokens[1:17]) / 16).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
