"""QLoRA against plain peft on weights that are rounded here, by NF4's definition."""

import shutil
import weakref
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

import fsdp_trainer
from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.config import capabilities
from fsdp_trainer.costs import Sizes
from fsdp_trainer.kernels import nf4 as kernel
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import InMemory, named_parameters, read_whole, weight_shapes
from fsdp_trainer.training import builder
from fsdp_trainer.transforms import quantised as nf4
from fsdp_trainer.transforms.adapters import adapter_weights
from tests import runs
from tests.kernels.forms import as_on_a_gpu
from tests.models.common import TINY, VOCAB, make_batch, open_export, reference, tiny_config
from tests.ranks import run_ranks
from tests.weights import materialise

STEPS, ROWS, LENGTH, RATE = 3, 5, 8, 0.1
TOKENS = np.random.default_rng(0).integers(VOCAB, size=24 * LENGTH + 1, dtype=np.uint16)
QLORA = ["adapter.kind=lora", "adapter.base=nf4"]
# The NF4 levels: normal quantiles, eight above zero and seven below, to four decimals.
_ABOVE, _BELOW = (torch.special.ndtri(torch.linspace(0.5, 0.9677083, n).double()) for n in (9, 8))
LEVELS = (torch.cat([-_BELOW[1:].flip(0), _ABOVE]) / _ABOVE[-1]).round(decimals=4).bfloat16()
MODELS = {
    # Two ranks cannot split its feed-forward matrices' 25 groups evenly.
    "qwen3": {"intermediate_size": 50, "attention_bias": True},
    "qwen3_moe": {"router_aux_loss_coef": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
TARGETS = {
    "qwen3": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
    "qwen3_moe": ["q_proj", "v_proj"],
    "gpt2": ["c_attn", "c_proj"],
}
# The model and its settings on two ranks. One rank then takes the last step on the other backend.
QUICK = ["qwen3 backend.name=fsdp2", "qwen3_moe backend.name=ddp recompute=full"]
SLOW = [
    "qwen3 backend.name=ddp",
    "qwen3 backend.name=fsdp2 backend.reshard=false",
    "qwen3 backend.name=fsdp2 precision=bf16 recompute=selective",
    "qwen3 backend.name=fsdp2 precision=fp16",
    "qwen3 backend.name=ddp precision=bf16_pure",
    "qwen3 backend.name=fsdp2 backend.offload=all recompute=full",
    "qwen3_moe backend.name=fsdp2",
    "qwen3_moe backend.name=fsdp2 precision=bf16 recompute=selective",
    "qwen3_moe backend.name=ddp precision=bf16",
    "qwen3_moe backend.name=ddp model.config.experts_implementation=eager",
    "gpt2 backend.name=fsdp2",
]
slow = partial(pytest.param, marks=pytest.mark.slow)


def rounded(weight):
    groups = weight.bfloat16().reshape(-1, 64)
    largest = groups.abs().amax(1, keepdim=True)
    nearest = ((groups / largest)[..., None] - LEVELS).abs().argmin(-1)
    return (LEVELS[nearest].float() * largest.float()).view_as(weight)


def dequantised_base(folder, kind):
    model = open_export(folder / kind)
    for name, value in model.named_parameters():
        if value.ndim > 1 and (".layers." in name or ".h." in name) and ".gate." not in name:
            value.data = rounded(value.data)
    return model


def recipe(folder, case):
    kind, *overrides = case.split()
    settings = {
        "out": str(folder / "runs" / case.replace(" ", ",")),
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
        "model": {"kind": "hf", "path": str(folder / kind)},
        "adapter": {"kind": "lora", "base": "nf4", "rank": 3, "alpha": 6, "targets": TARGETS[kind]},
        "data": {"train": str(folder / "tokens.npy"), "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "momentum": 0.9, "weight_decay": 0, "clip": 1},
        "eval": {"every": 0},
        "log": {"every": 1},
    }
    return load_recipe(settings, ["optim.schedule=constant", "optim.warmup=0", *overrides])


def mean_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def all_rows():
    return torch.from_numpy(TOKENS.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)


def first_weights(config, model):
    return adapter_weights(model, config.adapter, plain_model(config).initial_weights(0), 0)


@cache
def plain_peft(folder, kind):
    """Each step's loss and gradient norm, and the trained model. Only LoRA's draw is ours."""
    from peft import LoraConfig, get_peft_model

    config = recipe(folder, kind)
    first = first_weights(config, builder.build_model(config))
    lora = LoraConfig(
        r=3, lora_alpha=6, target_modules=TARGETS[kind], fan_in_fan_out=kind == "gpt2"
    )
    base = dequantised_base(folder, kind)
    model, records = get_peft_model(base, lora), []
    for name, value in named_parameters(base).items():
        if ".lora_A." in name:
            value.data.copy_(read_whole(first, name))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, RATE, momentum=0.9)
    for rows in all_rows().split(ROWS)[:STEPS]:
        (loss := mean_loss(model, rows)).backward()
        records.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return records, model.merge_and_unload()


def first_steps(folder, cases):
    for case in cases:
        fsdp_trainer.train(recipe(folder, case), {"train.stop_after": STEPS - 1})


@cache
def on_two_ranks(folder, cases):
    run_ranks(first_steps, 2, folder, cases)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nf4")
    for kind, changes in MODELS.items():
        reference(kind, initializer_range=0.05, **changes).save_pretrained(folder / kind)
    np.save(folder / "tokens.npy", TOKENS)
    return folder


@cache
def finished(folder, kind):
    """Its run in one process."""
    return str(fsdp_trainer.train(recipe(folder, kind)).out)


@pytest.mark.parametrize("case", [*QUICK, *map(slow, SLOW)])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 refuses NF4 there")
def test_two_ranks_and_then_one_on_another_backend_match_peft(folder, case):
    on_two_ranks(folder, tuple(QUICK if case in QUICK else SLOW))
    config = recipe(folder, case)
    other = {"name": "fsdp2" if config.backend.name == "ddp" else "ddp"}
    out = fsdp_trainer.train(config.changed({"backend": other}), resume=True).out
    tolerance = 1e-4 if config.precision == "fp32" else 0.02
    wanted, _ = plain_peft(folder, case.split()[0])
    np.testing.assert_allclose(runs.curve(out), wanted, rtol=tolerance)


@pytest.mark.parametrize("kind", [slow("qwen3"), "qwen3_moe", slow("gpt2")])
def test_one_rank_then_eval_and_both_exports_match_peft(folder, kind, tmp_path, caplog):
    from peft import PeftModel

    run, (records, merged) = finished(folder, kind), plain_peft(folder, kind)
    np.testing.assert_allclose(runs.curve(run), records, rtol=1e-4)
    builder.export(run, tmp_path / "merged")
    builder.export(run, tmp_path / "adapter", adapter=True)
    assert "trained on the base in NF4" in caplog.text
    adapted = PeftModel.from_pretrained(dequantised_base(folder, kind), tmp_path / "adapter")
    for model in (open_export(tmp_path / "merged"), adapted.merge_and_unload()):
        torch.testing.assert_close(model.state_dict(), merged.state_dict(), rtol=0, atol=1e-5)

    loss = mean_loss(merged, all_rows()).item()
    for name, is_quantised in [(run, True), (str(tmp_path / "merged"), False)]:
        loaded = builder.load(name, [f"data.val={folder}/tokens.npy", "device=cpu"])
        assert loaded.evaluate() == (pytest.approx(loss, rel=1e-5), all_rows()[:, 1:].numel())
        assert any(s.data.dtype == torch.uint8 for s in loaded.backend.weights()) == is_quantised


def test_a_gpt_s_run_samples_as_its_export_does_and_starts_a_next_stage(tmp_path):
    small = ["model.d_model=32", "model.n_heads=2", "model.n_layers=1", "data.seq_len=16"]
    small += ["train.steps=2", "train.global_batch=2", "eval.every=0", "precision=fp32"]
    run = str(fsdp_trainer.train("demo", [*small, *QLORA, f"out={tmp_path}/run"]).out)
    builder.export(run, tmp_path / "export")
    ours, merged = (
        builder.load(name).sample("The ", tokens=12, temperature=1, top_k=0, chat=False)
        for name in (run, str(tmp_path / "export"))
    )
    assert ours == merged
    stage = fsdp_trainer.train("demo", [*small, f"train.continue_from={run}", f"out={tmp_path}/2"])
    assert load_recipe(stage.out / "config.yaml").adapter.base == "nf4"


def test_a_resume_keeps_the_base_and_its_format(folder, tmp_path):
    run, config = finished(folder, "qwen3_moe"), recipe(folder, "qwen3_moe")
    with pytest.raises(UserError, match=r"adapter\.base was nf4 and is now full"):
        fsdp_trainer.train(config, ["adapter.base=full"], resume=True)
    shutil.copytree(folder / "qwen3_moe", tmp_path / "moved")
    builder.load(run, [f"model.path={tmp_path}/moved"])
    other = open_export(folder / "qwen3_moe")
    other.model.layers[1].mlp.experts.down_proj.data.neg_()
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="no longer holds the weights"):
        builder.load(run, [f"model.path={tmp_path}/other"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_codes_are_torchao_s_and_both_forms_decode_them(dtype):
    from torchao.quantization import to_nf4

    weight = torch.randn(2100, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    packed, like = kernel.quantise_nf4(weight), torch.empty(2, 3, dtype=dtype)
    assert torch.equal(packed[:, :32].flatten(), to_nf4(weight, 64, 100).quantized_data)
    decode = partial(kernel.dequantise_nf4, packed, kernel.level_pairs(), like)
    assert torch.equal(decode(), rounded(weight).to(dtype))
    with as_on_a_gpu():
        assert torch.equal(decode(), rounded(weight).to(dtype))


@pytest.mark.slow
def test_the_compiled_form_decodes_exactly():
    weight = torch.randn(70, 64, generator=torch.Generator().manual_seed(0))
    packed, like = kernel.quantise_nf4(weight), torch.empty(0, 0, dtype=torch.bfloat16)
    with as_on_a_gpu(torch.compile):
        decoded = kernel.dequantise_nf4(packed, kernel.level_pairs(), like)
    assert torch.equal(decoded, rounded(weight).bfloat16())


def test_any_range_is_quantised_as_the_whole_is(folder, monkeypatch):
    monkeypatch.setattr(nf4, "PIECE", 192)
    monkeypatch.setattr(kernel, "_AT_ONCE", 2)
    config, name = recipe(folder, "qwen3_moe"), "model.layers.0.mlp.experts.down_proj"
    plain = plain_model(config)
    weights = {key: torch.zeros(shape) for key, shape in weight_shapes(plain).items()}
    weights[name][1:].normal_(generator=torch.Generator().manual_seed(0))  # One expert is zeros.
    packed = nf4.quantised(plain, config.adapter, InMemory(weights))
    trained = nf4.dequantised(plain, packed)
    assert torch.equal(read_whole(trained, name), rounded(weights[name]))
    for source, key in [(trained, name), (packed, f"{name}_nf4")]:
        whole = read_whole(source, key).flatten()
        assert torch.equal(source.read(key, 333, len(whole) - 3), whole[333:-3])
    assert np.prod(packed.shapes[f"{name}_nf4"]) == weights[name].numel() * 4.25 / 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY)
def test_every_family_computes_with_the_weights_that_it_exports(kind):
    config = load_recipe({"model": {"kind": "hf", "config": tiny_config(kind)}}, QLORA)
    plain, model = plain_model(config), builder.build_model(config)
    packed = nf4.quantised(plain, config.adapter, first_weights(config, model))
    materialise(plain, nf4.dequantised(plain, packed))
    materialise(model, packed)
    torch.testing.assert_close(model.eval()(make_batch()).loss, plain.eval()(make_batch()).loss)


def test_parameters_and_flops_are_counted_as_under_lora(folder):
    lora, qlora = (
        builder.build_model(recipe(folder, f"qwen3_moe adapter.base={base}"))
        for base in ("full", "nf4")
    )
    assert qlora.flops_per_token(9) == pytest.approx(lora.flops_per_token(9))
    attention, experts = 32 * (32 + 16 + 16 + 32), 4 * 3 * 32 * 16
    ours, plain, packed = Sizes.of(qlora), Sizes.of(lora), 2 * (attention + experts)
    assert ours.held.packed == packed * 4.25 / 8 and ours.held.frozen == plain.held.frozen - packed
    held = {"held": ours.held, "held_by_block": ours.held_by_block}
    assert vars(ours) == vars(plain) | {"packed": packed} | held


class Dequantised(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func is kernel.dequantise_nf4:
            self.storages.append(weakref.ref(out.untyped_storage()))
        return out


@pytest.mark.parametrize("recompute", ["none", slow("selective"), slow("full")])
def test_no_dequantised_weight_is_kept_for_the_backward_pass(folder, tmp_path, recompute):
    with builder.training(recipe(folder, f"qwen3_moe {recompute=!s} out={tmp_path}")) as run:
        with Dequantised() as seen:
            loss = run.backend.model(make_batch()).loss
        assert [storage() for storage in seen.storages] == [None] * 2 * (4 + 2)
        loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt2", "qwen3_moe", "qwen3_moe recompute=full"])
def test_nor_does_the_compiler_keep_one(folder, case, tmp_path, monkeypatch):
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def watch(graph, inputs):
        nodes = graph.graph.nodes
        aliases = {node for node in nodes if node.target is kernel.dequantise_nf4}
        calls = len(aliases)
        for node in nodes:
            if getattr(node.target, "is_view", False) and node.args[0] in aliases:
                aliases.add(node)
        graphs.append((calls, len(aliases & set(graph.graph.output_node().all_input_nodes))))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=watch, partition_fn=min_cut_rematerialization_partition)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    fsdp_trainer.train(recipe(folder, f"{case} compile=true train.micro_batch=5 out={tmp_path}"))
    wanted, _ = plain_peft(folder, case.split()[0])
    np.testing.assert_allclose(runs.curve(tmp_path), wanted, rtol=1e-4)
    assert graphs and all(calls and not kept for calls, kept in graphs), graphs


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("backend.name=zero2", "only floating-point weights"),
        ("adapter.kind=none", "needs adapters"),
        ("adapter.kind=dora", "DoRA's norms"),
        ("precision=fp8", "adapters exist to avoid"),
        ("gradient.mode=zbp", "gradient.mode=bp"),
        ("model.kind=custom", "save_pretrained"),
    ],
)
def test_what_is_not_tested_is_refused(overrides, named):
    config = load_recipe(runs.tiny("x"), [*QLORA, "backend.name=ddp"])
    with pytest.raises(UserError, match=named):
        capabilities.check(load_recipe(config, overrides.split()), 1)


def test_older_torch_gets_ddp_since_its_fsdp2_cannot_shard_bytes(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu130"))
    config = load_recipe(runs.tiny("x"), [*QLORA, "backend.name=fsdp2"])
    assert capabilities.automatic_backends(config, 2, on_gpu=True) == ["ddp"]
    with pytest.raises(UserError, match=r"before torch 2\.13.*Use backend.name=ddp"):
        capabilities.check(config, 2)


def test_a_model_with_nothing_to_quantise_is_refused():
    with pytest.raises(UserError, match="multiple of 64"):
        builder.build_model(load_recipe(runs.tiny("x"), QLORA))
