"""`prepare` tokenises text once, into files that training reads in any order."""

from __future__ import annotations

import argparse
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote

if TYPE_CHECKING:
    from fsdp_trainer.data.prepare import Progress

PLAIN_SECONDS = 30
BOS: dict[str, Any] = {"auto": "auto", "true": True, "false": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, folder, glob or Hugging Face data set")
    add(
        "--tokenizer", required=True, metavar="NAME", help="bytes, or a Hugging Face name or folder"
    )
    add("--out", required=True, metavar="DIR", help="the output folder; an interrupted run resumes")
    add("--text-column", default="text", metavar="NAME", help="the column or field (default: text)")
    add("--subset", metavar="NAME", help="a data set's configuration, such as sample-10BT")
    add("--split", metavar="NAME", help="a data set's split to train on (default: train)")
    add("--val-split", metavar="NAME", help="its split to validate on (default: validation)")
    add("--revision", metavar="REF", help="its branch, tag or commit")
    add("--bos", default="auto", choices=BOS, help="begin documents with BOS (default: auto)")
    add("--bad-records", default="0", metavar="COUNT", help="how many may be skipped (default: 0)")
    add(
        "--max-left-out",
        default="0.05",
        metavar="SHARE",
        help="of records with no text (default: 0.05)",
    )
    add("--holdout", default="0", metavar="SHARE", help="set this share aside for validation")
    add("--shard-tokens", default="100M", metavar="COUNT", help="tokens in a file (default: 100M)")
    add("--trust-remote-code", action="store_true", help="let the tokenizer run code of its own")


def _number(flag: str, text: str, kind: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise UserError(f"{flag} {text}: {error.errors()[0]['msg']}.") from error


@contextmanager
def _progress() -> Iterator[Progress]:
    """Shows a bar on a terminal, and an occasional line elsewhere."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bars = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
    )
    tasks: dict[str, tuple[progress.TaskID, float, int]] = {}
    printed = time.monotonic()

    def show(split: str, done: float | None, tokens: int) -> None:
        nonlocal printed
        now = time.monotonic()
        if split not in tasks:
            bars.start()
            tasks[split] = bars.add_task(split, total=None), now, tokens
        task, began, first = tasks[split]
        text = f"{split}: {tokens:,} tokens, {(tokens - first) / max(now - began, 0.1):,.0f} tok/s"
        bars.update(task, description=text, completed=done, total=None if done is None else 1)
        if bars.disable and now - printed >= PLAIN_SECONDS:
            print(text + ("" if done is None else f", {done:.0%}"), file=sys.stderr, flush=True)
            printed = now

    try:
        yield show
    finally:
        if not bars.disable:
            bars.stop()


def run(args: argparse.Namespace) -> None:
    from fsdp_trainer.config.base import BelowOne, Count, Fraction, Size

    remote.require_local(args.out, "--out")
    holdout = _number("--holdout", args.holdout, BelowOne)
    bad_records = _number("--bad-records", args.bad_records, Count)
    max_left_out = _number("--max-left-out", args.max_left_out, Fraction)
    shard_tokens = _number("--shard-tokens", args.shard_tokens, Size)

    from fsdp_trainer.data.account import Tally
    from fsdp_trainer.data.prepare import prepare

    with _progress() as show:
        manifest = prepare(
            args.inputs,
            args.tokenizer,
            args.out,
            text_column=args.text_column,
            subset=args.subset,
            split=args.split,
            val_split=args.val_split,
            revision=args.revision,
            holdout=holdout,
            bos=BOS[args.bos],
            bad_records=bad_records,
            max_left_out=max_left_out,
            shard_tokens=shard_tokens,
            trust_remote_code=args.trust_remote_code,
            progress=show,
        )
    for name, split in manifest.splits.items():
        print(
            f"{name}: {sum(split.shards):,} tokens ({manifest.dtype}), "
            f"{split.documents:,} document(s), {len(split.shards)} file(s)"
            + (f", {split.bad_records:,} bad record(s) skipped" if split.bad_records else "")
        )
        if (tally := Tally.stored(split.account)).left_out:
            print(f"{name}: left out {tally}.")
    print(f"Train on it with {shlex.quote(f'data.train={args.out}')}")
