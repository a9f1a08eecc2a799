"""Sorts a model's trainable weights into as few groups as the run's settings can tell apart."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace

from torch import Tensor, nn

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import LanguageModel, ParamGroup
from fsdp_trainer.tensors import named_parameters

# Some models (OPT, for one) declare these ahead of the blocks that they follow.
_OUTPUT_NAME = re.compile(r"head|final|ln_f|norm_f|project_out")
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_TABLES_AND_FILTERS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _roles(model: LanguageModel) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Returns the scales and biases, whatever their shape, and the tables and filters.

    The latter decay, but are not linear maps for Muon to orthogonalise.
    """

    def owned_by(kinds: tuple[type, ...]) -> set[nn.Parameter]:
        return {p for m in model.modules() if isinstance(m, kinds) for p in m.parameters(False)}

    params = named_parameters(model)
    elementwise = {params[name] for name in model.elementwise_weights() if name in params}
    return elementwise | owned_by(_NORMS), owned_by(_TABLES_AND_FILTERS)


def _adamw_scale(config: OptimConfig, embeddings: set[Tensor]) -> float:
    """Muon's best rate holds as a model widens, while that of the weights left to AdamW falls."""
    if config.name != "muon" or not config.base_width or not embeddings:
        return 1.0
    return math.sqrt(config.base_width / max(table.shape[-1] for table in embeddings))


def make_groups(model: LanguageModel, config: OptimConfig) -> list[ParamGroup]:
    """Call it before sharding. Groups and their names keep the model's order."""
    elementwise, not_for_muon = _roles(model)
    blocks = model.blocks()
    # Bottom last, so that a weight shared between blocks belongs to the lowest.
    in_block = {p: depth for depth, b in enumerate(reversed(blocks)) for p in b.parameters()}
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    owners = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    by_depth = config.layer_decay != 1 or config.unfreeze_stages > 1
    adamw_scale = _adamw_scale(config, embeddings)

    members: dict[ParamGroup, list[str]] = {}
    before_blocks = True
    for name, param in named_parameters(model).items():
        if param in in_block:
            depth, before_blocks = in_block[param], False
        elif param in embeddings or (before_blocks and not _OUTPUT_NAME.search(name)):
            depth = len(blocks)
        else:
            depth = 0
        if param.requires_grad:
            matrix = model.is_matrix(name, tuple(param.shape)) and param not in elementwise
            linear_map = matrix and param in in_block and param not in not_for_muon
            muon = config.name == "muon" and linear_map
            decay = config.weight_decay if matrix else 0.0
            scale = config.layer_decay**depth * (1.0 if muon else adamw_scale)
            # A tied embedding keeps the bottom's rate, but is unfrozen first, with the head.
            if not by_depth or (param in embeddings and owners[param] > 1):
                depth = 0
            members.setdefault(ParamGroup((), decay, depth, muon, scale), []).append(name)
    return [replace(group, names=tuple(names)) for group, names in members.items()]
