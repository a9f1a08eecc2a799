"""Creates the wandb dashboard for a project."""

from __future__ import annotations

import argparse
import os

from fsdp_trainer.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("project", metavar="ENTITY/PROJECT", help="a wandb team and project")


def run(args: argparse.Namespace) -> None:
    entity, _, project = args.project.rpartition("/")
    entity = entity or os.environ.get("WANDB_ENTITY", "")
    if not entity or not project:
        raise UserError(
            f"{args.project}: a dashboard belongs to a wandb user or team. "
            "Write ENTITY/PROJECT, or set WANDB_ENTITY."
        )
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        raise UserError(
            f"WANDB_MODE={os.environ['WANDB_MODE']}: a dashboard is stored on the wandb server. "
            "Unset it and run `wandb login`."
        )
    from fsdp_trainer.reporting.dashboard import workspace

    layout = workspace(entity, project)
    try:
        print(layout.save().url)
    except Exception as error:
        raise UserError(
            f"{entity}/{project}: wandb did not save the dashboard: {error}\n"
            "Run `wandb login`, and check that the project exists."
        ) from error
