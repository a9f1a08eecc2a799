"""`plan RECIPE`."""

import argparse
import json
import logging
from dataclasses import replace

from fsdp_trainer.cli.options import add_recipe_arguments, overrides_from, recipe_from
from fsdp_trainer.compat.aliases import FLAGS
from fsdp_trainer.errors import UserError
from fsdp_trainer.planner.usage import parse_size
from fsdp_trainer.runtime.cards import CARDS

logger = logging.getLogger(__name__)

_FITTED = ("train", "backend", "recompute")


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


def stated_keys(args: argparse.Namespace) -> set[str]:
    """The keys set on the command line, which `--fit` does not change."""
    from fsdp_trainer.compat.fsdp import fsdp_settings
    from fsdp_trainer.config.parse import parse_overrides

    ours = [word for word in overrides_from(args) if word.startswith(_FITTED)]
    keys = {setting.key for setting in parse_overrides(ours)}
    keys.update(alias.key for alias in FLAGS if alias.key and vars(args)[alias.name] is not None)
    if args.fsdp is not None:
        keys.update(fsdp_settings(args.fsdp))
    if args.deepspeed is not None:
        keys.add("backend.offload")
    return keys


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
