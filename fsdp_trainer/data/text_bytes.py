"""Counts the UTF-8 bytes of the text that a batch's targets stand for."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from fsdp_trainer.contracts import IGNORE, Batch, Tokenizer
from fsdp_trainer.data.tokenizer import HFTokenizer

_ONE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class TextBytes:
    """Special tokens, such as EOS and BOS, are no part of the text and have no bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._special = tokenizer, {tokenizer.eos_id, tokenizer.bos_id}
        self._known: dict[int, tuple[float, bool]] = {}
        self._pretrained: Any = None
        self._unknown = None
        if isinstance(tokenizer, HFTokenizer):
            self._pretrained = pretrained = tokenizer.pretrained
            if pretrained.unk_token_id not in self._special:
                self._unknown = pretrained.unk_token_id
            added = pretrained.added_tokens_decoder
            self._special |= {*pretrained.all_special_ids, *(i for i in added if added[i].special)}
        # A decoder treats a text's first token in its own way, so tokens are read after these.
        self._lead = tokenizer.encode(["a"])[0].tolist()
        self._lead_length = len(tokenizer.decode(self._lead))
        self._adds_space = any(self._token(token)[1] for token in self._lead[:1])

    def _measure(self, token: int) -> tuple[float, bool]:
        if token >= self._tokenizer.vocab_size or token == self._unknown:
            return math.nan, False
        if token in self._special:
            return 0, False
        if self._pretrained is None:
            return 1, False
        text = self._tokenizer.decode([*self._lead, token])[self._lead_length :]
        size, name = len(text.encode()), self._pretrained.convert_ids_to_tokens(token)
        if not isinstance(name, str | bytes):
            return math.nan, False
        if isinstance(name, str) and _ONE_BYTE.fullmatch(name) and text != name:
            size = 1
        elif "\ufffd" in text and "\ufffd" not in str(name):
            size = len(name)  # Part of a character. Byte-level names have a letter for each byte.
        return size, text.startswith(" ")

    def _token(self, token: int) -> tuple[float, bool]:
        """Returns its bytes inside a text, and whether the first is a space."""
        if token not in self._known:
            self._known[token] = self._measure(token)
        return self._known[token]

    def __call__(self, batch: Batch) -> float:
        """Returns NaN if some target's text is not known."""
        assert batch.targets is not None
        scored = batch.targets != IGNORE
        tokens, counts = (
            each.tolist() for each in batch.targets[scored].unique(return_counts=True)
        )
        total = sum(self._token(token)[0] * n for token, n in zip(tokens, counts, strict=True))
        if self._adds_space:  # SentencePiece begins each text with a space that it does not have.
            special = torch.tensor([token for token in self._special if token is not None])
            firsts = batch.targets[scored & torch.isin(batch.inputs, special)].tolist()
            total -= sum(self._token(token)[1] for token in firsts)
        return float(total)
