"""The arguments that several commands share: a recipe, its overrides and the backend flags."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Call this after adding the command's own positional arguments."""
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="change a key, such as optim.lr=1e-3; `fsdp-trainer keys` lists them",
    )
    parser.add_argument(
        "--set", nargs="*", action="extend", default=[], metavar="key=value", help="the same"
    )


def overrides_from(args: argparse.Namespace) -> list[str]:
    return [*args.overrides, *args.set]


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a YAML file or a packaged recipe, such as demo"
    )
    add_overrides(parser)
    parser.add_argument(
        "--fsdp",
        metavar="WORDS",
        help="full_shard, shard_grad_op, hybrid_shard, hybrid_shard_zero2 or no_shard, with "
        'offload or auto_wrap if wanted: --fsdp "full_shard offload"',
    )
    parser.add_argument("--deepspeed", metavar="FILE", help="DeepSpeed JSON, as for HF Trainer")


def recipe_from(args: argparse.Namespace) -> Config:
    from fsdp_trainer.config.load import load_recipe, recipe_names

    if args.recipe is None:
        raise UserError(f"Give a RECIPE first: a YAML file, or one of {', '.join(recipe_names())}.")
    return load_recipe(args.recipe, overrides_from(args), fsdp=args.fsdp, deepspeed=args.deepspeed)
