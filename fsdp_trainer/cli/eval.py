"""Measures a model's loss and perplexity."""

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
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.reporting.jsonl import strict
    from fsdp_trainer.training import builder

    with shutdown.failing_together():
        loaded = builder.load(args.model, overrides_from(args))
        losses, count = loaded.losses()
    if loaded.world.rank != 0:
        return
    loss = losses.pop("val_loss")
    sources = {name.removeprefix("val_"): value for name, value in losses.items()}
    precision = loaded.config.precision
    if loaded.config.objective.reads_pairs:
        result = {"loss": loss, "pairs": count}
        line = f"loss {loss:.4f}  over {count:,} pairs in {precision}"
    else:
        perplexity = math.inf if loss > 700 else math.exp(loss)
        result = {"loss": loss, "perplexity": perplexity, "tokens": count}
        line = f"loss {loss:.4f}  perplexity {perplexity:.2f}  over {count:,} tokens in {precision}"
    if args.json:
        print(json.dumps(strict(result | sources)))
    else:
        print(line)
        for name, value in sources.items():
            print(f"{name} {value:.4f}")
