"""LoRA on stacked experts and routers in one process, against peft on transformers' own model."""

import contextlib
import io
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.checkpoint import checkpoint

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.migrations import upgrade_manifest
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Batch
from fsdp_trainer.kernels.base import COSTS
from fsdp_trainer.models import plain_model
from fsdp_trainer.packed import PackedWeight
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.tensors import InMemory, Layered, named_parameters, read_whole
from fsdp_trainer.training.builder import build_model
from fsdp_trainer.transforms.adapters import adapter_weights, merged
from fsdp_trainer.transforms.peft_files import for_peft
from fsdp_trainer.transforms.quantised import dequantised, quantised
from tests.export.helpers import ROWS, SIZES, reopen, save
from tests.export.test_architectures import ARCHITECTURES
from tests.kernels.forms import changed_spec
from tests.models.common import plain_loss
from tests.weights import materialise

BATCH = Batch(ROWS[:2, :-1], ROWS[:2, 1:])
# gpt-oss has square matrices, in which a transposed adapter would fit.
CHANGES = {"gpt_oss": {"intermediate_size": 32}, "qwen3_moe": {"num_experts": 6}}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for kind in ("qwen3_moe", "gpt_oss"):
        model = save(folder / kind, kind, **ARCHITECTURES[kind] | CHANGES[kind])
        for name, value in model.named_parameters():
            if name.endswith("bias"):
                value.data.normal_(std=0.2)
        model.save_pretrained(folder / kind)
    return folder


def recipe(model, **adapter):
    settings = {"kind": "lora", "rank": 4, "expert_rank": 3, "alpha": 6} | adapter
    model = {"kind": "hf", "balance": "none", **model}
    return load_recipe({"precision": "fp32", "compile": False, "model": model, "adapter": settings})


def adapted(folder, **adapter):
    """Returns our model with random factors, its config, and its weights on the plain base."""
    config = recipe({"path": str(folder)}, **adapter)
    plain, model = plain_model(config), build_model(config)
    first = adapter_weights(model, config.adapter, plain.initial_weights(0), 0)
    torch.manual_seed(0)
    drawn = {name: 0.1 * torch.randn(s) for name, s in first.shapes.items() if "lora_B" in name}
    weights = quantised(plain, config.adapter, Layered(InMemory(drawn), first))
    materialise(model, weights)
    return model.train(), config, dequantised(plain, weights)


def in_peft(folder, config, weights, out):
    from peft import PeftModel

    base = reopen(folder, experts_implementation="eager")
    for name, value in base.named_parameters():
        value.data.copy_(read_whole(weights, name))
    stated, tensors = for_peft(plain_model(config), config.adapter, weights, weights, None)
    (out / "adapter_config.json").write_text(json.dumps(stated))
    save_file({name: t.clone() for name, t in tensors.items()}, out / "adapter_model.safetensors")
    return PeftModel.from_pretrained(base, out, is_trainable=True)


@pytest.mark.filterwarnings("error:.*missing adapter keys", "error:.*did not match")
@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        *[(kind, {"base": base}) for kind in CHANGES for base in ("full", "nf4")],
        ("qwen3_moe", {"targets": ["gate", "up_proj"]}),
        ("gpt_oss", {"targets": ["router", "q_proj", "1.mlp.experts"], "base": "nf4"}),
        ("qwen3_moe", {"sizes": [["0.mlp.experts.down_proj", 2, 1.5], ["k_proj", 5, 20]]}),
    ],
)
def test_loss_gradients_and_merging_match_peft(bases, tmp_path, kind, adapter):
    ours, config, weights = adapted(bases / kind, **adapter)
    theirs = in_peft(bases / kind, config, weights, tmp_path)
    with changed_spec(piece=512):  # A few experts at a time, with a shorter last group.
        (loss := ours(BATCH).loss).backward()
    (wanted := plain_loss(theirs(BATCH.inputs).logits, BATCH.targets)).backward()
    torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=0)

    grads = InMemory({n: p.grad for n, p in named_parameters(ours).items() if p.requires_grad})
    got = for_peft(plain_model(config), config.adapter, grads, grads, None)[1]
    trained = {
        n.replace(".default", ""): p for n, p in theirs.named_parameters() if p.requires_grad
    }
    assert any(".experts." in name for name in got)
    torch.testing.assert_close(got, {n: p.grad for n, p in trained.items()}, rtol=1e-3, atol=1e-3)

    whole = merged(plain_model(config), config.adapter, weights)
    wanted = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close({name: read_whole(whole, name) for name in whole.shapes}, wanted)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    torch.testing.assert_close(whole.read(name, 1000, 3100), wanted[name].flatten()[1000:3100])


