"""Where an `hf` model's config and first weights come from."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel, read_folder
from fsdp_trainer.tensors import PIECE, named_parameters, read_whole
from tests.models.common import LargestTensor, filled, load, make_batch, reference, tiny_config


def _assert_holds(ours, theirs):
    torch.testing.assert_close(named_parameters(ours), named_parameters(theirs), rtol=0, atol=0)


def _saved(folder, kind, change=None):
    model = reference(kind)
    model.save_pretrained(folder)
    if change:
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return model


def _without(part):
    return lambda state: {name: value for name, value in state.items() if part not in name}


def test_shards_in_bf16_with_experts_apart(tmp_path):
    theirs = reference("mixtral").bfloat16()
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    parts = sorted(tmp_path.glob("*.safetensors"))
    assert len(parts) > 5
    _assert_holds(load(tmp_path), theirs.float())
    parts[2].unlink()
    with pytest.raises(UserError, match=parts[2].name):
        load(tmp_path)


def test_names_without_the_prefix_and_old_buffers(tmp_path, caplog):
    def as_gpt2_was_saved(state):
        state = {name.removeprefix("transformer."): value for name, value in state.items()}
        return {**state, "h.0.attn.bias": torch.ones(4), "h.0.attn.masked_bias": torch.ones(())}

    theirs = _saved(tmp_path, "gpt2", as_gpt2_was_saved)
    _assert_holds(load(tmp_path), theirs)
    assert "no use" not in caplog.text


def test_a_tied_weight_may_be_saved_under_either_name_or_both(tmp_path):
    embedding = "model.embed_tokens.weight"
    for change in (
        lambda state: {"lm_head.weight": state.pop(embedding), **state},
        lambda state: {"lm_head.weight": state[embedding].clone(), **state},
    ):
        theirs = _saved(tmp_path, "qwen3", change)
        _assert_holds(load(tmp_path), theirs)
    _saved(tmp_path, "qwen3", lambda state: {"lm_head.weight": state[embedding] + 1, **state})
    with pytest.raises(UserError, match="tie_word_embeddings"):
        load(tmp_path)


@pytest.mark.parametrize("archive", [True, False])
def test_pytorch_model_bin(tmp_path, archive, reads_unzipped_pickles):
    theirs = reference("qwen3")
    theirs.config.save_pretrained(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(theirs.state_dict(), file, _use_new_zipfile_serialization=archive)
    if archive or reads_unzipped_pickles:
        _assert_holds(load(tmp_path), theirs)
    else:
        with pytest.raises(UserError, match="before zip archives"):
            load(tmp_path)
    torch.save({"weight": tmp_path}, file, _use_new_zipfile_serialization=archive)
    with pytest.raises(UserError, match="more than tensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "config", "message"),
    [
        ("llama", _without("lm_head"), {}, "lacks 1 .* lm_head.weight"),
        ("llama", None, {"num_hidden_layers": 3}, "lacks 9"),
        ("llama", None, {"intermediate_size": 40}, r"shape \[32, 48\], but .* \[32, 40\]"),
        ("mixtral", _without("experts.3."), {}, r"shape \[11, "),
        ("mixtral", _without("experts.3.w1"), {}, "do not fit"),
    ],
)
def test_a_missing_or_misshapen_weight_is_an_error(tmp_path, kind, change, config, message):
    _saved(tmp_path, kind, change)
    with pytest.raises(UserError, match=message):
        load(tmp_path, config=config)


def test_fewer_layers_than_were_saved_are_announced(tmp_path, caplog):
    _saved(tmp_path, "qwen3")
    assert len(load(tmp_path, config={"num_hidden_layers": 1}).blocks()) == 1
    assert "no use for 11 weights" in caplog.text


def test_read_folder_gives_ranges_for_a_model_made_from_a_config(tmp_path):
    theirs, name = _saved(tmp_path, "qwen3_moe"), "model.layers.1.mlp.experts.gate_up_proj"
    source = read_folder(HFModel(HFConfig(config=tiny_config("qwen3_moe"))), tmp_path)
    assert torch.equal(source.read(name, 5, 1500), theirs.get_parameter(name).flatten()[5:1500])


def test_a_config_alone_gives_random_weights_only_on_request(tmp_path):
    reference("llama").config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="model.pretrained=false"):
        load(tmp_path)
    _assert_holds(load(tmp_path, pretrained=False), load(tmp_path / "config.json"))


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "gemma2", "mixtral", "mamba", "apertus"])
def test_random_weights_follow_the_models_own_rules_and_the_seed_alone(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    # Apertus sets its activations' weights only in their constructor.
    config = tiny_config(kind)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    state = torch.get_rng_state()
    ours = filled(HFModel(HFConfig(config=config)), seed=3)
    assert torch.equal(state, torch.get_rng_state())
    again, other = (HFModel(HFConfig(config=config)).initial_weights(seed) for seed in (3, 4))
    for name, value in reversed(named_parameters(ours).items()):
        wanted = theirs.get_parameter(name).detach()
        assert torch.equal(read_whole(again, name), value)
        if torch.equal(read_whole(other, name), value):
            torch.testing.assert_close(value, wanted.float())
        else:
            error = 6 / math.sqrt(value.numel())
            assert value.std().item() == pytest.approx(wanted.std().item(), rel=error), name
            assert abs(value.mean() - wanted.mean()) < error * wanted.std(), name


def test_a_rule_that_treats_part_of_a_weight_differently_is_followed():
    model = HFModel(HFConfig(config=tiny_config("llama", pad_token_id=5)))
    embedding = read_whole(model.initial_weights(0), "model.embed_tokens.weight")
    assert (embedding == 0).all(1).nonzero().tolist() == [[5]]


def test_a_range_of_a_random_weight_is_drawn_without_the_rest():
    weights = HFModel(HFConfig(path="Qwen/Qwen3-1.7B-Base", pretrained=False)).initial_weights(0)
    with LargestTensor() as largest:
        piece = weights.read("model.embed_tokens.weight", 10**8, 10**8 + 9999)
    assert largest.elements <= 2 * PIECE
    assert piece.std().item() == pytest.approx(0.02, rel=0.05)


def test_the_recipes_qwen3_is_built_without_a_download(monkeypatch):
    import transformers

    monkeypatch.delattr(transformers.PreTrainedConfig, "get_config_dict")
    monkeypatch.delattr(transformers.utils, "cached_file")
    model = HFModel(HFConfig(path="Qwen/Qwen3-1.7B-Base"))
    assert all(p.is_meta for p in model.parameters())
    assert all(not b.is_meta and b.dtype == torch.float32 for b in model.buffers())
    assert sum(map(math.prod, model.initial_weights(0).shapes.values())) == 1_720_574_976
    assert model.describe()["rope_parameters"]["rope_theta"] == 1e6
    assert model.flops_per_token(2048) == pytest.approx(6 * (1.7205e9 + 28 * 2048**2), rel=1e-3)


def test_an_older_spelling_overrides_the_newer_one_in_the_file(tmp_path):
    reference("llama").config.save_pretrained(tmp_path)
    model = HFModel(HFConfig(path=str(tmp_path), config={"rope_theta": 77.0}))
    assert model.describe()["rope_parameters"]["rope_theta"] == 77


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no model is named"),
        ({"path": "./no/such/folder"}, "no config can be read"),
        ({"config": {"model_type": "qwen-3"}}, "Did you mean qwen3"),
        ({"config": {"model_type": "vit"}}, "cannot build a causal"),
        ({"config": tiny_config("llama", hiden_size=8)}, "Did you mean hidden_size"),
        ({"config": tiny_config("llama", hidden_size="wide")}, "hidden_size"),
        ({"config": tiny_config("llama", quantization_config={"bits": 4})}, "quantised"),
    ],
)
def test_mistakes_name_their_cause(settings, message):
    with pytest.raises(UserError, match=message):
        HFModel(HFConfig(**settings))


_OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_folders_own_code_runs_only_on_request(tmp_path):
    theirs, file = _saved(tmp_path / "own", "llama"), tmp_path / "own" / "config.json"
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    file.with_name("own.py").write_text(_OWN_CODE)
    changed = {**json.loads(file.read_text()), "model_type": "own", "auto_map": code}
    file.write_text(json.dumps(changed))
    with pytest.raises(UserError, match="trust_remote_code=true"):
        load(file.parent)
    assert not (tmp_path / "modules").exists()
    ours = load(file.parent, trust_remote_code=True)
    _assert_holds(ours, theirs)
    rebuilt = filled(HFModel(HFConfig(config=ours.describe(), trust_remote_code=True)))
    assert type(rebuilt.wrapped).__name__ == "OwnModel" and rebuilt(make_batch()).loss > 0


def test_a_published_model_gives_transformers_loss():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokens = tokenizer("The capital of France is Paris.", return_tensors="pt").input_ids
    with torch.no_grad():
        wanted = theirs(tokens, labels=tokens).loss
        del theirs
        loss = load(name)(Batch(tokens[:, :-1], tokens[:, 1:])).loss / (tokens.numel() - 1)
    torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=0)
    assert loss < 5


def test_a_name_whose_config_cannot_be_fetched_is_named(monkeypatch):
    monkeypatch.setattr("fsdp_trainer.models.hf.files.download", lambda *_: None)
    with pytest.raises(UserError, match="no config.json can be fetched for some/model"):
        HFModel(HFConfig(path="some/model"))
