"""The types of an export's weights."""

import pytest
import torch
from safetensors.torch import save_file

from fsdp_trainer.tensors import read_whole
from fsdp_trainer.training.builder.stored import open_stored
from tests.export.helpers import config_of, export, save, tensors_of, train
from tests.export.test_architectures import ARCHITECTURES


def _in_fp32(tensors):
    return {name for name, value in tensors.items() if value.dtype == torch.float32}


def test_an_fp32_run_on_a_bf16_source_keeps_all_of_its_update(tmp_path):
    save(tmp_path / "base").bfloat16().save_pretrained(tmp_path / "base")
    run = train(tmp_path, {"optim.lr": 1e-5}).out
    weights = open_stored(str(run)).checkpoint.section("weights")
    exact = {name: read_whole(weights, name) for name in weights.shapes}
    torch.testing.assert_close(tensors_of(out := export(run)), exact, rtol=0, atol=0)
    assert config_of(out)["dtype"] == "float32"
    assert not _in_fp32(tensors_of(export(tmp_path / "base")))


def test_a_bf16_run_is_exported_in_bf16(tmp_path):
    save(tmp_path / "base")
    out = export(train(tmp_path, {"precision": "bf16"}).out)
    assert {value.dtype for value in tensors_of(out).values()} == {torch.bfloat16}
    assert config_of(out)["dtype"] == "bfloat16"


@pytest.mark.parametrize(("kind", "name"), [("deepseek_v3", "bf16"), ("gpt_oss", "fp16")])
def test_what_transformers_loads_in_fp32_stays_so(tmp_path, kind, name):
    model = save(tmp_path / "base", kind, **ARCHITECTURES[kind])
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    wanted = _in_fp32(type(model).from_pretrained(tmp_path / "base", dtype=dtype).state_dict())
    assert wanted and _in_fp32(tensors_of(export(tmp_path / "base", "--dtype", name))) == wanted


def test_what_a_16_bit_source_holds_in_fp32_stays_so(tmp_path):
    save(base := tmp_path / "base", "mamba", state_size=4)
    source = {n: t if "A_log" in n else t.bfloat16() for n, t in tensors_of(base).items()}
    save_file(source, base / "model.safetensors")
    out = export(train(tmp_path).out, "--dtype", "bf16")
    assert _in_fp32(tensors_of(out)) == _in_fp32(source)
