"""Writes `checkpoints/`: tiny models that each format's own library quantised, and its values.

    pip install --no-deps --target SITE bitsandbytes==0.51.0 auto-gptq==0.7.1 autoawq==0.2.7.post3
    PYTHONPATH=SITE python -m tests.packed.make_checkpoints

transformers writes block FP8. It can only read MXFP4 on a CPU, so those bytes are random.
"""

import json
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.models.common import VOCAB

HERE = Path(__file__).with_name("checkpoints")
GROUP = 16
_SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": None, "initializer_range": 0.1}
_LLAMA = _SMALL | {"intermediate_size": 64, "head_dim": 16, "num_key_value_heads": 2}
_ROUTED = _LLAMA | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
SIZES = {
    "qwen3": _LLAMA | {"attention_bias": True},
    "qwen3_moe": _ROUTED | {"num_experts": 3, "moe_intermediate_size": 32},
    # More than ten, so that their names do not sort as their numbers do.
    "mixtral": _ROUTED | {"num_local_experts": 11, "intermediate_size": 32},
    "gpt_oss": _ROUTED
    | {"num_local_experts": 3, "num_hidden_layers": 2, "num_key_value_heads": 1}
    | {"sliding_window": 3, "intermediate_size": 64},
    # Its feed-forward matrices have more than one block of 256 scales.
    "gpt2": _SMALL
    | {"n_inner": 520, "n_positions": 16}
    | {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")},
}


def inside(package, module):
    """Imports a module without its package's start, which needs an older transformers."""
    parts = f"{package}.{module}".split(".")
    for parent in (".".join(parts[:count]) for count in range(1, len(parts))):
        sys.modules.setdefault(parent, module_from_spec(find_spec(parent)))
    return import_module(".".join(parts))


def save_plain(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for value in model.parameters():
        value.data.add_(torch.randn_like(value), alpha=0.05)
    model.half().save_pretrained(folder)


def read(folder):
    return json.loads(Path(folder, "config.json").read_text()), load_file(
        f"{folder}/model.safetensors"
    )


def write(name, config, tensors, values):
    (folder := HERE / name).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    np.savez_compressed(folder / "values.npz", **{k: v.float().numpy() for k, v in values.items()})


def by_weight(name, kind, quantise, settings, left=()):
    """`quantise` gives a weight's parts, and the library's own values for them."""
    with TemporaryDirectory() as folder:
        save_plain(kind, folder)
        config, tensors = read(folder)
    values = {}
    for key in list(tensors):
        is_matrix = key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight", "_proj"))
        if is_matrix and not any(part in key for part in left):
            parts, values[key] = quantise(key, tensors.pop(key))
            tensors |= parts
    write(name, config | {"quantization_config": settings}, tensors, values)


def mxfp4(key, stack):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, shape, dtype=torch.uint8)
    parts = {f"{key}_blocks": blocks, f"{key}_scales": scales}
    return parts, convert_moe_packed_tensors(blocks, scales)


def fp8(scale_fmt):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = SimpleNamespace(weight_block_size=(8, 16), scale_fmt=scale_fmt)
    owner = SimpleNamespace(quantization_config=config)

    def quantise(key, weight):
        parts = Fp8Quantize(owner).convert({key: weight})
        return parts, Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)

    return quantise


def as_linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def named(key, layer):
    return {key.replace(".weight", f".{name}"): value for name, value in layer.state_dict().items()}


def gptq(sym, desc_act):
    def quantise(key, weight):
        quantiser = inside("auto_gptq", "quantization.quantizer").Quantizer()
        quantiser.configure(4, perchannel=True, sym=sym)
        rows, columns = weight.shape
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        groups = order.argsort() // GROUP
        quantiser.find_params(weight[:, order].float().reshape(-1, GROUP), weight=True)
        scales, zeros = (each.view(rows, -1) for each in (quantiser.scale, quantiser.zero))
        codes = (weight / scales[:, groups]).round() + zeros[:, groups]
        rounded = (codes.clamp(0, 15) - zeros[:, groups]) * scales[:, groups]
        library = inside("auto_gptq", "nn_modules.qlinear.qlinear_cuda")
        layer = library.QuantLinear(4, GROUP, columns, rows, bias=False)
        layer.pack(as_linear(rounded.half()), scales, zeros.clone(), groups.int())
        return named(key, layer), layer.float()(torch.eye(columns)).T

    return quantise


def awq(key, weight):
    groups = weight.float().view(len(weight), -1, GROUP)
    scales = (groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / 15
    zeros = (-groups.amin(2, keepdim=True) / scales).round().clamp(0, 15)
    rounded = (((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales
    library = inside("awq", "modules.linear.gemm")
    layer = library.WQLinear_GEMM.from_linear(
        as_linear(rounded.flatten(1)), 4, GROUP, scales=scales[..., 0].T, zeros=zeros[..., 0].T
    )
    values = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    return named(key, layer), values.T


def bitsandbytes_fp4(key, weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight.float(), blocksize=128, quant_type="fp4")
    parts = {f"{key}.{name}": value for name, value in state.as_dict(packed=True).items()}
    return parts | {key: codes}, dequantize_4bit(codes, state)


def through_transformers(name, kind, **settings):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    with TemporaryDirectory() as plain, TemporaryDirectory() as folder:
        save_plain(kind, plain)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            plain, quantization_config=settings, dtype=torch.float32, device_map="cpu"
        )
        model.save_pretrained(folder)
        values = {
            key: dequantize_4bit(value.data, value.quant_state)
            for key, value in model.named_parameters()
            if hasattr(value, "quant_state")
        }
        # The layers that took the place of Conv1D have a row for each output.
        write(name, *read(folder), {k: v.T if kind == "gpt2" else v for k, v in values.items()})


def main():
    left = {"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
    by_weight("mxfp4", "gpt_oss", mxfp4, {"quant_method": "mxfp4", **left}, ["self_attn"])
    block = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
    left = {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}
    by_weight("fp8", "qwen3_moe", fp8("float"), block | left)
    by_weight("fp8-ue8m0", "qwen3", fp8("ue8m0"), block | {"scale_fmt": "ue8m0"})
    four = {"bits": 4, "group_size": GROUP}
    for name, kind, desc_act in [("gptq", "qwen3", False), ("gptq-desc-act", "qwen3_moe", True)]:
        settings = {"quant_method": "gptq", **four, "sym": not desc_act, "desc_act": desc_act}
        by_weight(name, kind, gptq(not desc_act, desc_act), settings)
    settings = {"quant_method": "awq", **four, "version": "gemm", "zero_point": True}
    by_weight("awq", "mixtral", awq, settings | {"modules_to_not_convert": ["gate"]})
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    by_weight("bnb-fp4", "qwen3_moe", bitsandbytes_fp4, settings)
    nf4, left = {"bnb_4bit_quant_type": "nf4"}, ["lm_head", "model.layers.0.self_attn.v_proj"]
    through_transformers("bnb-nf4", "qwen3", **nf4, llm_int8_skip_modules=left)
    through_transformers("bnb-double", "gpt2", **nf4, bnb_4bit_use_double_quant=True)


if __name__ == "__main__":
    main()
