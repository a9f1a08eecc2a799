"""A run's first rows, without its weights, its folder or its GPUs."""

from __future__ import annotations

from fsdp_trainer import hardware
from fsdp_trainer.build.data import training_data
from fsdp_trainer.build.resolve import resolve_model
from fsdp_trainer.build.resume import continued, find_previous_stage
from fsdp_trainer.build.stored import open_stored
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.distributed.world import World
from fsdp_trainer.models import plain_model
from fsdp_trainer.schedule import Schedule


def first_rows(config: Config, count: int) -> tuple[list[Json], Tokenizer | None]:
    """Each row has the fields of a `Batch`, as lists. There are fewer if the data runs out."""
    source = None
    if previous := find_previous_stage(config, World(hardware.CPU)):
        config = continued(config, previous)
    elif config.model.init_from:
        source = open_stored(config.model.init_from).config
    config, tokenizer = resolve_model(config, source)
    model = plain_model(config)
    data = training_data(config, model, tokenizer)
    stage = Schedule(config, total_steps=1).stage(1)
    # Lanes depend on the size of the batch. Other data is shown even if it would not fill one.
    at_once = stage.rows if model.initial_carry(1) else config.data.seq_len // stage.length
    rows: list[Json] = []
    while len(rows) < count and (batch := data.read(at_once, stage.length)) is not None:
        parts = batch._asdict().items()
        for row in range(at_once):
            rows.append({name: None if one is None else one[row].tolist() for name, one in parts})
    return rows[:count], tokenizer
