"""Folders that peft saved: evaluated, exported and trained on, against peft itself."""

import copy
import json
import os
import re
import shutil
import traceback
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.cli.main import main
from fsdp_trainer.planner.predicting import with_model
from fsdp_trainer.training import builder
from tests import runs
from tests.export.helpers import (
    IDS,
    LENGTH,
    ROWS,
    config_of,
    evaluate,
    export,
    loss_of,
    reopen,
    save,
    tensors_of,
    train,
)
from tests.export.test_architectures import ARCHITECTURES
from tests.grids import chosen, grid
from tests.packed.common import CHECKPOINTS, dequantised
from tests.ranks import run_ranks
from tests.transforms.test_nf4 import rounded

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "rslora": ("llama", {"use_rslora": True, "target_modules": ["q_proj", "down_proj"]}),
    "dora": ("gpt2", {"use_dora": True, "fan_in_fan_out": True, "target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {
            "target_modules": r".*\.(0\.self_attn\.._proj|up_proj)",
            "exclude_modules": ["k_proj"],
            "rank_pattern": {"1.mlp.up_proj": 2},
            "alpha_pattern": {"[qv]_proj": 20},
        },
    ),
    "rows": (
        "llama",
        {
            "target_modules": ["v_proj"],
            "layers_to_transform": [1],
            "trainable_token_indices": {"embed_tokens": [9, 4], "lm_head": [30]},
        },
    ),
    # With the routers, and twice the rank for gate and up.
    "qwen3_moe": ("qwen3_moe", {"target_modules": "all-linear"}),
    "gpt_oss": (
        "gpt_oss",
        {"target_modules": ["q_proj"], "target_parameters": STACKS, "rank_pattern": {STACKS[1]: 1}},
    ),
}
STEPS, RATE = 3, 0.1
SGD = {"optim.name": "sgd", "optim.lr": RATE, "optim.momentum": 0, "optim.weight_decay": 0}
SGD |= {"optim.clip": 0, "optim.schedule": "constant", "log.every": 1, "compile": False}
SGD |= {"train.steps": STEPS, "train.global_batch": 2, "train.micro_batch": 1}
SGD |= {"model.kind": "hf", "model.balance": "none", "model.path": None}


def with_adapters(base, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=6, **settings))
    for value in model.parameters():
        if value.requires_grad:
            value.data += 0.05 * torch.randn_like(value)
    return model.eval()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("peft")
    for kind in {kind for kind, _ in CASES.values()}:
        save(home / kind / "base", kind, **ARCHITECTURES[kind])
    for name, (kind, settings) in CASES.items():
        model = with_adapters(reopen(home / kind / "base"), **settings)
        model.save_pretrained(home / f"{name}-adapter")
    np.save(home / "ids.npy", IDS)
    return home


def in_peft(folder, base=None):
    from peft import PeftModel

    base = base or reopen(config_of(folder, "adapter_config.json")["base_model_name_or_path"])
    return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def plain_steps(model):
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer, records = torch.optim.SGD(trained, RATE), []
    for rows in ROWS.split(2)[:STEPS]:
        logits = model(rows[:, :-1]).logits.flatten(0, 1)
        (loss := torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())).backward()
        records.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1e9).item()])
        optimizer.step()
        optimizer.zero_grad()
    return records


def edited(home, name, to, tensors=None, **changes):
    folder = shutil.copytree(home / f"{name}-adapter", to / "edited")
    config = config_of(folder, "adapter_config.json") | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if tensors:
        file = folder / "adapter_model.safetensors"
        save_file({k: v.contiguous().clone() for k, v in tensors(load_file(file)).items()}, file)
    return folder


