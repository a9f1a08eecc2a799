"""Sorts a model's trainable weights into as few groups as the run's settings can tell apart."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from torch import nn

from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.contracts import LanguageModel, ParamGroup
from fsdp_trainer.tensors import named_parameters

# Some models (OPT, for one) declare these ahead of the blocks that they follow.
_OUTPUT_NAME = re.compile(r"head|final|ln_f|norm_f|project_out")


def make_groups(model: LanguageModel, config: OptimConfig) -> list[ParamGroup]:
    """Call it before sharding. Groups and their names keep the model's order."""
    blocks = model.blocks()
    # Bottom last, so that a weight shared between blocks belongs to the lowest.
    in_block = {p: depth for depth, b in enumerate(reversed(blocks)) for p in b.parameters()}
    embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    owners = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    by_depth = config.layer_decay != 1 or config.unfreeze_stages > 1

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
            matrix = model.is_matrix(name, tuple(param.shape))
            muon = config.name == "muon" and matrix and param in in_block
            decay, scale = config.weight_decay if matrix else 0.0, config.layer_decay**depth
            # A tied embedding keeps the bottom's rate, but is also the head, which thaws first.
            if not by_depth or (param in embeddings and owners[param] > 1):
                depth = 0
            members.setdefault(ParamGroup((), decay, depth, muon, scale), []).append(name)
    return [replace(group, names=tuple(names)) for group, names in members.items()]
