"""Trains a model from a recipe."""

import argparse
from pathlib import Path

from fsdp_trainer.cli.options import add_recipe_arguments, recipe_from, stated_keys
from fsdp_trainer.distributed import launcher  # noqa: F401 (notes the launcher before the slow imports)
from fsdp_trainer.planner.usage import parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="PATH",
        help="resume from the newest intact checkpoint in `out`, or from this run or checkpoint",
    )
    parser.add_argument(
        "--fit",
        metavar="SIZE",
        help="use the fastest settings that fit a GPU, such as 16GB",
    )
    parser.add_argument(
        "--host",
        metavar="SIZE",
        help="refuse a run whose ranks on a node need more host memory than this, such as 64GB "
        "(default with --fit: what is available)",
    )


def run(args: argparse.Namespace) -> None:
    size = None if args.fit is None else parse_size(args.fit)
    host = None if args.host is None else parse_size(args.host, "--host")
    config = recipe_from(args)
    from fsdp_trainer.api import run_config
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.planner.worker import fitted

    if size is not None or host is not None:
        with shutdown.failing_together():
            config = fitted(config, size, host, stated_keys(args))
    run_config(config, Path(args.recipe or "run").stem, args.resume)
