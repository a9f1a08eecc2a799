"""Runs on quantised checkpoints, against transformers with peft on their libraries' values."""

import copy
import json
import traceback
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fsdp_trainer
from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import named_parameters, read_whole
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.stored import open_stored
from fsdp_trainer.transforms.adapters import adapter_weights
from tests import runs
from tests.models.common import VOCAB, open_export
from tests.packed.common import CHECKPOINTS, NAMES, dequantised, read, write
from tests.ranks import run_ranks

STEPS, ROWS, LENGTH, RATE = 2, 4, 8, 0.1
TOKENS = np.random.default_rng(0).integers(VOCAB, size=STEPS * ROWS * LENGTH + 1, dtype=np.uint16)
ALL_ROWS = torch.from_numpy(TOKENS.astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)
FORMATS = ["mxfp4", "fp8", "gptq-desc-act", "awq", "bnb-double"]
QUICK = [f"{name} backend.name={backend}" for name in FORMATS for backend in ("ddp", "fsdp2")]
SLOW = [f"{n} backend.name={b}" for n in NAMES if n not in FORMATS for b in ("ddp", "fsdp2")]
SLOW += [f"{name} backend.name=fsdp2 precision=bf16 recompute=full" for name in FORMATS]
SLOW += ["mxfp4 backend.name=fsdp2 backend.offload=all", "gptq backend.name=ddp precision=fp16"]
slow = partial(pytest.param, marks=pytest.mark.slow)


def targets(name):
    return ["c_attn", "c_proj"] if name == "bnb-double" else ["q_proj", "v_proj", "o_proj"]


