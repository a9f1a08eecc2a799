"""`export RUN --out DIR`."""

import argparse
import os
from pathlib import Path

from fsdp_trainer.cli.options import add_overrides, overrides_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, a checkpoint or a Fractus .pt")
    add_overrides(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), help="by default, as in the source model"
    )
    parser.add_argument("--packed", action="store_true", help="store ternary weights in 2 bits")
    parser.add_argument("--adapter", action="store_true", help="write only the adapters, for peft")


def run(args: argparse.Namespace) -> None:
    if os.environ.get("RANK", "0") != "0":
        return  # One process reads a checkpoint of any layout.
    from fsdp_trainer import build
    from fsdp_trainer.contracts import DTYPES

    out = args.out.expanduser()
    options = {"packed": args.packed, "adapter": args.adapter}
    build.export(args.run, out, overrides_from(args), dtype=DTYPES.get(args.dtype), **options)
    print(f"Wrote {out}.")
