"""HFModel's forward pass, against transformers' own."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.custom.model import wrap
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.tensors import InMemory, named_buffers, named_parameters, replace_parameters
from tests.models.common import (
    TINY,
    VOCAB,
    assert_same_gradients,
    filled,
    load,
    make_batch,
    open_export,
    plain_loss,
    reference,
    save_export,
    tiny_config,
)


@pytest.mark.parametrize("kind", TINY)
def test_loads_trains_and_exports_as_transformers_does(kind, tmp_path):
    from safetensors.torch import load_file

    theirs, batch = reference(kind), make_batch()
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path)
    assert len(ours.blocks()) == 2 and ours.vocab_size == VOCAB
    assert ours.max_length == (32 if kind == "gpt2" else None)
    logits = theirs(batch.inputs).logits
    assert_same_gradients(ours, ours(batch).loss, theirs, plain_loss(logits, batch.targets))
    torch.testing.assert_close(ours(Batch(batch.inputs, None)).logits, logits[:, -1])

    rebuilt = HFModel(HFConfig(config=ours.describe(), pretrained=False))
    assert rebuilt.describe() == ours.describe()
    weights = InMemory({**named_parameters(ours), **named_buffers(ours)})
    out = save_export(rebuilt.export(weights), tmp_path / "out")
    torch.testing.assert_close(open_export(out)(batch.inputs).logits, logits)
    files = (load_file(folder / "model.safetensors") for folder in (out, tmp_path))
    torch.testing.assert_close(*files, check_dtype=False)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "mixtral"])
@pytest.mark.parametrize("pure", [False, True])
def test_bf16_tracks_fp32(kind, pure):
    # Every expert is used, so that rounding cannot change the routing.
    changes = {"num_local_experts": 2} if kind == "mixtral" else {}
    theirs, batch = reference(kind, initializer_range=0.02, **changes), make_batch()
    ours = filled(wrap(theirs))
    if pure:
        replace_parameters(ours, lambda old: old.bfloat16())
    with torch.autocast("cpu", torch.bfloat16, enabled=not pure):
        loss = ours(batch).loss
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, loss, theirs, wanted, tolerance=0.04)


def _learned_temperature(model):
    model.temperature = nn.Parameter(torch.tensor(2.0))
    return lambda logits: logits * model.temperature


@pytest.mark.parametrize(
    "make",
    [
        lambda model: lambda logits: logits.clamp(-1, 1),
        lambda model: lambda logits: logits + torch.arange(VOCAB),
        lambda model: lambda logits: logits[..., :-1].repeat(1, 1, 2),
        lambda model: lambda logits: logits * torch.ones(10, 1),
        _learned_temperature,
    ],
)
def test_an_unknown_head_is_refused_and_the_remedy_works(make):
    def alter(model, args, output):
        output.logits = change(output.logits)

    theirs, batch = reference("llama"), make_batch()
    change = make(theirs)
    theirs.register_forward_hook(alter)
    with pytest.raises(UserError, match="model.fused_loss=false"):
        filled(wrap(theirs))(batch)
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
    torch.testing.assert_close(filled(wrap(theirs, fused_loss=False))(batch).loss, wanted)


def test_the_head_is_called_once_and_returns_the_loss():
    """Sharded backends gather its weight for that call, and hook what it returns."""
    model, outputs = filled(wrap(reference("granite"))), []
    model.wrapped.lm_head.register_forward_hook(lambda module, args, out: outputs.append(out))
    loss = model(make_batch()).loss
    assert len(outputs) == 1 and outputs[0] is loss


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "gemma2", "mixtral"])
def test_positions_keep_documents_apart(kind):
    theirs, batch = reference(kind), make_batch(rows=2)
    ours, cuts = filled(wrap(theirs)), (4, 7)
    positions = torch.stack([torch.cat((torch.arange(c), torch.arange(10 - c))) for c in cuts])
    wanted = sum(
        plain_loss(theirs(batch.inputs[row, None, part]).logits, batch.targets[row, None, part])
        for row, cut in enumerate(cuts)
        for part in (slice(cut), slice(cut, None))
    )
    assert_same_gradients(ours, ours(batch._replace(positions=positions)).loss, theirs, wanted)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (tiny_config("mamba"), "takes no positions"),
        (tiny_config("bloom"), "takes no positions"),
        (tiny_config("llama", model_type="lfm2", layer_types=["conv"] * 2), "still reach"),
        (
            tiny_config("gpt_neox", model_type="roberta", is_decoder=True, pad_token_id=0),
            "from 0|still reach",  # In transformers 5.17 it has both faults.
        ),
    ],
)
def test_positions_are_refused_where_documents_would_leak(config, cause):
    model = HFModel(HFConfig(config=config))
    with pytest.raises(UserError, match=cause):
        model(make_batch()._replace(positions=torch.arange(5).repeat(3, 2)))


def test_an_encoder_is_refused_unless_it_is_made_causal():
    config = tiny_config("gpt_neox", model_type="bert")
    with pytest.raises(UserError, match="sees later tokens"):
        HFModel(HFConfig(config=config))
    assert len(HFModel(HFConfig(config={**config, "is_decoder": True})).blocks()) == 2


def _wrap_blocks(model, change):
    for block in model.blocks():
        block.forward = change(block.forward)


def _recomputed(forward):
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


@pytest.mark.parametrize(
    "change", [lambda f: f, _recomputed, lambda f: torch.compile(_recomputed(f), backend="eager")]
)
def test_the_balance_loss_of_rows_is_transformers_row_by_row(change):
    theirs = reference("mixtral", output_router_logits=True, router_aux_loss_coef=5.0)
    ours, batch = filled(wrap(theirs, balance="rows")), make_batch()
    _wrap_blocks(ours, change)
    output = ours(batch)
    aux = sum(5.0 * theirs(row[None]).aux_loss for row in batch.inputs)
    torch.testing.assert_close(output.aux, aux)
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets) + aux
    assert_same_gradients(ours, output.loss + output.aux, theirs, wanted)


def test_there_is_no_balance_loss_of_rows_unless_the_config_asks():
    with pytest.raises(UserError, match="output_router_logits=true"):
        HFModel(HFConfig(config=tiny_config("mixtral"), balance="rows"))
    model = filled(HFModel(HFConfig(config=tiny_config("mixtral"), balance="none")))
    assert model(make_batch()).aux is None and model.load_balancer() is None


def test_all_blocks_share_one_graph_without_a_mask_or_repeated_keys():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    theirs, batch = reference("qwen3", num_hidden_layers=4), make_batch()
    ours = filled(wrap(theirs))
    _wrap_blocks(ours, lambda f: torch.compile(_recomputed(f), backend=backend, fullgraph=True))
    wanted = plain_loss(theirs(batch.inputs).logits, batch.targets)
    assert_same_gradients(ours, ours(batch).loss, theirs, wanted)
    (graph,) = graphs
    nodes = [node for part in graph.modules() for node in part.graph.nodes]
    (call,) = (node for node in nodes if "scaled_dot" in str(node.target))
    assert call.args[3] is None and call.kwargs["enable_gqa"]


def test_it_runs_on_fake_tensors_as_planning_does():
    model, batch = HFModel(HFConfig(config=tiny_config("qwen3"))), make_batch()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        replace_parameters(model, lambda old: torch.empty(old.shape))
        model(batch.map(mode.from_tensor)).loss.backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())


def test_an_encoder_is_refused_when_it_cannot_be_probed(monkeypatch):
    def fails(blank):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr("fsdp_trainer.models.hf.model.sees_ahead", fails)
    config = {"model_type": "bert", "hidden_size": 12, "num_hidden_layers": 1}
    with pytest.raises(UserError, match="is_decoder=true"):
        HFModel(HFConfig(config=config))
