"""Writes a run's weights as a Hugging Face folder."""

import argparse
import os

from fsdp_trainer.cli.options import add_overrides, overrides_from
from fsdp_trainer.storage import remote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run, checkpoint, peft folder or Fractus .pt")
    add_overrides(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, local or s3://")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), help="by default, what the run computed in"
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--best", action="store_true", help="take the checkpoint with the lowest validation loss"
    )
    which.add_argument(
        "--average", type=int, metavar="N", help="take the mean of the last N checkpoints"
    )
    parser.add_argument("--packed", action="store_true", help="store ternary weights in 2 bits")
    parser.add_argument("--adapter", action="store_true", help="write only the adapters, for peft")


def run(args: argparse.Namespace) -> None:
    if os.environ.get("RANK", "0") != "0":
        return  # One process reads a checkpoint of any layout.
    from fsdp_trainer.contracts import DTYPES
    from fsdp_trainer.storage.checkpoint.export import staged
    from fsdp_trainer.training import builder
    from fsdp_trainer.training.builder.checkpoints import best_checkpoint

    out = remote.destination(args.out, "--out")
    options = {"packed": args.packed, "adapter": args.adapter, "dtype": DTYPES.get(args.dtype)}
    name = best_checkpoint(args.run) if args.best else args.run
    with staged(out) as folder:
        builder.export(name, folder, overrides_from(args), average=args.average, **options)
    print(f"Wrote {out}, from {name}." if args.best else f"Wrote {out}.")