def trained_weights(kind, /, **adapter):
    config = {"model_type": kind, **SIZES, **ARCHITECTURES[kind]}
    model = build_model(recipe({"config": config, "balance": "auto"}, **adapter))
    return model, {n: p.shape for n, p in named_parameters(model).items() if p.requires_grad}


@pytest.mark.parametrize(
    ("target", "stacks"),
    [
        *[(name, {"gate_up_proj"}) for name in ("gate_proj", "up_proj", "gate_up_proj", "w3")],
        *[(name, {"down_proj"}) for name in ("down_proj", "w2", "experts.down_proj")],
        ("experts", {"gate_up_proj", "down_proj"}),
        ("shared_expert.up_proj", set()),
    ],
)
def test_each_name_reaches_its_stacks(target, stacks):
    names = trained_weights("qwen2_moe", targets=[target])[1]
    assert {name.partition("lora_A_")[2] for name in names if "lora_A_" in name} == stacks


@pytest.mark.parametrize("kind", ["jamba", "deepseek_v3"])
def test_by_default_experts_are_adapted_and_no_router_or_its_bias_moves(kind):
    model, names = trained_weights(kind)
    assert any(".experts.lora_" in name for name in names)
    assert not [name for name in names if ".router." in name or ".gate." in name]
    assert not getattr(model.load_balancer(), "has_bias", False)


@pytest.mark.parametrize(("rank", "wanted"), [({}, 8), ({"rank": 2}, 2), ({"rank": 16}, 8)])
def test_an_expert_s_default_rank_is_small(rank, wanted):
    assert load_recipe({"adapter": {"kind": "lora", **rank}}).adapter.expert_rank == wanted


@pytest.mark.parametrize("adapter", [{"kind": "dora"}, {"expert_rank": 0}])
def test_the_stacks_stay_frozen_under_dora_or_at_rank_0(adapter):
    assert not [name for name in trained_weights("qwen2_moe", **adapter)[1] if ".experts." in name]


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (
            {"kind": "dora", "targets": ["up_proj"]},
            "up_proj names .* stacked .*DoRA.*expert_rank=0",
        ),
        ({"kind": "dora", "targets": ["gate"]}, "gate names a router.*DoRA"),
        ({"dropout": 0.1, "targets": ["gate"]}, "gate names a router.*adapter.dropout must be 0"),
        ({"expert_rank": 0, "targets": ["experts"]}, "adapter.expert_rank is 0"),
        ({"sizes": [["query", 2, 2]]}, "adapter.sizes: .* named query"),
    ],
)
def test_what_cannot_be_adapted_is_refused(adapter, message):
    with pytest.raises(UserError, match=message):
        trained_weights("qwen2_moe", **adapter)


def test_experts_on_transformers_own_code_are_refused_by_name(bases):
    model = {"path": str(bases / "qwen3_moe"), "config": {"experts_implementation": "eager"}}
    with pytest.raises(UserError, match="experts names .* the model's own code"):
        build_model(recipe(model, targets=["experts"]))


def test_dropout_drops_the_adapter_s_input_alone_and_only_in_training(bases):
    plain, dropping = (adapted(bases / "qwen3_moe", targets=["w2"], dropout=p)[0] for p in (0, 0.5))
    wanted = plain(BATCH).loss
    assert dropping(BATCH).loss != wanted == dropping.eval()(BATCH).loss
    for model in (plain, dropping):
        for value in filter(lambda p: p.requires_grad, model.parameters()):
            value.data.zero_()
    assert dropping.train()(BATCH).loss == plain(BATCH).loss


