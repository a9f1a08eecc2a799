"""`train RECIPE`."""

import argparse
from pathlib import Path

from fsdp_trainer import launcher  # noqa: F401 (notes the launcher before the slow imports)
from fsdp_trainer.cli.options import add_recipe_arguments, recipe_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="PATH",
        help="carry on from the newest whole checkpoint in `out`, or from this run or checkpoint",
    )


def run(args: argparse.Namespace) -> None:
    config = recipe_from(args)
    from fsdp_trainer.api import run_config

    run_config(config, Path(args.recipe or "run").stem, args.resume)
