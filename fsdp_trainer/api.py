"""`fsdp_trainer.train`: what the `train` command does, for a program."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from fsdp_trainer import build, hardware, loop
from fsdp_trainer.build.stored import open_stored
from fsdp_trainer.config.load import Recipe, load_recipe
from fsdp_trainer.config.parse import Overrides
from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed import shutdown
from fsdp_trainer.loop import Result
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.custom.model import copy_back
from fsdp_trainer.planner.worker import out_of_memory, with_backend


def train(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    model: nn.Module | None = None,
    resume: bool | str | Path = False,
) -> Result:
    """Train, in one process, under a launcher, or in the process group that already exists.

    `recipe` is a packaged recipe's name, a YAML file, a mapping or a `Config`. `overrides` is a
    list of `key=value` or a mapping of dotted keys. `resume` is True or a path, as for `--resume`.

    `model` replaces the recipe's: a transformers causal model, or any module that maps token ids
    [rows, length] to logits. A copy is trained, and the result is loaded into `model` at the end.

    A mistake raises `UserError`. Under a launcher, any error is printed once and ends all ranks.
    """
    config = load_recipe(recipe, overrides)
    if model is not None and config.model.kind != "custom":
        config = config.changed({"model": {"kind": "custom", "init_from": config.model.init_from}})
    name = Path(recipe).stem if isinstance(recipe, str | Path) else "run"
    return run_config(config, name, resume, model)


def run_config(
    config: Config, name: str, resume: bool | str | Path, module: nn.Module | None = None
) -> Result:
    with shutdown.failing_together():
        try:
            with build.training(
                config, resume, module=module, name=name, choose=with_backend
            ) as run:
                config = run.config
                result = loop.train(run)
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise out_of_memory(config, error) from error
        if module is not None and result.step:
            copy_back(module, open_stored(str(result.out)).weights(plain_model(run.config, module)))
        return result
