"""Runs Fractus in transformers. An export carries this file; the trainer never imports it.

Text is read as in training: in windows of `max_position_embeddings` tokens, each of which starts
from the state that the last one left.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

# transformers 4 copies only the files that this one names.
from .attention import LinearAttention  # noqa: F401
from .experts import Experts  # noqa: F401
from .network import Network
from .routing import Kuramoto  # noqa: F401


class FractusExportConfig(PretrainedConfig):
    """The shape is under `sizes`, since transformers would take `top_k` for a sampling option."""

    model_type = "fractus"


class FractusForCausalLM(Network, PreTrainedModel, GenerationMixin):
    config: Any
    post_init: Any
    config_class = FractusExportConfig
    _no_split_modules = ["FractusBlock"]

    def __init__(self, config: FractusExportConfig) -> None:
        super().__init__(config)
        self.build(SimpleNamespace(**config.sizes))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Does nothing, since every weight comes from the export."""

    def get_input_embeddings(self) -> nn.Module:
        return self.observe

    def _read(self, tokens: Tensor, memo: dict[str, Any]) -> Tensor:
        """Returns the stream at each position, less the windows that `memo` shows were already
        read."""
        done, carry = memo.get("tokens", tokens[:, :0]), memo.get("carry")
        # Beam search reorders the rows.
        if not torch.equal(done, tokens[:, : done.shape[1]]):
            done, carry = tokens[:, :0], None
        window, parts = self.config.max_position_embeddings, []
        for start in range(done.shape[1], tokens.shape[1], window):
            memo.update(tokens=tokens[:, :start], carry=carry)
            hidden, carry, *_ = self.run_blocks(tokens[:, start : start + window], carry)
            parts.append(hidden)
        return torch.cat(parts, 1)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        memos: dict[int, dict[str, Any]] | None = None,
        **unused: Any,
    ) -> CausalLMOutput:
        """Returns logits: only the last position's if given `memos`, which `generate` keeps."""

        def read(tokens: Tensor, key: int) -> Tensor:
            if memos is None:
                return self._read(tokens, {})
            return self._read(tokens, memos.setdefault(key, {}))[:, -1:]

        if attention_mask is None or attention_mask.all():
            hidden = read(input_ids, -1)
        else:
            # Padding would enter the state and shift the windows, so each row is read alone.
            kept = attention_mask.bool()
            hidden = torch.cat([read(t[kept[i]][None], i)[0] for i, t in enumerate(input_ids)])
            if memos is None:
                hidden = hidden.new_zeros(*kept.shape, hidden.shape[1]).index_put((kept,), hidden)
            else:
                hidden = hidden.unsqueeze(1)
        logits = F.linear(hidden.to(self.observe.weight.dtype), self.observe.weight).float()
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, **kwargs | {"use_cache": False, "memos": {}})

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {"input_ids": input_ids} | {k: kwargs.get(k) for k in ("attention_mask", "memos")}
