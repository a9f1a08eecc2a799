"""Reads training and validation data, in stages. docs/data.md is the manual.

sources.py    a path or a name -> files
held_back.py  files -> those that are not validation data
formats/      a file -> entries
documents.py  entries -> documents, held out and shuffled
account.py    the records that are left out, counted
tokens.py     documents or token files -> spans of tokens
packing.py    spans -> rows (chat/ takes conversations and pairs from documents to rows)
mixing.py     rows of several sources -> rows
loader.py     rows -> batches

pipeline.py joins the stages of one source, and opening.py those of a config.
"""

from fsdp_trainer.data.account import left_out
from fsdp_trainer.data.opening import (
    needs_positions,
    open_training,
    open_validations,
    recorded_tokenizer,
    require_data,
    require_tokenizer,
    revisions,
)
from fsdp_trainer.data.pipeline import key_of
from fsdp_trainer.data.tokenizer import load_tokenizer

__all__ = [
    "key_of",
    "left_out",
    "load_tokenizer",
    "needs_positions",
    "open_training",
    "open_validations",
    "recorded_tokenizer",
    "require_data",
    "require_tokenizer",
    "revisions",
]
