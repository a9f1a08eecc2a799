from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pydantic import ValidationError

from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.research.ternary.config import TernaryConfig
from fsdp_trainer.research.ternary.model import Ternary
from fsdp_trainer.research.ternary.packing import pack, unpack
from fsdp_trainer.research.ternary.quantise import ternarise
from fsdp_trainer.tensors import InMemory, read_whole
from tests.methods.harness import build, flat, relative_error, stage, take_grads, tokens
from tests.weights import materialise

ternary = partial(build, Ternary, TernaryConfig, gain=10, n_layers=4)


class Textbook(torch.nn.Linear):
    def forward(self, x):
        gamma = self.weight.abs().mean().clamp(min=1e-5)
        w = gamma * (self.weight / gamma).round().clamp(-1, 1)
        scale = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        x = x + ((x * scale).round() / scale - x).detach()
        return F.linear(x, self.weight + (w - self.weight).detach())


class Reference(GPT):
    """Four blocks, of which the two in the middle loop."""

    def __init__(self, config):
        super().__init__(config, partial(Textbook, bias=False))

    def run_blocks(self, x, *context):
        first, second, third, last = self.model.layers
        entry = x = first(x, *context)
        for again in range(self.config.loops[0]):
            x = third(second(x + entry if again else x, *context), *context)
        return last(x, *context)


def loss_and_grads(model, batch):
    loss = model(batch).loss
    loss.backward()
    return float(loss.detach()), flat(take_grads(model))


@pytest.mark.parametrize("loops", [1, 3])
def test_loss_and_gradients_match_the_textbook(loops):
    loss, grads = loss_and_grads(ternary(loops=loops), tokens())
    reference = build(Reference, TernaryConfig, gain=10, n_layers=4, loops=loops)
    expected_loss, expected_grads = loss_and_grads(reference, tokens())
    # A last bit can tip an activation to the next of its 255 levels.
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert relative_error(grads, expected_grads) < 3e-3


def test_the_loop_count_follows_its_schedule():
    model, calls = ternary(loops=[1, 3, 2]), []
    for index, block in enumerate(model.blocks()):
        block.register_forward_hook(lambda *_, index=index: calls.append(index))
    for step, loops in enumerate([1, 1, 3, 3, 2, 2]):
        model.begin_step(stage(progress=step / 6))
        calls.clear()
        model(tokens())
        assert calls == [0, *[1, 2] * loops, 3]


@pytest.mark.parametrize("documents", [False, True])
def test_extra_heads_predict_further_ahead(documents):
    model, batch = ternary(mtp_heads=2), tokens(documents=documents)
    hidden, means = model.features(batch), []
    for k, head in enumerate(model.mtp_heads, 1):
        logits = (hidden + head(hidden))[:, :-k] @ model.lm_head.weight.T
        losses = F.cross_entropy(logits.transpose(1, 2), batch.targets[:, k:], reduction="none")
        if documents:
            document = (batch.positions == 0).cumsum(1)
            losses = losses * (document[:, k:] == document[:, :-k])
        means.append(losses.mean())
    output = model(batch)
    torch.testing.assert_close(output.aux / len(hidden), 0.3 * sum(means) / 2)
    evaluated = model.eval()(batch)
    assert evaluated.aux is None
    assert evaluated.loss == output.loss


def test_codes_last_until_the_weights_change():
    model = ternary()
    before = model(tokens()).loss
    model.blocks()[1].mlp.up_proj.weight.detach().neg_()
    assert model(tokens()).loss == before
    model.weights_changed()
    assert model(tokens()).loss != before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_model_computes_the_same(dtype):
    model, loaded = ternary(d_ff=21), ternary(d_ff=21)
    export = model.export(InMemory(dict(model.named_parameters())), packed=True, dtype=dtype)
    tensors = dict(export.tensors)
    assert tensors["model.layers.0.mlp.up_proj.weight.codes"].nbytes == 21 * 16 // 4
    materialise(loaded, unpack(InMemory(tensors)))
    with torch.autocast("cpu", enabled=dtype != torch.float32):
        torch.testing.assert_close(loaded(tokens()).loss, model(tokens()).loss, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "weight",
    [
        torch.zeros(3, 5),
        torch.full((3, 5), -0.3),
        torch.eye(7) * 1e-4,
        torch.eye(100),
        torch.linspace(-1, 2, 99).view(9, 11),
    ],
)
def test_packing_keeps_codes_and_scale(weight):
    packed = InMemory(dict(pack(InMemory({"w": weight}), {"w"}, torch.float32)))
    got = ternarise(read_whole(unpack(packed), "w"))
    torch.testing.assert_close(got, ternarise(weight), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ternary_packing_version": torch.tensor([2])}, "Upgrade"),
        ({"w.codes": torch.full((4,), 255, dtype=torch.uint8)}, "damaged"),
        ({"w.codes": torch.zeros(3, dtype=torch.uint8)}, "damaged"),
        ({"w.gamma": torch.tensor([torch.nan])}, "damaged"),
        ({"w.shape": None}, "damaged"),
    ],
)
def test_a_newer_or_damaged_packing_is_refused(change, message):
    tensors = dict(pack(InMemory({"w": torch.eye(4)}), {"w"}, torch.float32)) | change
    with pytest.raises(UserError, match=message):
        read_whole(unpack(InMemory({k: v for k, v in tensors.items() if v is not None})), "w")


def test_a_model_with_nothing_to_loop_is_refused():
    with pytest.raises(ValidationError, match="use at most 1"):
        TernaryConfig(n_layers=4, outer_layers=2)


def test_the_recipe_has_227m_parameters():
    with torch.device("meta"):
        model = Ternary(load_recipe("ternary-227m").model)
    block = 4 * 640**2 + 3 * 640 * 1728 + 2 * 640
    assert sum(p.numel() for p in model.parameters()) == 200_073 * 640 + 20 * block + 640
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == 227
