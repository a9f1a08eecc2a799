"""`fsdp_trainer.train` and `fsdp_trainer.load`: the commands' work, for a program."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdp_trainer.config.load import Recipe, load_recipe
from fsdp_trainer.config.parse import Overrides
from fsdp_trainer.config.schema import Config
from fsdp_trainer.data.formats.dataset import DATASET, DatasetReader, giving
from fsdp_trainer.distributed import hangs, launcher, rendezvous, shutdown, tasks
from fsdp_trainer.distributed.world import connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.custom.model import copy_back
from fsdp_trainer.objectives import Objective
from fsdp_trainer.planner.worker import out_of_memory, with_backend
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.builder.exporting import as_pretrained
from fsdp_trainer.training.builder.stored import open_stored
from fsdp_trainer.training.loop import Result, Run
from fsdp_trainer.training.loop.steering import Steering, UserCallback


def train(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    model: nn.Module | None = None,
    resume: bool | str | Path = False,
    dataset: Any = None,
    callbacks: Iterable[UserCallback] = (),
    objective: Objective | None = None,
) -> Result:
    """Train, in one process, under a launcher, or in the process group that already exists.

    `recipe` is a packaged recipe's name, a YAML file, a mapping or a `Config`. `overrides` is a
    list of `key=value` or a mapping of dotted keys. `resume` is True or a path, as for `--resume`.

    `model` replaces the recipe's: a transformers causal model, or any module that maps token ids
    [rows, length] to logits. A copy is trained, and the result is loaded into `model` at the end.

    `dataset` replaces the recipe's training data: a sequence or a `datasets.Dataset` of texts or
    records. Give every rank all of it.

    `objective` replaces the recipe's loss. Give it again to resume.

    Each of `callbacks` is called with each record (`.kind`, `.step`, `.values`), on every rank
    that gave it. It may return "save", or "stop" to save and return.

    A mistake raises `UserError`. Under a launcher, any error is printed once and ends all ranks.
    """
    if not torch.distributed.is_initialized():
        tasks.adopt()
    config = load_recipe(recipe, overrides)
    if model is not None and config.model.kind != "custom":
        config = config.changed({"model": {"kind": "custom", "init_from": config.model.init_from}})
    if objective is not None:
        if not isinstance(objective, Objective):
            raise UserError("objective: must be an instance of a subclass of Objective.")
        if config.objective.kind not in ("lm", objective.kind):
            raise UserError(
                f"objective: is of the kind {objective.kind}, and the recipe's is "
                f"{config.objective.kind}. Subclass that kind's class."
            )
        config = config.changed({"objective.kind": objective.kind})
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
        raise UserError("callbacks: must be a list of functions, each of which takes a record.")
    name = Path(recipe).stem if isinstance(recipe, str | Path) else "run"
    reader = None if dataset is None else DatasetReader(dataset)
    if reader is not None:
        config = _on_dataset(config)
    with giving(reader):
        return run_config(config, name, resume, model, reader, list(callbacks), objective)


def load(
    model: str | Path, overrides: Sequence[str] = (), *, dtype: torch.dtype | None = None
) -> tuple[Any, Any]:
    """A run, checkpoint, export, peft folder or Hub name, as transformers' model and tokenizer.

    The model is the one that `export` would write, on the CPU and in eval mode. The tokenizer is
    None if the run had none. `overrides` is a list of `key=value`, as for `export`.
    """
    if not isinstance(overrides, list | tuple):
        raise UserError('overrides: must be a list, such as ["model.path=NEW"].')
    return as_pretrained(os.fspath(model), overrides, dtype)


def _on_dataset(config: Config) -> Config:
    """Without what only describes the recipe's own training data."""
    unset = ["split"] if config.data.val else ["split", "val_split"]
    changes: dict[str, Any] = {f"data.{key}": None for key in (*unset, "subset", "revision")}
    return config.changed(changes | {"data.train": DATASET, "data.mix": {}})


def _require_one_dataset(config: Config, reader: DatasetReader) -> None:
    if len(set(connect(config).each(reader.content))) > 1:
        raise UserError(
            "dataset: differs between the ranks. Give each of them all of it, in the same order; "
            "every batch is divided among them."
        )


def _train(run: Run, callbacks: Sequence[UserCallback]) -> Result:
    if run.world.any(bool(callbacks)):
        run.steering = Steering(callbacks, run.world)
        run.sinks.append(run.steering)
    result = loop.train(run)
    if run.steering is not None:
        run.steering.raise_error()
    if launcher.ELASTIC and run.world.any(run.stop.evicted):
        # With status 0, torchrun on the nodes that stay would take the run for finished.
        raise SystemExit(os.EX_TEMPFAIL)
    return result


def run_config(
    config: Config,
    name: str,
    resume: bool | str | Path,
    module: nn.Module | None = None,
    dataset: DatasetReader | None = None,
    callbacks: Sequence[UserCallback] = (),
    objective: Objective | None = None,
) -> Result:
    rendezvous.warn_of_launchers_store()
    with shutdown.failing_together():
        try:
            with ExitStack() as stack, hangs.watching(config.train.hang_minutes):
                with hangs.patient():
                    if dataset is not None:
                        _require_one_dataset(config, dataset)
                    run = stack.enter_context(
                        builder.training(
                            config,
                            resume,
                            module=module,
                            objective=objective,
                            name=name,
                            choose=with_backend,
                        )
                    )
                config = run.config
                result = _train(run, callbacks)
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise out_of_memory(config, error) from error
        if module is not None and result.step:
            copy_back(module, open_stored(str(result.out)).weights(plain_model(run.config, module)))
        return result
