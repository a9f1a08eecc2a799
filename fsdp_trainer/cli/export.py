"""`export RUN --out DIR`."""

import argparse
import os

from fsdp_trainer import remote
from fsdp_trainer.cli.options import add_overrides, overrides_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or a Fractus .pt")
    add_overrides(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, local or s3://")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), help="by default, as in the source model"
    )
    parser.add_argument("--packed", action="store_true", help="store ternary weights in 2 bits")
    parser.add_argument("--adapter", action="store_true", help="write only the adapters, for peft")


def run(args: argparse.Namespace) -> None:
    if os.environ.get("RANK", "0") != "0":
        return  # One process reads a checkpoint of any layout.
    from fsdp_trainer import build
    from fsdp_trainer.checkpoint.export import staged
    from fsdp_trainer.contracts import DTYPES

    out = remote.destination(args.out, "--out")
    options = {"packed": args.packed, "adapter": args.adapter, "dtype": DTYPES.get(args.dtype)}
    with staged(out) as folder:
        build.export(args.run, folder, overrides_from(args), **options)
    print(f"Wrote {out}.")
