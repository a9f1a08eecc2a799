"""Each format's weights against those of the library that defines it, and files that are wrong."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.models import plain_model
from fsdp_trainer.packed import PackedWeight, packed_weight
from fsdp_trainer.packed.formats import MXFP4, BlockFP8
from fsdp_trainer.tensors import read_whole, stored_name
from fsdp_trainer.training import builder
from fsdp_trainer.transforms.quantised import pack_blocks, packed
from tests.kernels.forms import every_form, form  # noqa: F401
from tests.packed.common import CHECKPOINTS, NAMES, copy, dequantised, library_values, read, write
from tests.weights import materialise

LIKE = torch.empty(0, 0)
Q_PROJ = "model.layers.0.self_attn.q_proj"
STACK = "model.layers.1.mlp.experts.down_proj"


def config_of(folder, *overrides):
    return load_recipe({"model": {"kind": "hf", "path": str(folder)}}, overrides)


def all_weights(folder):
    weights = plain_model(config_of(folder)).initial_weights(0)
    return {name: read_whole(weights, name).float() for name in weights.shapes}


def packed_weights(folder):
    model = plain_model(config := config_of(folder))
    weights = packed(model, "full", model.initial_weights(0))
    pack_blocks(model, config)
    materialise(model, weights)
    return {
        stored_name(f"{path}.{key}"): packed_weight(module, key)
        for path, module in model.named_modules()
        for key in getattr(module, "packed_weights", ())
    }


def assert_reads_as(folder, name):
    wanted = dict(dequantised(name).named_parameters())
    torch.testing.assert_close(all_weights(folder), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_weights_load_as_the_library_dequantises_them(name):
    assert_reads_as(CHECKPOINTS / name, name)


@every_form
@pytest.mark.parametrize("name", NAMES)
def test_packed_weights_and_slices_of_experts_are_the_library_s(name, form):  # noqa: F811
    held = packed_weights(CHECKPOINTS / name)
    quantised = sum(value.numel() for value in library_values(name).values())
    assert sum(torch.Size(weight.shape).numel() for weight in held.values()) == quantised
    for key, weight in held.items():
        wanted = dequantised(name).get_parameter(key)
        assert torch.equal(weight.matrix(LIKE), wanted), key
        if wanted.ndim == 3:
            assert torch.equal(weight.experts(1, 3, LIKE.half()), wanted[1:3].half()), key


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_transformers_reads_the_same_from_the_whole_folder(name):
    import transformers

    kind = transformers.Mxfp4Config if name == "mxfp4" else transformers.FineGrainedFP8Config
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINTS / name, quantization_config=kind(dequantize=True), dtype=torch.float32
    )
    wanted = {key: value.float() for key, value in theirs.named_parameters()}
    torch.testing.assert_close(all_weights(CHECKPOINTS / name), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mxfp4", "awq", "bnb-double"])
def test_any_range_reads_as_the_whole_does_and_parts_are_the_file_s_bytes(name):
    plain = plain_model(config_of(CHECKPOINTS / name))
    parts, file = plain.stored_parts(), (CHECKPOINTS / name / "model.safetensors").read_bytes()
    for source in (parts, plain.initial_weights(0)):
        for key in source.shapes:
            whole = read_whole(source, key).flatten()
            start, stop = len(whole) // 7 + 1, len(whole) - 1
            assert torch.equal(source.read(key, start, stop), whole[start:stop])
            assert not len(source.read(key, start, start))
    for key in (key for key in parts.shapes if not key.endswith("offset")):
        if name != "mxfp4" and "experts" in key:  # Each expert lies apart.
            assert parts.extent(key) is None
            continue
        runs = file[parts.extent(key).offset :][: math.prod(parts.shapes[key])]
        assert runs == read_whole(parts, key).numpy().tobytes()


def test_mxfp4_has_transformers_value_for_every_code_and_exponent():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).repeat(1, 253, 1, 1)
    scales = torch.arange(253, dtype=torch.uint8).view(1, 253, 1).repeat(1, 1, 16)
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    ours = PackedWeight(MXFP4(transposed=True), wanted.shape, (blocks, scales, MXFP4().table()))
    assert torch.equal(ours.matrix(LIKE), wanted)


def test_fp8_blocks_may_be_short_and_have_16_bit_scales():
    codes, grid = torch.randn(20, 44).to(torch.float8_e4m3fn), torch.rand(3, 3).bfloat16()
    fp8 = replace(BlockFP8(block=(8, 16)), scale_type=torch.bfloat16)
    parts = (codes.view(torch.uint8), grid.view(torch.uint8), fp8.table())
    wanted = codes.float() * torch.kron(grid.float(), torch.ones(8, 16))[:20, :44]
    assert torch.equal(PackedWeight(fp8, (20, 44), parts).matrix(LIKE), wanted)


def test_gptq_s_second_version_stores_zero_points_as_they_are(tmp_path):
    """The change is gptqmodel's own, from the first version to the second."""
    config, tensors = read("gptq-desc-act")
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    tensors |= {key: value + 0x11111111 for key, value in tensors.items() if "qzeros" in key}
    assert_reads_as(write(tmp_path, config, tensors), "gptq-desc-act")


