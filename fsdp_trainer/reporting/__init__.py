"""Sends records to metrics.jsonl, the console, wandb and TensorBoard, and writes reports."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config
    from fsdp_trainer.contracts import Sink


def open_sinks(folder: Path, config: Config, *, first_step: int, total_steps: int) -> list[Sink]:
    """Only rank 0 calls it. `first_step` is the step resumed from, and 0 for a fresh run."""
    from fsdp_trainer.reporting.console import ConsoleSink
    from fsdp_trainer.reporting.jsonl import JsonlSink
    from fsdp_trainer.reporting.tensorboard_sink import TensorBoardSink
    from fsdp_trainer.reporting.wandb_sink import WandbSink

    sinks: list[Sink] = [JsonlSink(folder, first_step), ConsoleSink(first_step, total_steps)]
    if config.log.tensorboard:
        sinks.append(TensorBoardSink(folder, first_step))
    if config.log.wandb:
        sinks.append(
            WandbSink(folder, config.log.wandb, config.model_dump(mode="json"), first_step)
        )
    return sinks
