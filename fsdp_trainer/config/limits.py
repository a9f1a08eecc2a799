"""Sets the largest sizes that a recipe or a model's config.json may state.

Each is far beyond any real model. Past it, building the model or reading one batch would exhaust
the memory, or a number would overflow. docs/getting-started.md lists them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

WIDTH, LAYERS, HEADS, VOCABULARY, LENGTH = 1 << 20, 1 << 12, 1 << 16, 1 << 24, 1 << 24
STEP_TOKENS = 1 << 28
"""A step's whole batch is in each rank's host memory."""
LARGEST_FLOAT = 1e30
"""Within fp32's range, with room for a product."""


def _each(most: float, prefix: str, names: str) -> dict[str, float]:
    return {prefix + name: most for name in names.split()}


RECIPE = {
    **_each(WIDTH, "model.", "d_model d_ff head_size expert_width expert_rank"),
    **_each(LAYERS, "model.", "n_layers loops mtp_heads n_levels n_oscillators coupling_rank"),
    **_each(
        HEADS,
        "",
        "model.n_heads model.n_experts adapter.rank adapter.expert_rank gradient.n_probes",
    ),
    "model.vocab_size": VOCABULARY,
    **_each(LENGTH, "", "data.seq_len train.global_batch train.micro_batch eval.sample_tokens"),
    **_each(10**15, "", "train.steps optim.warmup optim.unfreeze_stages memory.host_cache_mib"),
    **_each(10**18, "", "train.tokens eval.tokens"),
    "train.epochs": 10**6,
    **_each(LARGEST_FLOAT, "optim.", "lr eps weight_decay clip grokfast"),
    **_each(LARGEST_FLOAT, "", "adapter.alpha gradient.eps model.norm_eps model.rope_theta"),
}
TRANSFORMERS = {
    **_each(WIDTH, "", "hidden_size n_embd d_model head_dim intermediate_size n_inner ffn_dim"),
    **_each(WIDTH, "", "moe_intermediate_size shared_expert_intermediate_size state_size"),
    **_each(LAYERS, "", "num_hidden_layers num_layers n_layer n_layers decoder_layers"),
    **_each(HEADS, "", "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
    **_each(HEADS, "", "num_experts num_local_experts n_routed_experts n_shared_experts"),
    "vocab_size": VOCABULARY,
    **_each(1 << 31, "", "max_position_embeddings n_positions max_seq_len"),
}


def in_words(most: float) -> str:
    return f"{most:,}" if most < 10**12 else f"{most:g}"


def excesses(
    tree: Mapping[str, Any], limits: Mapping[str, float], *, by_leaf: bool = False, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yields each dotted key that is past its limit, and that limit in words."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from excesses(value, limits, by_leaf=by_leaf, prefix=f"{name}.")
        elif (most := limits.get(key if by_leaf else name)) is not None:
            values = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(one, int | float) and one > most for one in values):
                yield name, in_words(most)