def recipe(folder, case):
    name, *overrides = case.split()
    settings = {
        "out": str(folder / "runs" / case.replace(" ", ",").replace("/", "_")[:99]),
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
        "model": {"kind": "hf", "path": str(CHECKPOINTS / name)},
        "adapter": {"kind": "lora", "rank": 3, "alpha": 6, "targets": targets(name)},
        "data": {"train": str(folder / "tokens.npy"), "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "momentum": 0, "weight_decay": 0, "clip": 1},
        "eval": {"every": 0},
        "log": {"every": 1},
    }
    return load_recipe(settings, ["optim.schedule=constant", "optim.warmup=0", *overrides])


def mean_loss(model, rows=ALL_ROWS):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


def plain_steps(model):
    trained, records = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.SGD(trained, RATE)
    for rows in ALL_ROWS.split(ROWS):
        (loss := mean_loss(model, rows)).backward()
        records.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return records


@cache
def plain_peft(folder, name):
    """Each step's loss and gradient norm, the adapters and the merged model. Only A is ours."""
    from peft import LoraConfig, get_peft_model

    config, base = recipe(folder, name), copy.deepcopy(dequantised(name))
    first = plain_model(config).initial_weights(0)
    first = adapter_weights(builder.build_model(config), config.adapter, first, 0)
    is_conv = name == "bnb-double"
    lora = LoraConfig(r=3, lora_alpha=6, target_modules=targets(name), fan_in_fan_out=is_conv)
    model = get_peft_model(base, lora)
    adapters = {key: value for key, value in named_parameters(base).items() if ".lora_" in key}
    for key in (key for key in adapters if ".lora_A." in key):
        adapters[key].data.copy_(read_whole(first, key))
    return plain_steps(model), adapters, model.merge_and_unload()


def train_each(folder, cases):
    errors = {}
    for case in cases:
        try:
            fsdp_trainer.train(recipe(folder, case))
        except Exception:
            errors[case] = traceback.format_exc()
    return errors


@cache
def on_two_ranks(folder, cases):
    return run_ranks(train_each, 2, folder, cases)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    np.save(folder / "tokens.npy", TOKENS)
    return folder


def is_packed(loaded):
    return any(shard.data.dtype == torch.uint8 for shard in loaded.backend.weights())


def load(folder, name, *overrides):
    settings = [f"data.val={folder}/tokens.npy", f"data.seq_len={LENGTH}", "device=cpu"]
    return builder.load(str(name), [*settings, *overrides])


@pytest.mark.parametrize("case", [*QUICK, *map(slow, SLOW)])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 refuses packed weights there")
def test_two_ranks_match_peft(folder, case):
    error = on_two_ranks(folder, tuple(QUICK if case in QUICK else SLOW)).get(case)
    assert error is None, error
    config, (records, adapters, _) = recipe(folder, case), plain_peft(folder, case.split()[0])
    is_exact = config.precision == "fp32"
    np.testing.assert_allclose(runs.curve(config.out), records, rtol=1e-4 if is_exact else 0.05)
    if is_exact:  # Under SGD, the adapters are the sum of their gradients.
        saved = open_stored(config.out).checkpoint.section("weights")
        ours = {key: read_whole(saved, key) for key in saved.shapes}
        torch.testing.assert_close(ours, adapters, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["mxfp4", slow("awq"), slow("bnb-double"), slow("fp8")])
def test_a_run_resumes_evaluates_packed_and_exports_plain_weights(folder, name, tmp_path):
    config = recipe(folder, f"{name} adapter.base=nf4")  # Which changes nothing.
    fsdp_trainer.train(config, {"train.stop_after": 1})
    run = str(fsdp_trainer.train(config, resume=True).out)
    records, _, merged = plain_peft(folder, name)
    np.testing.assert_allclose(runs.curve(run), records, rtol=1e-4)
    loaded = load(folder, run)
    assert is_packed(loaded)
    assert loaded.evaluate()[0] == pytest.approx(mean_loss(merged).item(), rel=1e-5)

    builder.export(run, tmp_path / "merged", dtype=torch.float32)
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    exported = open_export(tmp_path / "merged").state_dict()
    torch.testing.assert_close(exported, merged.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["mxfp4", "awq", *map(slow, ["fp8", "gptq-desc-act", "bnb-fp4"])])
def test_packed_experts_take_adapters_as_their_values_do(folder, name, tmp_path):
    dequantised(name).save_pretrained(tmp_path / "plain")
    trained = []
    for path in (CHECKPOINTS / name, tmp_path / "plain"):
        config = recipe(folder, f"{name} model.path={path} out={tmp_path}/run-{path.name}")
        run = fsdp_trainer.train(config.changed({"adapter.targets": []})).out
        saved = open_stored(str(run)).checkpoint.section("weights")
        trained.append({key: read_whole(saved, key) for key in saved.shapes})
    assert any("experts.lora_B" in key and value.any() for key, value in trained[0].items())
    torch.testing.assert_close(*trained, rtol=1e-4, atol=1e-6)


def test_adapters_on_mxfp4_experts_train_as_in_peft(folder, tmp_path):
    """peft draws the adapters, and takes the steps on transformers' own dequantised model."""
    from peft import LoraConfig, PeftModel, get_peft_model

    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj"], target_parameters=stacks)
    torch.manual_seed(0)
    theirs = get_peft_model(copy.deepcopy(dequantised("mxfp4")), lora)
    for name, value in theirs.named_parameters():
        if ".lora_B." in name:
            value.data.normal_(std=0.05)
    theirs.save_pretrained(tmp_path / "first")
    config = recipe(folder, f"mxfp4 model.init_from={tmp_path}/first out={tmp_path}/run")
    run = str(fsdp_trainer.train(config.changed({"adapter": {}})).out)
    np.testing.assert_allclose(runs.curve(run), plain_steps(theirs), rtol=1e-4)
    assert is_packed(load(folder, run))
    builder.export(run, tmp_path / "last", adapter=True)
    ours = PeftModel.from_pretrained(copy.deepcopy(dequantised("mxfp4")), tmp_path / "last")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-6)


