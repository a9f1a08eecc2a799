"""Predicts a run's memory and speed, and finds settings that fit a GPU."""

import argparse
import json
import logging
from dataclasses import replace

from fsdp_trainer.cli.options import add_recipe_arguments, recipe_from, stated_keys
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner.usage import parse_size
from fsdp_trainer.runtime.cards import CARDS

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--world-size", type=int, default=1, metavar="N", help="ranks (default: 1)")
    parser.add_argument(
        "--fit",
        metavar="SIZE",
        help="find the fastest settings that fit a GPU, such as 16GB",
    )
    parser.add_argument(
        "--host", metavar="SIZE", help="host memory that all ranks of a node may use, such as 64GB"
    )
    parser.add_argument(
        "--card", choices=CARDS, metavar="NAME", help=f"plan for this GPU: {', '.join(CARDS)}"
    )
    parser.add_argument("--json", action="store_true", help="end with one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.world_size < 1:
        raise UserError(f"--world-size {args.world_size}: expected 1 or more.")
    size = None if args.fit is None else parse_size(args.fit)
    host = None if args.host is None else parse_size(args.host, "--host")
    config = recipe_from(args)
    if size is not None:
        logger.info("Looking for the fastest settings that fit in %s.", args.fit)
    from fsdp_trainer.planner.answers import choose_target, plan

    target = replace(choose_target(config, args.world_size, size, args.card), host=host)
    answer = plan(config, target, size, stated_keys(args))
    print(answer.pop("text"))
    if args.json:
        print(json.dumps(answer))
