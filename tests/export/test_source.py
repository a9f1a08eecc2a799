"""An export is its source with new weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf import files
from fsdp_trainer.storage.checkpoint.format import MANIFEST, Checkpoint, manifest_text
from tests.export.helpers import (
    ROWS,
    TEMPLATE,
    config_of,
    evaluate,
    export,
    files_of,
    in_old_form,
    loss_of,
    reopen,
    save,
    save_multimodal,
    tensors_of,
    train,
    words,
)
from tests.runs import records


def _change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def _from(model):
    return {"model.path": None, "model.init_from": str(model)}


def test_it_keeps_the_keys_that_older_readers_use(tmp_path):
    save(tmp_path / "base")
    config = in_old_form(tmp_path / "base")
    run = train(tmp_path).out
    assert config_of(export(run)) == config
    narrow = export(run, "--dtype", "fp16")
    assert config_of(narrow) == config | {"torch_dtype": "float16"}
    assert {value.dtype for value in tensors_of(narrow).values()} == {torch.float16}


def test_it_keeps_the_stop_tokens_and_sampling_defaults(tmp_path):
    save(tmp_path / "base")
    stated = transformers.GenerationConfig(eos_token_id=[0, 7], do_sample=True, temperature=0.6)
    stated.save_pretrained(tmp_path / "base")
    got = reopen(export(train(tmp_path).out)).generation_config
    assert (got.eos_token_id, got.temperature) == ([0, 7], 0.6)


@pytest.mark.parametrize("pretrained", [True, False])
def test_it_generates_after_training_with_the_balance_loss(tmp_path, pretrained):
    save(tmp_path / "base", "mixtral", num_local_experts=4)
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.01, "use_cache": False}
    if not pretrained:
        changes = config_of(tmp_path / "base") | changes
    path = {} if pretrained else {"model.path": None}
    out = export(train(tmp_path, {"model.config": changes, **path}).out)
    assert config_of(out) == config_of(tmp_path / "base") or not pretrained
    assert config_of(out)["use_cache"] and not config_of(out)["output_router_logits"]
    prompts = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
    assert reopen(out).generate(prompts, attention_mask=prompts != 0, **lengths).shape == (2, 8)


def test_untrained_parts_last_through_a_chain_whose_earlier_links_are_gone(tmp_path, capsys):
    base = tmp_path / "base"
    save_multimodal(base)
    _change_tensors(base, lambda state: {**state, "mtp.fc.weight": torch.ones(3, 3).half()})
    source, config = tensors_of(base), config_of(base)
    first = train(tmp_path, out="first").out
    shutil.rmtree(base)
    second = train(tmp_path, {**_from(first), "adapter.kind": "lora"}, "second").out
    third = train(tmp_path, _from(second), "third").out
    for earlier in (first, second):
        shutil.rmtree(earlier)
    fourth = train(tmp_path, _from(export(third)), "fourth").out
    last = train(tmp_path, {"model.path": None, "train.continue_from": str(fourth)}, "last").out
    shutil.rmtree(fourth)

    out = export(last)
    saved = tensors_of(out)
    assert saved.keys() == source.keys() and config_of(out) == config
    for name, value in source.items():
        assert torch.equal(saved[name], value) == ("visual" in name or "mtp" in name), name
    assert loss_of(reopen(out)) == pytest.approx(evaluate(capsys, last, tmp_path), 1e-5)


def test_a_run_with_no_copy_uses_the_original_wherever_it_now_is(tmp_path, caplog, capsys):
    """Runs of the first release kept none."""
    source = save_multimodal(tmp_path / "base").state_dict()
    run = train(tmp_path).out
    for folder in list(run.rglob("source-files")):
        shutil.rmtree(folder)
    (checkpoint,) = (run / "checkpoints").iterdir()
    manifest = Checkpoint.open(checkpoint).manifest
    files = {name: file for name, file in manifest["files"].items() if "/" not in name}
    (checkpoint / MANIFEST).write_text(manifest_text(manifest | {"version": 1, "files": files}))
    assert tensors_of(export(run)).keys() == source.keys()
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert tensors_of(export(run, f"model.path={moved}")).keys() == source.keys()
    capsys.readouterr()

    save(tmp_path / "base")  # Another model now stands in its place.
    bare = export(run)
    assert "lacks its source's other files" in caplog.text + capsys.readouterr().err
    assert loss_of(reopen(bare)) == pytest.approx(evaluate(capsys, run, tmp_path), 1e-5)


def test_names_dtypes_tied_copies_and_shards_are_the_sources(tmp_path):
    base = tmp_path / "base"
    save(base, "gpt2")

    def as_published(state):
        state = {name.removeprefix("transformer."): value for name, value in state.items()}
        state["lm_head.weight"] = state["wte.weight"]
        return {
            name: value.clone() if "ln_" in name else value.half() for name, value in state.items()
        }

    _change_tensors(base, as_published)
    source = tensors_of(base)
    saved = tensors_of(export(train(tmp_path).out, "--dtype", "fp16"))
    assert {k: v.dtype for k, v in saved.items()} == {k: v.dtype for k, v in source.items()}
    assert torch.equal(saved["lm_head.weight"], saved["wte.weight"])
    assert not torch.equal(saved["wte.weight"], source["wte.weight"])

    shutil.rmtree(base)
    save(tmp_path / "whole", "mixtral").save_pretrained(base, max_shard_size="40KB")
    out, index = export(train(tmp_path, out="sharded").out), "model.safetensors.index.json"
    assert config_of(out, index)["weight_map"] == config_of(base, index)["weight_map"]


def test_only_the_files_that_a_model_needs_are_kept(tmp_path):
    base = tmp_path / "base"
    torch.save(save(base).state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    before = files_of(base) - {"pytorch_model.bin"}
    kept = {"README.md", "LICENSE", ".gitattributes", "processor_config.json", "LICENSE-MODEL.txt"}
    kept |= {"USAGE_POLICY"}  # gpt-oss's
    stale = {"tf_model.h5", "flax_model.msgpack.index.json", "model-q4.gguf", "adapter_config.json"}
    stale |= {"onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth"}
    private = {".git/HEAD", ".env", "secrets.env", "chats.jsonl", "logs/train.log", "train.py"}
    private |= {"notes.md", "token.json", "db_config.json", "license_key.txt", "logs/README.md"}
    for name in kept | stale | private:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    run = train(tmp_path, out="base/run").out
    assert files_of(export(run)) == before | kept | {"model.safetensors", "fsdp_trainer.json"}
    assert not list(run.rglob("secrets.env"))


def test_a_repositorys_cached_files_stand_in_when_it_is_offline(tmp_path, monkeypatch):
    def offline(name):
        raise OSError("offline")

    save(tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.list_repo_files", offline)
    monkeypatch.setattr(files, "download", lambda repository, name: tmp_path / "cache" / name)
    assert "generation_config.json" in files.other_files("someone/model")


def test_a_model_with_random_weights_keeps_the_form_of_its_config(tmp_path):
    save(tmp_path / "base")
    config = in_old_form(tmp_path / "base")
    run = train(tmp_path, {"model.pretrained": False}).out
    shutil.rmtree(tmp_path / "base")
    assert config_of(export(run)) == config


def test_layers_that_were_cut_off_stay_out(tmp_path):
    save(tmp_path / "base", "qwen3")
    out = export(train(tmp_path, {"model.config": {"num_hidden_layers": 1}}).out)
    changed = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    assert config_of(out) == config_of(tmp_path / "base") | changed
    assert not any(reopen(out, output_loading_info=True)[1].values())


def test_a_tokenizer_that_the_run_changed_replaces_the_sources(tmp_path):
    base, other = tmp_path / "base", words()
    save(base)
    (base / "special_tokens_map.json").write_text('{"eos_token": "w0"}')
    other.eos_token, other.chat_template = "w9", TEMPLATE
    other.init_kwargs["end_of_turn_ids"] = [11]
    other.save_pretrained(tmp_path / "other")
    out = export(train(tmp_path, {"data.tokenizer": str(tmp_path / "other")}).out)
    got = transformers.AutoTokenizer.from_pretrained(out)
    assert (got.eos_token, got.chat_template) == ("w9", TEMPLATE)
    assert reopen(out).generation_config.eos_token_id == [0, 11, 9]


def test_weights_that_overflow_fp16_are_refused(tmp_path, capsys):
    save(tmp_path / "base")
    _change_tensors(tmp_path / "base", lambda s: s | {"model.norm.weight": torch.full([32], 1e5)})
    assert not export(tmp_path / "base", "--dtype", "fp16", status=2).exists()
    assert "model.norm.weight has values too large" in capsys.readouterr().err


_OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from .names import NAME

class OwnConfig(LlamaConfig):
    model_type = NAME

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_comes_along(tmp_path, capsys):
    base, trust = tmp_path / "base", "model.trust_remote_code=true"
    save(base)
    for name, text in {"own": _OWN_CODE, "names": "NAME = 'own'", "upload": "KEY = 1"}.items():
        (base / f"{name}.py").write_text(text)
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = config_of(base) | {"model_type": "own", "auto_map": code}
    (base / "config.json").write_text(json.dumps(config))
    run = train(tmp_path, {"model.trust_remote_code": True}).out
    shutil.rmtree(base)
    export(run, status=2)
    out = export(run, trust)
    assert config_of(out) == config
    assert {path.name for path in out.glob("*.py")} == {"own.py", "names.py"}
    loss = loss_of(reopen(out, trust_remote_code=True))
    assert loss == pytest.approx(evaluate(capsys, run, tmp_path, trust), 1e-5)


def test_an_adapter_runs_file_does_not_grant_trust(tmp_path):
    save(base := tmp_path / "base")
    run = train(tmp_path, {"model.trust_remote_code": True, "adapter.kind": "lora"}).out
    (base / "unwanted.py").write_text("raise SystemExit('The code ran.')")
    code = {"auto_map": {"AutoConfig": "unwanted.Config"}}
    (base / "config.json").write_text(json.dumps(config_of(base) | code))
    export(run)
    export(run, "--adapter")


def test_an_adapter_of_random_weights_is_refused(tmp_path, capsys):
    save(tmp_path / "base")
    run = train(tmp_path, {"model.pretrained": False, "adapter.kind": "lora"}).out
    export(run, "--adapter", status=2)
    assert "random weights" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["model.path", "model.init_from"])
def test_an_adapter_run_opens_after_its_base_has_moved(tmp_path, capsys, key):
    save(tmp_path / "base")
    recipe = {"model.path": None, key: str(tmp_path / "base"), "adapter.kind": "lora"}
    recipe |= {"train.steps": 2, "train.stop_after": 1}
    run = train(tmp_path, recipe).out
    loss, moved = evaluate(capsys, run, tmp_path), (tmp_path / "base").rename(tmp_path / "moved")
    export(run, status=2)
    assert "model.path=PATH" in capsys.readouterr().err

    assert evaluate(capsys, run, tmp_path, f"{key}={moved}") == loss
    assert loss_of(reopen(export(run, f"model.path={moved}"))) == pytest.approx(loss, 1e-5)
    adapter = config_of(export(run, f"{key}={moved}", "--adapter"), "adapter_config.json")
    assert adapter["base_model_name_or_path"] == str(moved)

    _change_tensors(
        shutil.copytree(moved, tmp_path / "other"), lambda s: {k: -v for k, v in s.items()}
    )
    with pytest.raises(UserError, match="no longer holds the weights"):
        train(tmp_path, recipe | {key: str(tmp_path / "other")}, resume=True)
    recipe |= {key: str(moved), "train.stop_after": None}
    assert train(tmp_path, recipe, resume=True).step == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "trained with adapter.kind"),
        ({"adapter.kind": "lora", "model.config": {"rope_theta": 5.0}}, "rope_parameters"),
        ({"adapter.kind": "lora", "model.vocab_size": 65}, "grown embedding"),
    ],
)
def test_adapters_that_peft_could_not_reproduce_are_refused(tmp_path, capsys, changes, message):
    save(tmp_path / "base")
    assert not export(train(tmp_path, changes).out, "--adapter", status=2).exists()
    assert message in capsys.readouterr().err


def test_an_adapter_on_a_gpt_opens_on_that_gpts_export(tmp_path, capsys):
    from peft import PeftModel

    gpt = {"model.kind": "gpt", "model.path": None, "data.tokenizer": "bytes"}
    gpt |= {"model.d_model": 16, "model.n_layers": 2, "model.n_heads": 2}
    base = export(train(tmp_path, gpt, "first").out)
    assert config_of(base)["max_position_embeddings"] == ROWS.shape[1] - 1
    adapter = {"adapter.kind": "lora", "adapter.targets": ["layers.1.mlp.up_proj"]}
    run = train(tmp_path, gpt | adapter | _from(base)).out
    adapted = PeftModel.from_pretrained(reopen(base), export(run, "--adapter"))
    assert loss_of(adapted) == pytest.approx(evaluate(capsys, run, tmp_path), 1e-5)


def test_a_module_that_was_passed_to_train_keeps_its_generation_config(tmp_path):
    model = save(tmp_path / "base")
    model.generation_config.update(eos_token_id=[0, 9], do_sample=True, temperature=0.6)
    run = train(tmp_path, {"model.kind": None, "model.path": None}, model=model).out
    settings = reopen(export(run)).generation_config
    assert (settings.eos_token_id, settings.temperature) == ([0, 9], 0.6)


def test_an_adapter_on_a_run_names_no_base_that_peft_cannot_open(tmp_path, caplog):
    save(tmp_path / "base")
    first = train(tmp_path, out="first").out
    run = train(tmp_path, {"model.init_from": str(first), "adapter.kind": "lora"}).out
    config = config_of(export(run, "--adapter"), "adapter_config.json")
    assert config["base_model_name_or_path"] is None and "step-00000001. Export it" in caplog.text


def test_best_takes_the_checkpoint_with_the_lowest_validation_loss(tmp_path):
    save(tmp_path / "base", initializer_range=0.02)
    often = {"train.steps": 6, "train.global_batch": 8, "eval.every": 1, "checkpoint.every": 1}
    run = train(tmp_path, often | {"data.val": str(tmp_path / "val.npy"), "optim.lr": 0.05}).out
    losses = [record["val_loss"] for record in records(run, "eval")]
    assert min(losses) < losses[-1]
    assert loss_of(reopen(export(run, "--best")), ROWS.flip(0, 1)) == pytest.approx(
        min(losses), 1e-5
    )
    assert not export(tmp_path / "base", "--best", status=2).exists()
