"""Defines the arguments that commands share: a recipe, its overrides and the backend flags."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from fsdp_trainer.compat.aliases import FLAGS, add_script_flags, script_flags
from fsdp_trainer.errors import UserError

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config

_FITTED = ("train", "backend", "recompute")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    """Call this after adding the command's own positional arguments."""
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="change a key, such as optim.lr=1e-3; `fsdp-trainer keys` lists them",
    )
    parser.add_argument("--set", nargs="*", action="extend", default=[], help=argparse.SUPPRESS)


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
    add_script_flags(parser)


def recipe_from(args: argparse.Namespace) -> Config:
    from fsdp_trainer.config.load import combine, load_recipe, recipe_names

    if flags := script_flags(args):
        from fsdp_trainer.compat.translate import translate

        world_size = getattr(args, "world_size", None) or int(os.environ.get("WORLD_SIZE", 1))
        recipe, overrides = translate(args.recipe, flags, overrides_from(args), world_size)
        return combine(recipe, overrides, fsdp=args.fsdp, deepspeed=args.deepspeed)
    if args.recipe is None:
        raise UserError(f"Give a RECIPE first: a YAML file, or one of {', '.join(recipe_names())}.")
    return load_recipe(args.recipe, overrides_from(args), fsdp=args.fsdp, deepspeed=args.deepspeed)


def stated_keys(args: argparse.Namespace) -> set[str]:
    """Returns the keys set on the command line, which `--fit` does not change."""
    from fsdp_trainer.config.fsdp import fsdp_settings
    from fsdp_trainer.config.parse import parse_overrides

    ours = [word for word in overrides_from(args) if word.startswith(_FITTED)]
    keys = {setting.key for setting in parse_overrides(ours)}
    keys.update(alias.key for alias in FLAGS if alias.key and vars(args)[alias.name] is not None)
    if args.fsdp is not None:
        keys.update(fsdp_settings(args.fsdp))
    if args.deepspeed is not None:
        keys.add("backend.offload")
    return keys
