"""The Fractus model. Weights have the original's names, but for `layers` in place of `blocks`.

The residual stream, the phases and the carried state are fp32 in every precision. Constants are
made in the forward pass, since an engine may cast buffers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsdp_trainer.config.fractus import FractusConfig
from fsdp_trainer.contracts import Batch, Carry, Json, LanguageModel, Output, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.fractus.attention import SPAN, Attention
from fsdp_trainer.models.fractus.experts import Experts
from fsdp_trainer.models.fractus.routing import Kuramoto, expert_phases, route
from fsdp_trainer.models.loss import Head
from fsdp_trainer.tensors import Draw, Seeded, constant, normal, uniform, weight_shapes

_MATRICES = ("weight", "w_qkv", "w_out", "projection", "V1", "U1", "V2", "U2", "w1", "w2")


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight.float(), self.bias.float(), self.eps)


class Block(nn.Module):
    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        self.config = config
        self.norm_attn = Norm(config.d_model, config.norm_eps)
        self.attn = Attention(config)
        self.norm_kur = Norm(config.d_model, config.norm_eps)
        self.kuramoto = Kuramoto(config)
        self.norm_moe = Norm(config.d_model, config.norm_eps)
        self.moe = Experts(config)

    def forward(self, h: Tensor, s: Tensor, z: Tensor, phases: Tensor) -> tuple[Tensor, ...]:
        """The stream, the next attention state, the balance loss and each expert's load."""
        assert s.dtype == phases.dtype == torch.float32, "the backend must not cast a block's input"
        attended, s, z = self.attn(self.norm_attn(h), s, z)
        h = h + attended
        with torch.autocast(h.device.type, enabled=False):
            deciding = h if self.config.router == "token" else h[:, -1:]
            experts, gates, balance = route(
                self.kuramoto(self.norm_kur(deciding)), phases, self.config
            )
        experts, gates = (t.expand(-1, h.shape[1], -1).flatten(0, 1) for t in (experts, gates))
        mixed, counts = self.moe(self.norm_moe(h).flatten(0, 1), experts, gates)
        return h + mixed.view_as(h), s, z, balance, counts


class Fractus(LanguageModel):
    def __init__(self, config: FractusConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        self.config = config
        self.vocab_size = config.vocab_size
        # Handing over a weight skips the default initialiser, which is slow to load on meta.
        weight = torch.empty(config.vocab_size, config.d_model)
        self.observe = nn.Embedding(config.vocab_size, config.d_model, _weight=weight)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        assert isinstance(self.observe.weight, nn.Parameter)
        self.output_head = Head(self.observe.weight)
        # The original's checkpoints hold these, and no loss reaches them.
        self.confidence_head = nn.Linear(config.d_model, 1).requires_grad_(False)
        self.salience_head = nn.Linear(config.d_model, 1).requires_grad_(False)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def initial_carry(self, rows: int) -> Carry:
        config = self.config
        heads = (rows, config.n_layers, config.n_heads, config.head_width)
        shapes = {"thought": (rows, config.d_model), "s": (*heads, heads[-1]), "z": heads}
        return {
            name: torch.zeros(shape, dtype=torch.float32, device="cpu")
            for name, shape in shapes.items()
        }

    def features(self, tokens: Tensor, carry: Carry | None = None) -> tuple[Tensor, Output]:
        """What the head reads, [rows, length, d_model], and all output that is not the head's."""
        config, device = self.config, tokens.device
        if carry is None:
            carry = {k: v.to(device) for k, v in self.initial_carry(len(tokens)).items()}
        phases = torch.tensor(expert_phases(config.n_experts), dtype=torch.float32, device="cpu")
        phases = phases.to(device, non_blocking=True)
        thought = F.pad(carry["thought"].unsqueeze(1), (0, 0, 0, tokens.shape[1] - 1))
        h = self.observe(tokens).float() + thought
        results = []
        for block, s, z in zip(
            self.layers, carry["s"].unbind(1), carry["z"].unbind(1), strict=True
        ):
            h, *others = block(h, s, z, phases)
            results.append(others)
        states, sums, balances, counts = zip(*results, strict=True)
        following = {
            "thought": h[:, -1].detach().clone(),
            "s": torch.stack(states, 1).detach().mul_(config.state_decay),
            "z": torch.stack(sums, 1).detach().mul_(config.state_decay),
        }
        aux = config.balance_weight * torch.stack(balances).sum()
        return h, Output(None, aux, following, {"expert_counts": torch.stack(counts).float()})

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.positions is not None:
            raise UserError(
                "data.isolate_documents: a fractus model carries its state across documents. "
                "Set it to false."
            )
        h, output = self.features(batch.inputs, carry)
        if batch.targets is None:
            return output._replace(logits=self.output_head(h[:, -1]))
        return output._replace(loss=self.output_head(h, batch.targets))

    def is_matrix(self, name: str, shape: Shape) -> bool:
        return len(shape) >= 2 and name.rpartition(".")[2] in _MATRICES

    def initial_weights(self, seed: int) -> TensorSource:
        special = {
            # The original's unit variance, on a tied embedding, starts far above a loss of ln V.
            "observe.weight": normal(0.02),
            "projection": normal(self.config.d_model**-0.5),
            "omega": uniform(-0.05, 0.05),
            "coupling_u": uniform(-1.0, 1.0),
            "coupling_lambda": uniform(0.01, 0.51),
        }

        def rule(name: str, shape: Shape) -> Draw:
            for ending, draw in special.items():
                if name.endswith(ending):
                    return draw
            if self.is_matrix(name, shape):
                bound = math.sqrt(2 / sum(shape[-2:]))
                return uniform(-bound, bound)
            return constant(float(name.endswith(("weight", "scale1", "scale2"))))

        return Seeded(weight_shapes(self), seed, rule)

    def flops_per_token(self, length: int) -> float:
        c = self.config
        inner = c.n_heads * c.head_width
        half_expert = (c.d_model + c.expert_width) * c.expert_rank or c.d_model * c.expert_width
        attention = c.n_levels * inner * (min(length, SPAN) + 2 * c.head_width)
        block = 4 * c.d_model * inner + attention + 2 * c.top_k * half_expert
        return 6.0 * (c.n_layers * block + self.vocab_size * c.d_model)

    def summarise(self, stats: Mapping[str, Tensor]) -> Json:
        """Each number is the worst block's, since one collapsed router would hide in a mean."""
        counts = stats["expert_counts"].double().cpu()
        shares = counts / counts.sum(1, keepdim=True)
        entropy = torch.special.entr(shares).sum(1).min().item()
        experts = self.config.n_experts
        return {
            "experts_used": int((counts > 0).sum(1).min()),
            "expert_max_share": shares.max().item(),
            "expert_entropy": entropy / math.log(experts) if experts > 1 else 1.0,
            "expert_histogram": counts.sum(0).round().long().tolist(),
        }


def skeleton(config: FractusConfig) -> Fractus:
    """The model without storage, for its shapes and initial weights."""
    with torch.device("meta"):
        return Fractus(config)
