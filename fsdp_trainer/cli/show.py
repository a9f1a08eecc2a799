"""`show RECIPE` prints the first rows that a run would train on.

Trained tokens are marked in the margin, not inside the text, so data cannot imitate a mark.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

from fsdp_trainer.cli.options import add_recipe_arguments, recipe_from
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import visible

if TYPE_CHECKING:
    from fsdp_trainer.contracts import Json

MOST_ROWS = 10_000

Decode = Callable[[Sequence[int]], str]
Line = tuple[str, str]  # Its text and its style.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--rows", type=int, default=2, metavar="N", help="how many (default: 2)")
    parser.add_argument("--json", action="store_true", help="end with one JSON object")


def _text_lines(ids: list[int], trained: list[bool], decode: Decode) -> Iterator[Line]:
    for is_trained, run in groupby(zip(ids, trained, strict=True), key=lambda pair: pair[1]):
        text = visible(decode([token for token, _ in run])).replace("\n", "\\n\n")
        for line in text.removesuffix("\n").split("\n"):
            yield (f"  train | {line}", "green") if is_trained else (f"        | {line}", "dim")


def _row_lines(title: str, row: Json, decode: Decode) -> Iterator[Line]:
    from fsdp_trainer.contracts import IGNORE

    ids, targets, positions = list(row["inputs"]), row["targets"], row["positions"]
    trained = [False, *(target != IGNORE for target in targets)]
    yield f"{title}: {sum(trained):,} of {len(ids):,} tokens are trained on.", "bold"
    if trained[-1]:
        ids.append(targets[-1])
    # Rows are padded with untrained zeros.
    end = max((at + 1 for at, token in enumerate(ids) if token or trained[at]), default=0)
    starts = [at for at, position in enumerate(positions or [0]) if position == 0 and at < end]
    for start, stop in pairwise([*starts, end]):
        if positions:
            yield f"  -- from token {start:,}, which sees nothing before it", "bold"
        yield from _text_lines(ids[start:stop], trained[start:stop], decode)
    if end < len(ids):
        yield f"  -- padding: {len(ids) - end:,} tokens", "bold"


def _lines(number: int, row: Json, is_pair: bool, decode: Decode) -> Iterator[Line]:
    if not is_pair:
        yield from _row_lines(f"Row {number}", row, decode)
        return
    half = len(row["inputs"]) // 2
    for name, part in (("chosen", slice(half)), ("rejected", slice(half, None))):
        side = {"inputs": row["inputs"][part], "targets": row["targets"][part], "positions": None}
        yield from _row_lines(f"Pair {number}, {name}", side, decode)


def run(args: argparse.Namespace) -> None:
    if not 1 <= args.rows <= MOST_ROWS:
        raise UserError(f"--rows {args.rows}: expected 1 to {MOST_ROWS:,}.")
    config = recipe_from(args)
    from rich.console import Console

    from fsdp_trainer.training.builder.preview import first_rows

    rows, tokenizer = first_rows(config, args.rows)
    decode: Decode = tokenizer.decode if tokenizer else lambda ids: " ".join(map(str, ids))
    console, encoding = Console(), sys.stdout.encoding or "utf-8"
    for number, row in enumerate(rows, 1):
        for text, style in _lines(number, row, config.objective.reads_pairs, decode):
            encodable = text.encode(encoding, "backslashreplace").decode(encoding)
            console.out(encodable, style=style, highlight=False)
    if args.json:
        print(json.dumps({"rows": rows}))
