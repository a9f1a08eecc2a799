"""Reads the sizes and settings of a model that a Llama-style kind starts from."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import describe, plain_model
from fsdp_trainer.models.common.config import LlamaShape
from fsdp_trainer.models.gpt.config import GPTConfig

_NAMES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "d_ff": "intermediate_size",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
# The values of transformers' settings that our layers can compute.
_COMPUTED = {
    "model_type": ("llama", "mistral", "qwen3"),
    "hidden_act": ("silu",),
    "rope_type": ("default",),
    "partial_rotary_factor": (None, 1),
    "sliding_window": (None,),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
}


def llama_shape(source: Config) -> LlamaShape | None:
    """Refuses a model of transformers whose weights would compute something else here."""
    if isinstance(source.model, LlamaShape):
        return source.model
    if source.model.kind != "hf":
        return None
    described = describe(source, plain_model(source)) or {}
    values = described | (described.get("rope_parameters") or {})
    head_size = values.get("hidden_size", 0) // values.get("num_attention_heads", 1)
    for key, allowed in (_COMPUTED | {"head_dim": (None, head_size)}).items():
        if values.get(key) not in allowed:
            raise UserError(
                f"model.init_from: these weights were trained with {key}={values.get(key)}, which "
                "this kind of model does not compute. Set model.kind=hf."
            )
    sizes = {ours: values[theirs] for ours, theirs in _NAMES.items()}
    return GPTConfig(**sizes, qk_norm=values["model_type"] == "qwen3")