@pytest.mark.parametrize(("waits", "calls"), [(True, 2), (False, 6)])
def test_one_expert_at_a_time_is_dequantised_and_none_is_kept(bases, monkeypatch, waits, calls):
    experts = adapted(bases / "qwen3_moe", base="nf4", expert_rank=1)[0].expert_layers()[0]
    seen, kept, real = [], [], PackedWeight.experts
    monkeypatch.setattr(PackedWeight, "experts", lambda *a: seen.append(a[2] - a[1]) or real(*a))
    x, chosen = torch.randn(3, 32, requires_grad=True), torch.tensor([[1, 4]] * 3)
    saving = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with changed_spec(piece=64, asynchronous=not waits), saving:
        experts(x, chosen, torch.ones(3, 2)).sum().backward()
    assert seen == [1] * 4 * calls  # Two stacks, in both passes. A CPU skips the idle experts.
    assert max(t.numel() for t in kept if t.dtype == x.dtype and t.shape != (256, 2)) < 32 * 16


def test_on_a_gpu_the_parts_cost_one_whole_product_and_no_wait():
    x, out, ends = torch.empty(40, 8), torch.empty(40, 6), torch.empty(5, dtype=torch.int32)
    parts = [(x, part, ends, False, out, 0) for part in torch.empty(5, 8, 6).split(2)]
    with hardware.simulate(CARDS["rtx4080"]):
        costs = [COSTS["fsdp_trainer::grouped_part"](*part) for part in parts]
    assert sum(cost.flops for cost in costs) == 2 * 40 * 8 * 6
    assert [(cost.launches, cost.waits) for cost in costs] == [(1, 0)] * 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_packed_and_adapted_block_compiles_whole(bases, backend):
    torch.compiler.reset()
    results = []
    for compiles in (False, True):
        model = adapted(bases / "qwen3_moe", base="nf4", targets=["experts", "gate"])[0]
        mixture = model.blocks()[1].mlp
        recomputed = partial(checkpoint, mixture.forward, use_reentrant=False)
        if compiles:
            mixture.forward = torch.compile(recomputed, backend=backend, fullgraph=True)
        with changed_spec(piece=512):
            (loss := model(BATCH).loss).backward()
        results.append([loss, *(p.grad for p in model.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("layer", "targets"), [("mlp.up_proj", ()), ("mlp.gate", ("mlp.gate",))])
def test_a_run_of_a_release_keeps_its_frozen_experts_and_its_adapted_routers(layer, targets):
    (path,) = (Path(__file__).parents[1] / "formats/v2_runs/runs/lora").glob("*/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["config"]["adapter"]["targets"] = []
    manifest["tensors"]["weights"] = {f"model.layers.0.{layer}.lora_A.default.weight": {}}
    adapter = Config.model_validate(upgrade_manifest(manifest)["config"]).adapter
    assert (adapter.expert_rank, adapter.targets) == (0, targets)


def _plan(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", *words]) == 0
    return json.loads(printed.getvalue().splitlines()[-1])


def test_plan_counts_packed_experts_and_adapters_on_one_block_of_many(apart):
    sizes = {
        "model_type": "qwen3_moe",
        **SIZES,
        **ARCHITECTURES["qwen3_moe"],
        "num_hidden_layers": 6,
    }
    words = ["demo", "model.kind=hf", f"model.config={json.dumps(sizes)}", "data.seq_len=16"]
    words += ["adapter.kind=lora", "adapter.base=nf4", "adapter.targets=[5.mlp.experts]"]
    words += ["data.tokenizer=null", "compile=false", "--card", "rtx4080", "--json"]
    answer = apart(_plan, words)
    assert answer["trainable_params"] == 4 * 8 * ((32 + 32) + (16 + 32))
