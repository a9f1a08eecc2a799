"""Reads a run's first rows, without its weights, its folder or its GPUs."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.distributed.world import World
from fsdp_trainer.models import plain_model
from fsdp_trainer.optim.schedule import Schedule
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training.builder.checkpoints import find_previous_stage
from fsdp_trainer.training.builder.data import training_data
from fsdp_trainer.training.builder.peft_folder import from_peft_folder
from fsdp_trainer.training.builder.resolve import resolve_model
from fsdp_trainer.training.builder.resume import continued
from fsdp_trainer.training.builder.stored import open_stored


def first_rows(config: Config, count: int) -> tuple[list[Json], Tokenizer | None]:
    """Each row has the fields of a `Batch`, as lists. There are fewer if the data runs out."""
    source = None
    if previous := find_previous_stage(config, World(hardware.CPU)):
        config = continued(config, previous)
    elif (config := from_peft_folder(config)).model.init_from:
        source = open_stored(config.model.init_from).config
    config, tokenizer = resolve_model(config, source)
    model = plain_model(config)
    data = training_data(config, model, tokenizer)
    plan = Schedule(config, total_steps=1).plan(1)
    # Lanes depend on the size of the batch. Other data is shown even if it would not fill one.
    at_once = plan.rows if model.initial_carry(1) else config.data.seq_len // plan.length
    rows: list[Json] = []
    while len(rows) < count and (batch := data.read(at_once, plan.length)) is not None:
        parts = batch._asdict().items()
        for row in range(at_once):
            rows.append({name: None if one is None else one[row].tolist() for name, one in parts})
    return rows[:count], tokenizer
