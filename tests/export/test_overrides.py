"""A `model.config` override acts or is refused, and changes nothing else."""

import re
from pathlib import Path

import pytest
import transformers
import yaml

from fsdp_trainer import load_recipe
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from tests.export.helpers import (
    ROWS,
    config_of,
    evaluate,
    export,
    in_old_form,
    loss_of,
    reopen,
    save,
    save_multimodal,
    train,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_THETA = {"rope_type": "default", "rope_theta": 1e6}


def _changed(base, changes):
    before = HFModel(HFConfig(path=str(base))).describe()
    after = HFModel(HFConfig(path=str(base), config=changes)).describe()
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


@pytest.mark.parametrize("old_form", [False, True])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_adding_yarn_keeps_the_rotary_base_and_the_configs_form(tmp_path, key, old_form):
    base = tmp_path / "base"
    save(base, "qwen3", rope_parameters=dict(_THETA))
    config = in_old_form(base, 1e6) if old_form else config_of(base)
    result = train(tmp_path, {"model.config": {key: YARN}, "optim.lr": 0.0})
    out = export(result.out)
    stated = {"rope_scaling": YARN} if old_form else {"rope_parameters": _THETA | YARN}
    assert config_of(out) == config | stated
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters["rope_theta"] == 1e6
    assert result.loss == pytest.approx(loss_of(reopen(out), ROWS[:1]), 1e-5)
    assert result.loss != pytest.approx(loss_of(reopen(base), ROWS[:1]), 1e-4)


def test_the_yarn_recipe_of_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    recipe = yaml.safe_load(re.search(r"```yaml\n(# yarn.yaml.*?)```", page, re.S)[1])
    save(tmp_path / "base", max_position_embeddings=8192)
    config, changes = in_old_form(tmp_path / "base"), recipe["model"]["config"]
    assert load_recipe(recipe).data.seq_len == changes["max_position_embeddings"]
    result = train(tmp_path, {"model.config": changes, "optim.lr": 0.0})
    out = export(result.out)
    assert config_of(out) == config | changes
    assert result.loss == pytest.approx(loss_of(reopen(out), ROWS[:1]), 1e-5)


def test_overrides_act_on_a_stored_run_too(tmp_path, capsys):
    save(tmp_path / "base")
    config, first = in_old_form(tmp_path / "base"), train(tmp_path).out
    words = [f"model.config.rope_scaling.{key}={value}" for key, value in YARN.items()]
    out = export(first, *words)
    assert config_of(out) == config | {"rope_scaling": YARN}
    assert loss_of(reopen(out)) == pytest.approx(evaluate(capsys, first, tmp_path, *words), 1e-5)
    export(first, "model.config.unheard_of=1", status=2)

    chained = {"model.path": None, "model.init_from": str(first)}
    second = train(tmp_path, {**chained, "model.config": {"rope_scaling": YARN}}, "second").out
    assert config_of(export(second)) == config | {"rope_scaling": YARN}


def test_a_multimodal_models_text_settings_need_no_prefix(tmp_path):
    save_multimodal(tmp_path / "base")
    config = config_of(tmp_path / "base")
    out = export(train(tmp_path, {"model.config": {"rms_norm_eps": 0.5, "rope_theta": 77.0}}).out)
    config["text_config"]["rms_norm_eps"] = 0.5
    config["text_config"]["rope_parameters"]["rope_theta"] = 77.0
    assert config_of(out) == config
    with pytest.raises(UserError, match="vision_config: has no effect"):
        _changed(tmp_path / "base", {"vision_config": {"depth": 2}})


_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
_LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("kind", "saved", "changes", "changed"),
    [
        ("llama", _THETA | YARN, {"rope_scaling": None}, _THETA),
        ("llama", _THETA | YARN, {"rope_scaling": {"factor": 2.0}}, _THETA | YARN | {"factor": 2}),
        ("llama", _THETA | YARN, {"rope_theta": 5.0}, _THETA | YARN | {"rope_theta": 5}),
        ("llama", _THETA | YARN | _LLAMA3, {"rope_scaling": YARN}, _THETA | YARN),
        ("llama", _THETA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, _THETA | _LINEAR),
        ("phi", _THETA, {"partial_rotary_factor": 0.25}, _THETA | {"partial_rotary_factor": 0.25}),
    ],
)
def test_rotary_settings_change_one_at_a_time(tmp_path, kind, saved, changes, changed):
    save(tmp_path, kind, rope_parameters=dict(saved))
    assert _changed(tmp_path, changes)["rope_parameters"] == changed


def test_scaling_with_no_layer_type_is_for_full_attention(tmp_path):
    types = ["sliding_attention", "full_attention"]
    rope = save(tmp_path, "gemma3_text", layer_types=types).config.rope_parameters
    wanted = rope | {"full_attention": rope["full_attention"] | _LINEAR}
    assert _changed(tmp_path, {"rope_scaling": _LINEAR}) == {"rope_parameters": wanted}


def test_derived_settings_and_other_names_follow(tmp_path):
    save(tmp_path / "qwen3", "qwen3")
    types = {"layer_types": ["full_attention", "sliding_attention"]}
    assert _changed(tmp_path / "qwen3", _WINDOW) == _WINDOW | types
    save(tmp_path / "gpt2", "gpt2")
    assert _changed(tmp_path / "gpt2", {"num_hidden_layers": 1}) == {"n_layer": 1}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen3", {"sliding_window": 4}, "sliding_window: would have no effect"),
        ("llama", {"sliding_window": 4}, "not a setting of LlamaConfig"),
        ("llama", {"temperature": 0.5}, "not a setting"),
        ("llama", {"torch_dtype": "float16"}, "export --dtype"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "no effect with rope_type=default"),
        ("llama", {"rope_scaling": YARN | {"beta_fats": 8}}, "beta_fats has no effect"),
        ("llama", {"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, "yarm"),
        ("llama", {"rope_scaling": "yarn"}, "must be a mapping"),
        ("gpt2", {"rope_scaling": YARN}, "not a setting of GPT2Config"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tmp_path, kind, changes, message):
    save(tmp_path, kind)
    with pytest.raises(UserError, match=message):
        _changed(tmp_path, changes)


def test_values_marked_as_a_saved_config_are_merged_plainly(tmp_path):
    """Stored runs in which `rope_scaling` reset the base to 10,000 rely on this."""
    save(tmp_path / "base", "qwen3", rope_parameters=dict(_THETA))
    values = {"rope_scaling": YARN, "transformers_version": "5"}
    result = train(tmp_path, {"model.config": values, "optim.lr": 0})
    exported = reopen(export(result.out))
    assert exported.config.rope_parameters["rope_theta"] == 1e4
    assert result.loss == pytest.approx(loss_of(exported, ROWS[:1]), 1e-5)
