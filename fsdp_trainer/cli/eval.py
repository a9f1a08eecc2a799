"""`eval MODEL`."""

import argparse
import json
import math

from fsdp_trainer.cli.options import add_overrides, overrides_from

MODEL_HELP = "a run folder, a checkpoint, a Hugging Face name or folder, or a Fractus .pt file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="end with one JSON object")


def run(args: argparse.Namespace) -> None:
    from fsdp_trainer import build
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.reporting.jsonl import strict

    with shutdown.failing_together():
        loaded = build.load(args.model, overrides_from(args))
        loss, tokens = loaded.evaluate()
    if loaded.world.rank != 0:
        return
    perplexity = math.inf if loss > 700 else math.exp(loss)
    if args.json:
        print(json.dumps(strict({"loss": loss, "perplexity": perplexity, "tokens": tokens})))
    else:
        precision = loaded.config.precision
        print(
            f"loss {loss:.4f}  perplexity {perplexity:.2f}  over {tokens:,} tokens in {precision}"
        )
