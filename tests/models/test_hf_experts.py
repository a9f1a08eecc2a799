"""transformers' experts on our grouped products, and what is seen of their routers."""

import copy
import io

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.contracts import Record
from fsdp_trainer.models.common.loads import summarise_loads
from fsdp_trainer.models.custom.model import wrap
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.experts import find_experts, runs_grouped, use_grouped_experts
from fsdp_trainer.models.hf.model import HFModel
from fsdp_trainer.reporting.console import ConsoleSink
from fsdp_trainer.training.loop.collapse import collapse
from tests.kernels.forms import changed_spec
from tests.models.common import (
    VOCAB,
    assert_same_gradients,
    filled,
    make_batch,
    plain_loss,
    reference,
    tiny_config,
)

SIZES = {"hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 24}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
KINDS = {
    "gated": ("mixtral", "MixtralExperts", {"num_local_experts": 6}),
    "transposed, with biases": ("gpt_oss", "GptOssExperts", {"num_local_experts": 6}),
    "not gated": ("nemotron_h", "NemotronHExperts", {"n_routed_experts": 6}),
}


def both_forms(kind):
    family, name, sizes = KINDS[kind]
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
    config._experts_implementation = "eager"
    code = getattr(getattr(transformers.models, family), f"modeling_{family}")
    theirs = getattr(code, name)(config)
    torch.manual_seed(0)
    for value in theirs.parameters():
        torch.nn.init.normal_(value, std=0.3)
    ours = copy.deepcopy(theirs)
    use_grouped_experts(ours)
    assert runs_grouped(ours) and not runs_grouped(theirs)
    return ours, theirs


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def either_form(request):
    """A GPU's form, but for the products themselves."""
    on_gpu = request.param == "as on a GPU"
    with changed_spec(asynchronous=on_gpu):
        yield


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("top_k", [1, 3])
def test_values_and_gradients_are_transformers(kind, top_k, either_form):
    modules = both_forms(kind)
    hidden, weights, direction = torch.randn(11, 16), torch.rand(11, top_k), torch.randn(11, 16)
    chosen = torch.rand(11, 4).topk(top_k).indices + 1  # The first and the last get no token.
    results = []
    for module in modules:
        x, w = hidden.clone().requires_grad_(), weights.clone().requires_grad_()
        out = module(x, chosen, w)
        results.append([out, *torch.autograd.grad(out, [x, w, *module.parameters()], direction)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_in_bf16_they_are_near_those_of_fp32(kind, stored, either_form):
    ours, theirs = both_forms(kind)
    hidden, weights, direction = torch.randn(400, 16), torch.rand(400, 2), torch.randn(400, 16)
    chosen, results = torch.rand(400, 6).topk(2).indices, []
    for module, dtype in ((ours.to(stored), stored), (theirs, torch.float32)):
        x, w = hidden.to(dtype).requires_grad_(), weights.clone().requires_grad_()
        with torch.autocast("cpu", enabled=module is ours and stored == torch.float32):
            out = module(x, chosen, w)
        assert out.dtype == dtype
        inputs = [x, w, *module.parameters()]
        results.append([out, *torch.autograd.grad(out, inputs, direction.to(dtype))])
    for got, wanted in zip(*results, strict=True):
        assert 0 < (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_token_every_gradient_is_zero(kind, either_form):
    ours, _ = both_forms(kind)
    out = ours(torch.empty(0, 16), torch.empty(0, 1, dtype=torch.int64), torch.empty(0, 1))
    out.sum().backward()
    assert out.shape == (0, 16) and not any(p.grad.any() for p in ours.parameters())


def test_a_named_implementation_is_kept():
    for named, grouped in (({}, True), ({"experts_implementation": "eager"}, False)):
        model = HFModel(HFConfig(config=tiny_config("mixtral", **named)))
        assert model.expert_layers() == (find_experts(model) if grouped else [])
        assert "fsdp_trainer" not in str(model.describe())


@pytest.mark.parametrize("compiled", [False, True])
def test_recomputed_blocks_are_counted_once_and_share_one_graph(compiled):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def recomputed(forward):
        def run(*args, **kwargs):
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)

        return torch.compile(run, backend=backend, fullgraph=True) if compiled else run

    torch.compiler.reset()
    theirs = reference("qwen3_moe", output_router_logits=True, router_aux_loss_coef=5.0)
    ours, batch = filled(wrap(theirs)), make_batch()
    for block in ours.blocks():
        block.forward = recomputed(block.forward)
    ours(batch)
    output, wanted = ours(batch), theirs(batch.inputs)
    aux = 5.0 * len(batch.inputs) * wanted.aux_loss
    torch.testing.assert_close(output.aux, aux)
    loss = plain_loss(wanted.logits, batch.targets)
    assert_same_gradients(ours, output.loss + output.aux, theirs, loss + aux)
    counts = [t.topk(2).indices.flatten().bincount(minlength=4) for t in wanted.router_logits]
    assert torch.equal(output.stats["expert_counts"], torch.stack(counts))
    assert len(graphs) == compiled


def test_the_loss_of_each_layer_is_transformers_for_that_layer_alone():
    theirs = reference("mixtral", router_aux_loss_coef=5.0)
    ours, batch = filled(wrap(theirs, balance="layers")), make_batch()
    output, wanted = ours(batch), theirs(batch.inputs, output_router_logits=True)
    loss_of = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    mean = sum(loss_of((logits,), 12, 2) for logits in wanted.router_logits) / 2
    aux = 5.0 * len(batch.inputs) * mean
    torch.testing.assert_close(output.aux, aux)
    loss = plain_loss(wanted.logits, batch.targets)
    assert_same_gradients(ours, output.loss + output.aux, theirs, loss + aux)
    with pytest.raises(UserError, match=r"model\.balance=layers: LlamaForCausalLM has no"):
        HFModel(HFConfig(config=tiny_config("llama"), balance="layers"))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama4_text", {"intermediate_size_mlp": 16, "head_dim": 8, "num_experts_per_tok": 1}),
        ("jetmoe", {"kv_channels": 8, "num_experts_per_tok": 2}),
    ],
)
def test_experts_outside_the_interface_are_counted_too(family, sizes):
    sizes = SIZES | sizes | {"vocab_size": VOCAB, "num_hidden_layers": 2, "num_local_experts": 5}
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=None)
    theirs, batch = transformers.AutoModelForCausalLM.from_config(config), make_batch()
    ours = filled(wrap(theirs))
    output, wanted = ours(batch), theirs.get_decoder()(batch.inputs, output_router_logits=True)
    chosen = torch.cat(wanted.router_logits).topk(config.num_experts_per_tok).indices
    histogram = chosen.flatten().bincount(minlength=5).tolist()
    assert ours.summarise(output.stats)["expert_histogram"] == histogram
    assert not ours.expert_layers() and (output.aux is None) == (family == "llama4_text")


