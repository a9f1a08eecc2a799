"""Finds the tokens that adapters alone could not learn, so that their rows are trained too.

An adapter changes hidden states. That cannot make one token likelier than another whose row of the
head is the same, and tokens that pretraining never saw end up with almost the same rows.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import IGNORE, DataSource, LanguageModel, TensorSource, Tokenizer
from fsdp_trainer.data import load_tokenizer
from fsdp_trainer.data.chat.template import template_token_ids
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import own_tokenizer
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.tensors import PIECE
from fsdp_trainer.training.builder.peft_folder import folder_settings
from fsdp_trainer.training.builder.stored import Stored, starting_weights, trusts
from fsdp_trainer.transforms.adapter_targets import announce_experts
from fsdp_trainer.transforms.token_rows import read_rows, token_tables

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 1 << 18
# Of the rows' distance from their mean. In SmolLM2-135M, the two tokens of its chat format lie
# within 0.03 of another row, and none of 1,000 random tokens lay within 0.33.
_ALIKE = 0.3


def _sample(config: Config, data: DataSource, steps: int) -> set[int]:
    """Returns the ids in the run's first batches."""
    rows, length = config.train.global_batch, config.data.seq_len
    cursor, found = data.cursor(), set[int]()
    for _ in range(min(steps, math.ceil(_SAMPLE_TOKENS / (rows * length)))):
        if (batch := data.read(rows, length)) is None:
            break
        assert batch.targets is not None
        found.update(torch.cat((batch.inputs, batch.targets)).unique().tolist())
    data.seek(cursor)
    return found - {IGNORE}


def _pieces(weights: TensorSource, name: str) -> Iterator[tuple[int, Tensor]]:
    rows, width = weights.shapes[name]
    step = max(1, 8 * PIECE // width)
    for first in range(0, rows, step):
        piece = weights.read(name, first * width, min(rows, first + step) * width)
        yield first, piece.float().view(-1, width)


def _untrained(weights: TensorSource, name: str, ids: Sequence[int]) -> set[int]:
    """Returns the ids whose rows are hardly different from another row, from the mean row or from
    zero.
    """
    own, index = read_rows(weights, name, ids).float(), torch.tensor(ids)[:, None]
    nearest, total, squares = own.norm(dim=1), torch.zeros_like(own[0]), 0.0
    for first, piece in _pieces(weights, name):
        itself = index == torch.arange(first, first + len(piece))
        nearest = nearest.minimum(torch.cdist(own, piece).masked_fill(itself, math.inf).amin(1))
        total, squares = total + piece.sum(0), squares + piece.square().sum().item()
    count = weights.shapes[name][0]
    mean = total / count
    spread = math.sqrt(max(0.0, squares / count - mean.square().sum().item()))
    is_alike = nearest.minimum((own - mean).norm(dim=1)) <= _ALIKE * spread
    return set(index[is_alike].flatten().tolist())


def _new_to_the_base(config: Config, tokenizer: Any, stored: Stored | None) -> set[int]:
    """Returns the tokens that are added or renamed, judged by the tokenizer that the base model
    came with.
    """
    name = stored.config.data.tokenizer if stored and stored.config else None
    name = name or own_tokenizer(config)
    if name and config.data.tokenizer not in (None, name):
        with suppress(UserError):  # The base may have none.
            base: Any = load_tokenizer(name, trusts(config.model))
            known = base.pretrained.get_vocab()
            renamed = {i for text, i in tokenizer.get_added_vocab().items() if known.get(text) != i}
            return renamed | {i for i in tokenizer.get_vocab().values() if i >= base.vocab_size}
    return set()


def _needed(
    config: Config, model: LanguageModel, tokenizer: Any, sample: set[int], stored: Stored | None
) -> set[int]:
    """`tokenizer` is transformers'."""
    added = {i: t for i, t in tokenizer.added_tokens_decoder.items() if t.content.strip()}
    # As `add_tokens` makes them. A publisher's own are special, or are matched as they stand.
    by_user = {i for i, token in added.items() if token.normalized and not token.special}
    printed: set[int] = set()
    with suppress(UserError):  # A run on text has no use for a template that fails.
        printed = set(template_token_ids(tokenizer))
    stops = set(tokenizer.init_kwargs.get("end_of_turn_ids", ()))
    size = max(tokenizer.get_vocab().values()) + 1
    used = {i for i in sample if i in added or i in stops or i >= size} | by_user
    if sample & (printed | stops) - {tokenizer.bos_token_id, tokenizer.eos_token_id}:
        used |= printed  # A tool call may come later than the sample.
    needed = _new_to_the_base(config, tokenizer, stored) | (by_user & sample)
    if doubtful := sorted(i for i in used - needed if i < model.vocab_size):
        weights = starting_weights(config, model, stored)
        for table in token_tables(model):
            needed |= _untrained(weights, f"{table}.weight", doubtful)
    return {i for i in needed if i < model.vocab_size}


def resolve_adapter(
    config: Config,
    model: LanguageModel,
    tokenizer: Tokenizer | None,
    data: DataSource,
    steps: int,
    world: World,
    stored: Stored | None,
    resumed: Checkpoint | None,
    previous: Checkpoint | None,
) -> Config:
    """Fills in `adapter.tokens`. The last three arguments are as in `resolve`."""
    adapter, earlier = config.adapter, resumed or previous
    if adapter.kind == "none":
        return config
    if earlier is None:
        announce_experts(model, adapter)
    ids, pretrained = adapter.token_ids, getattr(tokenizer, "__dict__", {}).get("pretrained")
    # A grown embedding and head are trained whole.
    searches = pretrained is not None and not resumed and not model.has_grown_vocabulary
    if adapter.tokens == "auto" and searches:

        def find() -> set[int]:
            return _needed(config, model, pretrained, _sample(config, data, steps), stored)

        ids = tuple(sorted(world.first(find)))
    if adapter.tokens == "auto" and adapter.init_from and earlier is None:
        ids = tuple(sorted(folder_settings(adapter.init_from).token_ids.union(ids)))
    if earlier is not None:
        saved = earlier.config.adapter.token_ids
        if set(ids) - set(saved) or (adapter.tokens != "auto" and ids != saved):
            raise UserError(
                f"adapter.tokens: this run needs the rows of the tokens {list(ids)}, and "
                f"{earlier.folder} trained those of {list(saved)}. Start from its weights with "
                f"model.init_from, or set adapter.tokens={str(list(saved)).replace(' ', '')}."
            )
        ids = saved
    if ids and pretrained is not None:
        names = " ".join(map(str, pretrained.convert_ids_to_tokens(list(ids[:8]))))
        more = f" and {len(ids) - 8} more" if len(ids) > 8 else ""
        logger.info("Beside the adapters, the rows of these tokens train: %s%s", names, more)
    return config.changed({"adapter.tokens": ids})
