"""Many architectures through load, a step at learning rate 0, and export."""

import pytest
import torch
from safetensors.torch import load_file

from tests.export.helpers import (
    LINEAR_ATTENTION,
    QWEN_VISION,
    ROWS,
    config_of,
    evaluate,
    export,
    files_of,
    loss_of,
    reopen,
    save,
    tensors_of,
    train,
)

_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = {**_MOE, "shared_expert_intermediate_size": 16}
_LATENT = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 4,
}
ARCHITECTURES = {
    # Dense
    "llama": {},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {"n_positions": 32, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bloom": {},
    "phi3": {},
    "olmo2": {},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"use_qk_norm": True},
    # Sliding windows
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWS,
    # Mixtures of experts
    "mixtral": {"num_local_experts": 12},
    "qwen2_moe": _SHARED,
    "qwen3_moe": _MOE,
    "deepseek_v3": {**_LATENT, "num_hidden_layers": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},
    # State spaces
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "n_groups": 1, "chunk_size": 8},
    # Hybrids
    "jamba": {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {**_SHARED, **LINEAR_ATTENTION},
    # Multimodal
    "qwen3_5": {"vision_config": QWEN_VISION, **LINEAR_ATTENTION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION, **_SHARED, **LINEAR_ATTENTION},
    "gemma3": {"vision_config": _SIGLIP, **_WINDOWS},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_export_of_an_unchanged_model_is_its_source(kind, tmp_path):
    base = tmp_path / "base"
    save(base, kind, **ARCHITECTURES[kind]).bfloat16().save_pretrained(base)
    result = train(tmp_path, {"optim.lr": 0.0})
    base.rename(base := tmp_path / "moved")
    out, source = export(result.out, "--dtype", "bf16"), reopen(base)

    assert result.loss == pytest.approx(loss_of(source, ROWS[:1]), 1e-5)
    assert files_of(out) == files_of(base) | {"fsdp_trainer.json"}
    for name in files_of(base) - {"config.json", "model.safetensors"}:
        assert (out / name).read_bytes() == (base / name).read_bytes(), name
    assert config_of(out) == config_of(base)
    loaded = type(source).from_pretrained(base, dtype=torch.bfloat16).state_dict()
    wide = {name for name, value in loaded.items() if value.dtype == torch.float32}
    wanted = {n: t.float() if n in wide else t for n, t in tensors_of(base).items()}
    torch.testing.assert_close(tensors_of(out), wanted, rtol=0, atol=0)
    assert torch.equal(reopen(out)(ROWS[:1]).logits, source(ROWS[:1]).logits)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *[(kind, "lora") for kind in ("mamba", "mamba2", "jamba", "qwen3_5", "gemma3")],
        *[(kind, "lora") for kind in ("qwen2_moe", "deepseek_v3")],
        *[(kind, method) for kind in ("llama", "gpt2") for method in ("lora", "dora")],
    ],
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_every_default_adapter_trains_and_peft_gives_evals_loss(kind, method, tmp_path, capsys):
    from peft import PeftModel

    save(tmp_path / "base", kind, **ARCHITECTURES[kind])
    run = train(tmp_path, {"adapter.kind": method, "adapter.rank": 4, "adapter.alpha": 6}).out
    out = export(run, "--adapter")
    saved = load_file(out / "adapter_model.safetensors")
    assert all(value.any() for name, value in saved.items() if "lora_B" in name)
    base = reopen(config_of(out, "adapter_config.json")["base_model_name_or_path"])
    before, loss = loss_of(base), evaluate(capsys, run, tmp_path)
    assert loss_of(PeftModel.from_pretrained(base, out)) == pytest.approx(loss, 1e-5)
    assert loss != pytest.approx(before, 1e-4)


def test_a_target_reaches_stacked_experts(tmp_path):
    save(tmp_path / "base", "qwen2_moe", **ARCHITECTURES["qwen2_moe"])
    run = train(tmp_path, {"adapter.kind": "lora", "adapter.targets": ["up_proj", "down_proj"]}).out
    before, after = tensors_of(tmp_path / "base"), tensors_of(export(run))
    assert any(not torch.equal(before[n], after[n]) for n in before if ".experts." in n)
