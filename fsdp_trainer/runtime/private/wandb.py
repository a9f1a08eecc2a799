"""Wraps the undocumented names that we use of wandb."""

from __future__ import annotations


def release_run_id(run_id: str) -> None:
    """A failed `wandb.init` keeps its id in use. `wandb.teardown` would end other runs too."""
    import wandb

    wandb.setup().ensure_service().inform_finish(run_id)