def test_adapters_refuse_a_base_whose_scales_or_format_have_changed(folder, tmp_path):
    run, (config, tensors) = fsdp_trainer.train(recipe(folder, "gptq")).out, read("gptq")
    assert is_packed(load(folder, run, f"model.path={write(tmp_path, config, tensors)}"))
    v2 = {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}  # The same bytes, other zeros.
    second = config | {"quantization_config": config["quantization_config"] | v2}
    with pytest.raises(UserError, match="no longer holds the quantization_config"):
        load(folder, run, f"model.path={write(tmp_path, second, tensors)}")
    tensors["model.layers.0.mlp.up_proj.scales"][-1, -1] *= 2
    with pytest.raises(UserError, match="no longer holds the weights"):
        load(folder, run, f"model.path={write(tmp_path, config, tensors)}")


@pytest.mark.parametrize("name", ["mxfp4", slow("gptq-desc-act")])
def test_without_adapters_every_weight_is_dequantised_and_trained(folder, name, tmp_path):
    config = recipe(folder, f"{name} out={tmp_path}/run").changed({"adapter": {}})
    run, model = str(fsdp_trainer.train(config).out), copy.deepcopy(dequantised(name))
    np.testing.assert_allclose(runs.curve(run), plain_steps(model), rtol=1e-4)
    builder.export(run, tmp_path / "out", dtype=torch.float32)
    exported = open_export(tmp_path / "out").state_dict()
    torch.testing.assert_close(exported, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_eval_keeps_a_checkpoint_packed_and_export_gives_it_16_bits(folder, name, tmp_path):
    loaded, wanted = load(folder, CHECKPOINTS / name), dequantised(name)
    assert is_packed(loaded)
    assert loaded.evaluate()[0] == pytest.approx(mean_loss(wanted).item(), rel=1e-5)
    builder.export(str(CHECKPOINTS / name), tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    exported = open_export(tmp_path / "out").float().state_dict()
    torch.testing.assert_close(exported, wanted.state_dict(), rtol=2**-8, atol=1e-7)


def test_init_from_keeps_it_packed_too(folder):
    config = recipe(folder, f"fp8 model.path=null model.init_from={CHECKPOINTS}/fp8")
    run = fsdp_trainer.train(config).out
    np.testing.assert_allclose(runs.curve(run), plain_peft(folder, "fp8")[0], rtol=1e-4)
    assert is_packed(load(folder, run))


@pytest.mark.parametrize("stale", [False, True])
def test_eval_rounds_a_plain_model_to_nf4_if_asked(folder, tmp_path, stale):
    """A merged model is often saved with the `quantization_config` of its base."""
    from tests.transforms.test_nf4 import rounded

    (model := copy.deepcopy(dequantised("gptq"))).save_pretrained(tmp_path)
    if stale:
        write(tmp_path, read("gptq")[0])
    for value in (value for value in model.model.layers.parameters() if value.ndim > 1):
        value.data = rounded(value.data)
    loaded = load(folder, tmp_path, "adapter.base=nf4")
    assert is_packed(loaded)
    assert loaded.evaluate()[0] == pytest.approx(mean_loss(model).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("backend.name=zero2", "only floating-point weights"),
        ("adapter.kind=dora", "DoRA's norms"),
        ("gradient.mode=mezo", "gradient.mode=bp"),
    ],
)
def test_what_cannot_hold_packed_weights_is_refused(folder, setting, cause):
    with pytest.raises(UserError, match=f"stay in GPTQ.*{cause}"):
        fsdp_trainer.train(recipe(folder, f"gptq {setting}"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_block_compiles_to_one_graph(folder, name, monkeypatch):
    compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile)
    torch.compiler.reset()
    run = fsdp_trainer.train(recipe(folder, f"{name} compile=true recompute=full")).out
    np.testing.assert_allclose(runs.curve(run), plain_peft(folder, name)[0], rtol=1e-4)
