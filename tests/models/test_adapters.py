"""LoRA and DoRA in one process, against peft on transformers' own model."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import InMemory, named_parameters, replace_parameters
from fsdp_trainer.transforms.adapters import adapter_weights, add_adapters, merged
from tests.models.common import (
    VOCAB,
    assert_same_gradients,
    filled,
    make_batch,
    open_export,
    plain_loss,
    reference,
    save_export,
    tiny_config,
    with_peft,
)
from tests.weights import materialise

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def _adapted(model, config, base):
    add_adapters(model, config)
    assert all(p.is_meta for p in model.parameters())
    materialise(model, adapter_weights(model, config, base, 0))
    return model


def _pair(kind, config, **changes):
    theirs = reference(kind, **changes)
    ours = HFModel(HFConfig(config=tiny_config(kind, **changes)))
    _adapted(ours, config, InMemory(named_parameters(theirs)))
    return ours, with_peft(theirs, config, named_parameters(ours))


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_training_and_merging_match_peft(tmp_path, kind, method, dropout):
    config, batch = AdapterConfig(kind=method, rank=4, alpha=6, dropout=dropout), make_batch()
    ours, peft = _pair(kind, config)
    theirs = peft.get_base_model()
    optimizers = [torch.optim.SGD(model.train().parameters(), 0.01) for model in (ours, theirs)]
    for step in range(3):
        torch.manual_seed(step)
        loss = ours(batch).loss
        torch.manual_seed(step)
        wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
        assert_same_gradients(ours, loss, theirs, wanted)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    weights = merged(ours, config, InMemory(named_parameters(ours)))
    exported = open_export(save_export(ours.export(weights), tmp_path / "out"))
    logits = theirs.eval()(batch.inputs).logits
    torch.testing.assert_close(exported(batch.inputs).logits, logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(exported.state_dict(), peft.merge_and_unload().state_dict())


@pytest.mark.parametrize("method", ["lora", "dora"])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_bf16_base_tracks_fp32(method, autocast):
    config, batch = AdapterConfig(kind=method, rank=4, alpha=6), make_batch()
    ours, peft = _pair("qwen3", config, initializer_range=0.02)
    replace_parameters(ours, lambda p: p if p.requires_grad and autocast else p.bfloat16())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = ours(batch).loss
    wanted = plain_loss(peft(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, loss, peft.get_base_model(), wanted, tolerance=0.05)


def test_recomputed_dora_blocks_compile_to_one_graph():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, batch = [], make_batch()
    ours, peft = _pair("qwen3", AdapterConfig(kind="dora", rank=4), num_hidden_layers=3)
    for block in ours.blocks()[1:]:  # The first one's input needs no gradient, so it differs.
        recomputed = partial(checkpoint, block.forward, use_reentrant=False)
        block.forward = torch.compile(recomputed, backend=backend, fullgraph=True)
    wanted = plain_loss(peft(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, ours(batch).loss, peft.get_base_model(), wanted)
    assert len(graphs) == 1


def _gpt():
    with torch.device("meta"):
        return GPT(GPTConfig(vocab_size=VOCAB, d_model=32, n_layers=2, n_heads=4))


@pytest.mark.parametrize("method", ["lora", "dora"])
def test_chosen_layers_of_a_gpt_start_unchanged_and_merge(method):
    config = AdapterConfig(kind=method, rank=16, targets=("q_proj", "mlp.down_proj"))
    plain, batch = filled(_gpt()), Batch(make_batch().inputs, None)
    ours = _adapted(_gpt(), config, plain.initial_weights(0))
    trained = {name: p for name, p in named_parameters(ours).items() if p.requires_grad}
    assert len(trained) == 2 * 2 * (3 if method == "dora" else 2)
    first = trained["model.layers.0.self_attn.q_proj.lora_A.default.weight"]
    assert first.abs().max().item() == pytest.approx(32**-0.5, rel=0.03)
    torch.testing.assert_close(ours(batch).logits, plain(batch).logits)

    for value in trained.values():
        value.data += 0.01 * torch.randn_like(value)
    weights = merged(_gpt(), config, InMemory(named_parameters(ours)))
    assert weights.shapes.keys() == named_parameters(plain).keys()
    materialise(plain, weights)
    torch.testing.assert_close(ours(batch).logits, plain(batch).logits)


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(UserError, match="named query. There are: down_proj, gate_proj"):
        add_adapters(_gpt(), AdapterConfig(kind="lora", targets=("q_proj", "query")))