def test_a_family_that_cannot_be_balanced_is_announced(caplog):
    config = tiny_config("mixtral", router_aux_loss_coef=0.0)
    assert HFModel(HFConfig(config=config, balance="none")).load_balancer() is None
    assert not caplog.text
    assert HFModel(HFConfig(config=config)).load_balancer() is None
    assert "no auxiliary loss or router bias" in caplog.text


@pytest.mark.parametrize(
    ("worst", "tokens", "said"),
    [
        ([10] * 16, 160, None),
        ([20] * 8 + [0] * 8, 160, None),
        ([40] * 4 + [0] * 12, 160, "only 4 of its 16"),
        ([4] * 4 + [0] * 12, 16, None),
        ([9000] + [1] * 15, 9000, "as if 1 of 16"),
    ],
)
def test_collapse_of_one_layer_is_noticed(worst, tokens, said):
    found = collapse(summarise_loads(torch.tensor([[10] * 16, worst])), tokens)
    assert said in found if said else found is None


def test_the_console_shows_the_experts_in_use():
    stream, values = io.StringIO(), summarise_loads(torch.tensor([[3, 0, 5], [1, 1, 6]]))
    ConsoleSink(0, 4, stream).write(Record("train", 1, values))
    assert "2/3 experts" in stream.getvalue()


def test_the_recipe_has_its_stated_size():
    model = HFModel(load_recipe("moe-1b").model)
    assert sum(p.numel() for p in model.parameters()) == 990_490_112
    assert [len(layer.down_proj) for layer in model.expert_layers()] == [128] * 12
