"""Measures a model's loss and perplexity, and scores tasks."""

from __future__ import annotations

import argparse
import json
import math
from typing import TYPE_CHECKING

from fsdp_trainer.cli.options import add_overrides, overrides_from

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config

MODEL_HELP = "a run folder, a checkpoint, a Hugging Face name or folder, or a Fractus .pt file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="end with one JSON object")


def _summary(loss: float, count: int, config: Config) -> tuple[dict[str, float], str]:
    """Returns the loss as JSON and as a line."""
    if config.objective.reads_pairs:
        line = f"loss {loss:.4f}  over {count:,} pairs in {config.precision}"
        return {"loss": loss, "pairs": count}, line
    perplexity = math.inf if loss > 700 else math.exp(loss)
    line = f"loss {loss:.4f}  perplexity {perplexity:.2f}  over {count:,} tokens"
    result = {"loss": loss, "perplexity": perplexity, "tokens": count}
    return result, f"{line} in {config.precision}"


def run(args: argparse.Namespace) -> None:
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.reporting.jsonl import strict
    from fsdp_trainer.reporting.text import visible
    from fsdp_trainer.training import builder

    with shutdown.failing_together():
        loaded = builder.load(args.model, overrides_from(args))
        tasks = loaded.tasks()  # A bad task or bad data is refused before anything is scored.
        losses, count = loaded.losses()
        scores = loaded.task_scores(tasks)
    if loaded.world.rank != 0:
        return
    result: dict[str, float] = {}
    if losses:
        result, line = _summary(losses.pop("val_loss"), count, loaded.config)
        if not args.json:
            print(line)
    others = {name.removeprefix("val_"): value for name, value in losses.items()} | scores
    if args.json:
        print(json.dumps(strict(result | others)))
    else:
        for name, value in others.items():
            print(f"{visible(name)} {value:.4f}")
