"""`plan`, `show`, `sample` and distillation, on quantised checkpoints."""

import json

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.base_model import ALONE
from fsdp_trainer.training.builder.teacher import empty_teacher
from tests import runs
from tests.packed.common import CHECKPOINTS, dequantised, read, write
from tests.packed.test_training import folder, recipe  # noqa: F401
from tests.planner.test_plan import planned

SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "num_local_experts": 16}
SIZES |= {"num_experts": 16, "moe_intermediate_size": 1024}


def plan_of(home, config):
    settings = {"model": {"kind": "hf", "path": str(write(home, config))}}
    settings["adapter"] = {"kind": "lora", "rank": 1, "targets": ["q_proj"]}
    (home / "recipe.yaml").write_text(json.dumps(settings))
    line = "--card rtx4080 data.seq_len=64 train.global_batch=1 train.steps=1 eval.every=0"
    return planned(f"{home}/recipe.yaml {line} compile=false")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits"),
    [("mxfp4", 4.25), ("fp8", 8.25), ("gptq-desc-act", 5.3), ("awq", 5.25), ("bnb-fp4", 4.5)],
)
def test_a_plan_needs_only_the_config_and_counts_the_work(name, bits, tmp_path, apart):
    config = read(name)[0]
    config |= {key: size for key, size in SIZES.items() if key in config}
    packed = apart(plan_of, tmp_path / "packed", config)
    plain = apart(plan_of, tmp_path / "plain", config | {"quantization_config": None})
    assert packed["params"] == plain["params"]
    held, whole = (each["device"]["training"]["weights"] for each in (packed, plain))
    assert held / whole == pytest.approx(bits / 16, rel=0.03)
    assert packed["kernels_per_step"] > plain["kernels_per_step"]


def test_show_needs_no_weights(folder, tmp_path, capsys):  # noqa: F811
    config = recipe(folder, f"awq model.path={write(tmp_path, read('awq')[0])}")
    (tmp_path / "recipe.yaml").write_text(config.model_dump_json(exclude_unset=True))
    assert main(["show", str(tmp_path / "recipe.yaml")]) == 0
    assert str(np.load(folder / "tokens.npy")[1]) in capsys.readouterr().out


def test_a_sample_is_that_of_the_dequantised_model(tmp_path):
    dequantised("mxfp4").save_pretrained(tmp_path)
    ours, plain = (
        builder.load(str(name), ["data.tokenizer=bytes", "device=cpu"]).sample(
            "12", tokens=9, temperature=1, top_k=0, chat=False
        )
        for name in (CHECKPOINTS / "mxfp4", tmp_path)
    )
    assert ours == plain


def test_a_teacher_stays_packed_and_teaches_as_its_values_do(folder, tmp_path):  # noqa: F811
    dequantised("fp8").save_pretrained(tmp_path / "plain")
    configs = [
        recipe(folder, f"gptq objective.kind=distill objective.teacher={name} out={tmp_path}/{n}")
        for n, name in enumerate((CHECKPOINTS / "fp8", tmp_path / "plain"))
    ]
    np.testing.assert_allclose(*(runs.curve(fsdp_trainer.train(c).out) for c in configs), rtol=1e-5)
    foretold = empty_teacher(configs[0].changed({"backend.name": "ddp"}))(ALONE).model
    assert not all(value.is_floating_point() for value in foretold.parameters())
