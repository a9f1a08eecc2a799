"""The arguments that several commands share: a recipe, its overrides and the backend flags."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING, Any

from fsdp_trainer.compat.aliases import FLAGS, FLAT_FILES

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
        "--set", nargs="*", action="extend", default=[], metavar="key=value", help="an older form"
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
    scripts = parser.add_argument_group(
        "flags of the original scripts",
        "With these, RECIPE may be left out. docs/migrating.md gives the details.",
    )
    for flag in FLAT_FILES:
        scripts.add_argument(flag, dest=flag, metavar="FILE", help="a flat YAML file of bp_zbp")
    for alias in FLAGS:
        takes: dict[str, Any] = {"metavar": "X"}
        if alias.takes == "switch":
            takes = {"action": "store_const", "const": "true"}
        meaning = f"{'converted to' if alias.convert else 'sets'} {alias.key}"
        scripts.add_argument(
            alias.name, dest=alias.name, help=meaning if alias.key else "has no effect", **takes
        )


def recipe_from(args: argparse.Namespace) -> Config:
    from fsdp_trainer.compat.migrate import translate
    from fsdp_trainer.config.load import combine

    flags = {
        name: value for name, value in vars(args).items() if name[0] == "-" and value is not None
    }
    world_size = getattr(args, "world_size", None) or int(os.environ.get("WORLD_SIZE", 1))
    recipe, overrides = translate(args.recipe, flags, overrides_from(args), world_size)
    return combine(recipe, overrides, fsdp=args.fsdp, deepspeed=args.deepspeed)
