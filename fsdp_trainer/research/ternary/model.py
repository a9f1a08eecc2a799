"""Builds the ternary model: GPT with BitLinear, looped middle blocks and multi-token prediction.

A block is quantised by a temporary forward pre-hook. It runs after the backend's hook has gathered
the weights, and outside compilation and activation checkpointing, so neither sees stale codes.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.contracts import IGNORE, Batch, Carry, Export, Output, StepPlan, TensorSource
from fsdp_trainer.distributed.sequences import cannot_split
from fsdp_trainer.models.common.layers import Block, plain_linear
from fsdp_trainer.models.common.remote_code import with_code
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.research.ternary.bitlinear import BitLinear, BitNorm
from fsdp_trainer.research.ternary.config import TernaryConfig
from fsdp_trainer.research.ternary.packing import pack
from fsdp_trainer.tensors import compute_dtype, read_whole


def _share_rounding(block: Block, config: TernaryConfig) -> None:
    """Lets the norms round the one input of q, k and v, and that of gate and up."""
    block.input_layernorm = BitNorm(config.d_model, config.norm_eps)
    block.post_attention_layernorm = BitNorm(config.d_model, config.norm_eps)
    attention, mlp = block.self_attn, block.mlp
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
        cast(BitLinear, layer).rounds_input = False


def _quantise(block: nn.Module, _: Any) -> None:
    for layer in block.modules():
        if isinstance(layer, BitLinear):
            layer.quantise()


def _targets_ahead(targets: Tensor, positions: Tensor | None, k: int) -> Tensor:
    """Returns the targets of k positions later, as far as the row and the document go."""
    if positions is not None:
        targets = targets.masked_fill(positions < k, IGNORE)
    return F.pad(targets, (0, k), value=IGNORE)[:, k:]


class Ternary(GPT):
    config: TernaryConfig

    def __init__(self, config: TernaryConfig) -> None:
        super().__init__(config, BitLinear)
        for block in self.model.layers:
            _share_rounding(cast(Block, block), config)
        self.mtp_heads = nn.ModuleList(
            plain_linear(config.d_model, config.d_model) for _ in range(config.mtp_heads)
        )
        self.loops = config.loops[-1]
        self._codes_for: torch.dtype | None = None

    def check_sequence_split(self, ranks: int, length: int) -> None:
        raise cannot_split(self, "its extra heads read targets that another rank may hold")

    def begin_step(self, stage: StepPlan) -> None:
        self.loops = self.config.loops_at(stage.progress)

    def weights_changed(self) -> None:
        self._codes_for = None

    def run_blocks(self, x: Tensor, *context: Tensor | None) -> Tensor:
        dtype = compute_dtype(x)
        stale = self._codes_for != dtype

        def run(blocks: Sequence[nn.Module], x: Tensor, quantise: bool) -> Tensor:
            for block in blocks:
                if quantise:
                    with block.register_forward_pre_hook(_quantise):
                        x = block(x, *context)
                else:
                    x = block(x, *context)
            return x

        blocks, looped = self.blocks(), self.config.looped
        middle = blocks[looped.start : looped.stop]
        entry = run(blocks[: looped.start], x, stale)
        x = run(middle, entry, stale)
        for _ in range(self.loops - 1):
            x = run(middle, x + entry, False)
        x = run(blocks[looped.stop :], x, stale)
        self._codes_for = dtype
        return x

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.targets is None or not self.mtp_heads:
            return super().forward(batch)
        hidden = self.features(batch)
        loss = self.lm_head(hidden, batch.targets)
        if not self.training:  # DPO learns in this mode, and ranks need every weight's gradient.
            return Output(loss + 0 * sum(head(hidden[:, :1]).sum() for head in self.mtp_heads))
        # Divided by a row's positions, not the batch's targets, so that rows can be split at will.
        means = [
            self.lm_head(hidden + head(hidden), _targets_ahead(batch.targets, batch.positions, k))
            / max(1, hidden.shape[1] - k)
            for k, head in enumerate(self.mtp_heads, 1)
        ]
        return Output(loss, self.config.mtp_weight * torch.stack(means).mean())

    def flops_per_token(self, length: int) -> float:
        """Counts at the present loop count."""
        width = self.config.d_model
        block = sum(p.numel() for p in self.blocks()[0].parameters() if p.ndim == 2)
        repeats = (self.loops - 1) * len(self.config.looped) * (block + width * length)
        heads = len(self.mtp_heads) * width * (width + self.vocab_size)
        return super().flops_per_token(length) + 6.0 * (repeats + heads)

    def export(
        self, weights: TensorSource, *, packed: bool = False, dtype: torch.dtype = torch.float32
    ) -> Export:
        """Exports as the run computed, in `dtype`, which decides codes on the threshold."""
        config, looped = self.config, self.config.looped
        layers = {f"{path}.weight" for path, m in self.named_modules() if isinstance(m, BitLinear)}
        whole = ((name, read_whole(weights, name)) for name in weights.shapes)
        described = self.llama_config() | {
            "num_hidden_layers": config.n_layers + (self.loops - 1) * len(looped),
            "blocks": config.n_layers,
            "looped": list(looped),
            "packed": packed,
            "quantise_dtype": str(dtype).removeprefix("torch."),
        }
        tensors = pack(weights, layers, dtype) if packed else whole
        return with_code("Ternary", described, tensors, Path(__file__).parent, "quantise")