def assert_same_logits(folder, wanted, *overrides):
    ours = fsdp_trainer.load(folder, overrides)[0](ROWS[:1]).logits
    torch.testing.assert_close(ours, wanted(ROWS[:1]).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_eval_and_load_give_pefts_results(home, name, capsys):
    theirs = in_peft(folder := home / f"{name}-adapter")
    assert evaluate(capsys, folder, home) == pytest.approx(loss_of(theirs), 1e-5)
    assert_same_logits(folder, theirs)


@pytest.mark.parametrize("name", grid(sorted(CASES.keys() - {"rows"}), ["dora", "qwen3_moe"]))
def test_a_run_continues_as_peft_does_and_outlives_the_folder(home, name, tmp_path):
    folder = edited(home, name, tmp_path)
    records = plain_steps(theirs := in_peft(folder))
    settings = SGD | {"model.init_from": str(folder)}
    train(tmp_path, settings | {"train.stop_after": 1})
    shutil.rmtree(folder)
    run = train(tmp_path, settings | {"train.stop_after": 2}, resume=True).out
    fsdp_trainer.train(run, ["train.stop_after=null"], resume=True)
    np.testing.assert_allclose(runs.curve(run), records, rtol=1e-4)
    again = export(run, "--adapter")
    assert loss_of(in_peft(again)) == pytest.approx(loss_of(theirs), 1e-5)
    assert_same_logits(again, theirs)


def test_trained_rows_carry_on_and_come_back_from_our_export(home, tmp_path, capsys):
    theirs = in_peft(folder := home / "rows-adapter")
    run = train(tmp_path, SGD | {"model.init_from": str(folder)}).out
    assert runs.curve(run)[0, 0] == pytest.approx(loss_of(theirs, ROWS[:2]), 1e-5)
    assert fsdp_trainer.load_recipe(run).adapter.tokens == (4, 9, 30)
    again = export(run, "--adapter")
    assert evaluate(capsys, again, home) == pytest.approx(evaluate(capsys, run, home), 1e-5)
    with pytest.raises(UserError, match="adapter.tokens: lacks token 9"):
        train(tmp_path, SGD | {"model.init_from": str(folder), "adapter.tokens": [4]}, "other")


RANKED = [
    f"{name} {settings}"
    for name in ("qwen3_moe", "gpt_oss")
    for settings in ("backend.name=fsdp2 recompute=full", "backend.name=zero3")
] + ["qwen3_moe backend.name=fsdp2 adapter.base=nf4", "gpt_oss backend.name=ddp adapter.base=nf4"]


def _on_ranks(home, cases):
    errors = {}
    for case in cases:
        name, *words = case.split()
        settings = dict(word.split("=") for word in words)
        try:
            train(home, SGD | settings | {"model.init_from": f"{home}/{name}-adapter"}, case)
        except Exception:
            errors[case] = traceback.format_exc()
    return errors


@pytest.fixture(scope="module")
def errors(home, request):
    return run_ranks(_on_ranks, 2, home, chosen(request, "case"))[0]


@pytest.mark.parametrize("case", grid(RANKED, [RANKED[3], RANKED[4]]))
def test_two_ranks_train_stacked_adapters_as_peft_does(home, errors, case):
    if "fsdp2 adapter.base=nf4" in case and torch.__version__ < "2.13":
        pytest.skip("FSDP2 refuses NF4 there")
    assert case not in errors, errors[case]
    base = reopen(home / case.split()[0] / "base")
    for name, value in base.model.layers.named_parameters():
        if "nf4" in case and name.endswith(("proj", "proj.weight")):
            value.data = rounded(value)
    wanted = plain_steps(in_peft(home / f"{case.split()[0]}-adapter", base))
    np.testing.assert_allclose(runs.curve(home / case), wanted, 1e-4)


@pytest.mark.parametrize("optimizer", ["muon", "adafactor"])
def test_optimizers_take_the_factors_as_stacks(home, tmp_path, optimizer):
    settings = {"model.init_from": f"{home}/gpt_oss-adapter", "model.path": None}
    run = train(tmp_path, settings | {"optim.name": optimizer}).out
    name = "model.layers.0.mlp.experts.lora_B_gate_up_proj/"
    state = builder.stored.open_stored(str(run)).checkpoint.optimizer_state().shapes
    own = [shape for key, shape in state.items() if key.startswith(name) and shape]
    assert own and all(shape[0] == 4 for shape in own)
    assert optimizer != "muon" or name + "momentum_buffer" in state


def test_sample_continues_a_prompt_as_peft_does(home, capsys):
    theirs = in_peft(folder := home / "rslora-adapter")
    prompts = torch.arange(3, 11)[:, None]
    rows = theirs.generate(prompts, max_new_tokens=4, do_sample=False, pad_token_id=0)
    words = [f"w{token}" for token in next(row for row in rows.tolist() if min(row) > 2)]
    assert main(["sample", str(folder), "--prompt", words[0], "--tokens=4", "--temperature=0"]) == 0
    assert re.findall(r"w\d+", capsys.readouterr().out) == words


def test_another_kind_of_recipe_takes_the_base_and_plan_sees_the_adapters(home):
    config = with_model(fsdp_trainer.load_recipe("demo", [f"model.init_from={home}/dora-adapter"]))
    assert config.model.path == str(home / "gpt2/base")
    assert (config.adapter.kind, config.adapter.rank, config.adapter.alpha) == ("dora", 4, 6)


def test_our_export_of_a_gpt_s_adapters_continues_with_its_tokenizer(tmp_path, capsys):
    def demo(out, *words, **options):
        small = ["train.steps=2", "train.global_batch=1", "data.seq_len=16", "eval.every=0"]
        words = [*small, "precision=fp32", "compile=false", f"out={tmp_path / out}", *words]
        return fsdp_trainer.train("demo", words, **options).out

    np.save(tmp_path / "ids.npy", IDS)
    base = export(demo("first", "model.d_model=32", "model.n_layers=1"))
    lora = ["model.d_model=32", "model.n_layers=1", "adapter.kind=lora", "adapter.rank=2"]
    folder = export(run := demo("lora", f"model.init_from={base}", *lora), "--adapter")
    wanted = evaluate(capsys, run, tmp_path)
    words = [f"model.init_from={folder}", "optim.lr=0"]
    demo("more", *words, "train.stop_after=1")
    shutil.rmtree(folder)
    more = demo("more", *words, resume=True)
    assert evaluate(capsys, export(more), tmp_path) == pytest.approx(wanted, 1e-5)


def test_an_adapter_and_its_base_may_be_named_as_on_the_hub(home, tmp_path, capsys):
    """The Hub is its cache alone, with no network. Some trainers upload the base's config too."""
    theirs = in_peft(home / "rslora-adapter")
    folder = edited(home, "rslora", tmp_path, base_model_name_or_path="someone/base")
    shutil.copy(home / "llama/base/config.json", folder)
    for name, files in (("adapter", folder), ("base", home / "llama/base")):
        repository = tmp_path / f"hub/models--someone--{name}"
        shutil.copytree(files, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}
    with patch.multiple("huggingface_hub.constants", **offline):
        assert evaluate(capsys, "someone/adapter", home) == pytest.approx(loss_of(theirs), 1e-5)
        assert_same_logits("someone/adapter", theirs)
        with pytest.raises(UserError, match="holds only adapters"):
            train(tmp_path, SGD | {"model.path": "someone/adapter"})
        settings = SGD | {"model.init_from": "someone/adapter"}
        train(tmp_path, settings | {"train.stop_after": 1})
        run = train(tmp_path, settings, resume=True).out
    np.testing.assert_allclose(runs.curve(run), plain_steps(theirs), rtol=1e-4)
    assert fsdp_trainer.load_recipe(run).adapter.init_from == "someone/adapter"


def test_model_path_replaces_the_base_that_is_named(home, tmp_path):
    theirs, base = in_peft(home / "rslora-adapter"), f"{home}/llama/base"
    folder = edited(home, "rslora", tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(UserError, match="its base, .*gone, is not there.*model.path"):
        fsdp_trainer.load(folder)
    assert_same_logits(folder, theirs, f"model.path={base}")
    agreeing = {
        "adapter.kind": "lora",
        "adapter.rank": 4,
        "adapter.targets": ["down_proj", "q_proj"],
    }
    run = train(tmp_path, SGD | agreeing | {"model.init_from": str(folder), "model.path": base})
    assert runs.curve(run.out)[0, 0] == pytest.approx(loss_of(theirs, ROWS[:2]), 1e-5)


@pytest.mark.parametrize(
    "stated", ["kind=dora", "kind=none", "rank=8", "alpha=6", "targets=[q_proj]"]
)
def test_a_stated_key_that_conflicts_is_refused(home, stated):
    words = [f"model.init_from={home}/rslora-adapter", f"adapter.{stated}"]
    with pytest.raises(UserError, match=f"adapter.{stated.partition('=')[0]}: is .* but the"):
        with_model(fsdp_trainer.load_recipe("demo", words))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        *[({"init_lora_weights": way}, f"init_lora_weights.*{way}") for way in ("pissa", "olora")],
        ({"loftq_config": {"loftq_bits": 4}}, "loftq_config"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"a_later_field": 3}, "a_later_field"),
        ({"r": 8}, r"lora_A.weight has the shape \[4, "),
        ({"r": None}, "r: Input should be"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern: .* regular expression"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "down_proj.lora_A.weight is not supported"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "targets .*v_proj, but it has no"),
        ({"trainable_token_indices": [3]}, "lacks their rows"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"tensors": lambda t: t | {"lm_head.weight": torch.ones(1)}}, "lm_head.weight is not"),
        ({"tensors": lambda t: {k: v for k, v in t.items() if "_B" not in k}}, "lacks .*lora_B"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(home, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fsdp_trainer.load(edited(home, "rslora", tmp_path, **changes))


class Dangerous:
    def __reduce__(self):
        return os.getcwd, ()


def test_a_bin_file_is_read_only_if_it_holds_tensors_alone(home, tmp_path):
    theirs, folder = in_peft(home / "rslora-adapter"), edited(home, "rslora", tmp_path, later=None)
    tensors = load_file(folder / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").unlink()
    torch.save(tensors, folder / "adapter_model.bin")
    assert_same_logits(folder, theirs)
    torch.save(tensors | {"more": Dangerous()}, folder / "adapter_model.bin")
    with pytest.raises(UserError, match="could run code"):
        fsdp_trainer.load(folder)


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
def test_stacks_in_the_layout_of_an_older_peft(home, tmp_path, version):
    """Those took the weight [experts, outputs, inputs] for [experts, inputs, outputs]."""

    def transposed(tensors):
        for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
            tensors[key] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)
        return tensors

    folder = edited(home, "qwen3_moe", tmp_path, transposed, peft_version=version)
    assert_same_logits(folder, in_peft(home / "qwen3_moe-adapter"))


@pytest.mark.parametrize(
    ("kind", "parts"), [("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]), ("mixtral", ["w3"])]
)
def test_adapters_on_single_experts_of_transformers_4(tmp_path, kind, parts):
    save(base := tmp_path / "base", kind, **ARCHITECTURES[kind])
    weights, factors = tensors_of(base), {}
    for key, value in weights.items():
        if (layer := key.removesuffix(".weight")).endswith((*parts, ".gate")):
            a, b = 0.1 * torch.randn(2, value.shape[1]), 0.1 * torch.randn(len(value), 2)
            weights[key] = value + 3 * b @ a
            factors[f"base_model.model.{layer}.lora_A.weight"] = a
            factors[f"base_model.model.{layer}.lora_B.weight"] = b
    save_file(weights, shutil.copytree(base, tmp_path / "merged") / "model.safetensors")
    (folder := tmp_path / "adapter").mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": [*parts, "gate"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert_same_logits(folder, reopen(tmp_path / "merged"), f"model.path={base}")


def test_on_a_quantised_base_eval_keeps_it_packed_and_exports_have_16_bits(home, tmp_path):
    base = copy.deepcopy(dequantised("mxfp4"))
    theirs = with_adapters(base, target_modules=["q_proj"], target_parameters=STACKS)
    theirs.peft_config["default"].base_model_name_or_path = str(CHECKPOINTS / "mxfp4")
    theirs.save_pretrained(folder := tmp_path / "adapter", save_embedding_layers=False)
    loaded = builder.load(str(folder), [f"data.val={home}/ids.npy", f"data.seq_len={LENGTH}"])
    assert any(value.dtype == torch.uint8 for value in loaded.backend.model.parameters())
    assert loaded.evaluate()[0] == pytest.approx(loss_of(theirs), 1e-5)

    run = train(tmp_path, SGD | {"model.init_from": str(folder)}).out
    np.testing.assert_allclose(runs.curve(run), plain_steps(theirs), rtol=1e-4)
    out = export(run)
    assert {value.dtype for value in tensors_of(out).values()} == {torch.float16}  # Its config's.
    wanted = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close(reopen(out).state_dict(), wanted, rtol=2**-8, atol=1e-5)


def test_a_merged_stack_is_never_whole_in_fp32(tmp_path, monkeypatch):
    class Widest(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            # A model's stack is made, and never touched, on its way to the meta device.
            is_real = isinstance(out, torch.Tensor) and not out.is_meta
            is_untouched = is_real and out.ndim == 3 and "empty" in function.name()
            if is_real and out.dtype == torch.float32 and not is_untouched:
                self.most = max(self.most, out.numel())
            return out

    sizes = ARCHITECTURES["qwen3_moe"] | {"num_experts": 16, "num_hidden_layers": 1}
    save(tmp_path / "base", "qwen3_moe", **sizes).bfloat16().save_pretrained(tmp_path / "base")
    theirs = with_adapters(reopen(tmp_path / "base"), target_modules=[], target_parameters=STACKS)
    theirs.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr("fsdp_trainer.storage.checkpoint.export.PIECE", 1024)
    with Widest() as widest:
        out = export(tmp_path / "adapter")
    assert widest.most < 16 * 32 * 16
    wanted = theirs.merge_and_unload().state_dict()
    torch.testing.assert_close(reopen(out).state_dict(), wanted, rtol=2**-8, atol=1e-5)