def test_gptq_follows_its_index_whatever_the_config_says_and_may_have_none(tmp_path):
    config, tensors = read("gptq-desc-act")
    config["quantization_config"]["desc_act"] = False
    assert_reads_as(write(tmp_path, config, tensors), "gptq-desc-act")
    config, tensors = read("gptq")
    older = {key: value for key, value in tensors.items() if "g_idx" not in key}
    assert_reads_as(write(tmp_path, config, older), "gptq")


def test_a_weight_s_parts_may_lie_in_several_files(tmp_path):
    config, tensors = read("awq")
    homes = {key: f"{key.endswith('scales')}.safetensors" for key in tensors}
    for home in set(homes.values()):
        save_file({key: tensors[key] for key in homes if homes[key] == home}, tmp_path / home)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_reads_as(write(tmp_path, config), "awq")


def test_experts_that_are_partly_plain_are_dequantised_as_they_load(tmp_path):
    (config, tensors), key = read("fp8"), "model.layers.0.mlp.experts.1.up_proj.weight"
    del tensors[f"{key}_scale_inv"]
    write(tmp_path, config, tensors | {key: library_values("fp8")[key]})
    assert_reads_as(tmp_path, "fp8")
    stacks = [name for name in packed_weights(tmp_path) if "experts" in name]
    assert stacks == ["model.layers.0.mlp.experts.down_proj"]


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"bnb-fp4", "fp8-ue8m0"}))
def test_the_config_alone_foretells_what_is_held(name, tmp_path):
    """Those two have a block size and a type of scales that only their files give."""
    foretold, real = (
        builder.build_model(config_of(folder, "adapter.kind=lora")).state_dict()
        for folder in (write(tmp_path, read(name)[0]), CHECKPOINTS / name)
    )
    assert {k: v.nbytes for k, v in foretold.items()} == {k: v.nbytes for k, v in real.items()}


SCALES = {
    "mxfp4": f"{STACK}_scales",
    "fp8": f"{Q_PROJ}.weight_scale_inv",
    "gptq": f"{Q_PROJ}.scales",
    "awq": f"{Q_PROJ}.scales",
    "bnb-nf4": f"{Q_PROJ}.weight.absmax",
    "bnb-double": "transformer.h.0.mlp.c_fc.weight.nested_absmax",
}


@pytest.mark.parametrize(("name", "key"), SCALES.items())
def test_missing_or_misshapen_scales_are_named(name, key, tmp_path):
    config, tensors = read(name)
    scales = tensors.pop(key)
    for changes, message in [
        ({}, f"lacks {key}"),
        ({key: scales[..., 1:].contiguous()}, f"{key} has the shape"),
        ({key: scales.long()}, f"{key} is torch.int64"),
    ]:
        with pytest.raises(UserError, match=f"{tmp_path}: {message}"):
            all_weights(write(tmp_path, config, tensors | changes))


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gptq", f"{Q_PROJ}.g_idx", torch.full([32], 2).int(), "g_idx names groups"),
        ("gptq-desc-act", f"{Q_PROJ}.g_idx", None, "lacks .*g_idx"),
        ("awq", f"{Q_PROJ}.qweight", None, "lacks .*qweight"),
        ("awq", "model.layers.0.mlp.act.scales", torch.ones(3), "holds .*act.scales"),
        ("bnb-nf4", f"{Q_PROJ}.weight.quant_state.bitsandbytes__nf4", None, "lacks .*quant_state"),
        (
            "bnb-nf4",
            f"{Q_PROJ}.weight.quant_state.bitsandbytes__nf4",
            torch.zeros(9, dtype=torch.uint8),
            "does not describe a matrix",
        ),
    ],
)
def test_other_damage_is_named(name, key, value, message, tmp_path):
    config, tensors = read(name)
    tensors = {k: v for k, v in (tensors | {key: value}).items() if v is not None}
    with pytest.raises(UserError, match=message):
        all_weights(write(tmp_path, config, tensors))


def test_a_truncated_file_is_named(tmp_path):
    file = copy("mxfp4", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{file}: cannot be read"):
        builder.build_model(config_of(file.parent, "adapter.kind=lora"))


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "gptq", "bnb-nf4"])
def test_codes_are_never_taken_for_weights(name, tmp_path):
    config, tensors = read(name)
    del config["quantization_config"]
    with pytest.raises(UserError, match="no quantization_config"):
        all_weights(write(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
        ({"load_in_8bit": True}, r"bitsandbytes \(8 bits\)"),
        ({"quant_method": "gptq", "bits": 8}, r"gptq \(bits=8\)"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 3}}}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version=GEMV"),
        ({"quant_method": "awq", "bits": 4, "zero_point": False}, "zero_point=False"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size=null"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "static"),
    ],
)
def test_any_other_format_is_refused_by_name(settings, named, tmp_path):
    write(tmp_path, read("gptq")[0] | {"quantization_config": settings})
    with pytest.raises(UserError, match=f"model.path: {tmp_path} is quantised with .*{named}"):
        plain_model(config_of(tmp_path))
