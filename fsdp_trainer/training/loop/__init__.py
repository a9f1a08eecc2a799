"""The one training loop and its parts. They see only contracts."""

from fsdp_trainer.training.loop.run import Result, Run
from fsdp_trainer.training.loop.training import train

__all__ = ["Result", "Run", "train"]
