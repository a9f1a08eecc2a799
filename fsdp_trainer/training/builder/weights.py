"""Opens a run's weights as its model holds them: packed, and with the adapters apart."""

from __future__ import annotations

from torch import nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, TensorSource
from fsdp_trainer.distributed.world import World
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.training.builder.assembly import build_model
from fsdp_trainer.training.builder.checkpoints import find_previous_stage
from fsdp_trainer.training.builder.peft_folder import continued_weights
from fsdp_trainer.training.builder.stored import Stored, check_fit, on_base, starting_weights
from fsdp_trainer.transforms.adapters import adapter_weights
from fsdp_trainer.transforms.quantised import quantised


def saved_weights(
    config: Config, plain: LanguageModel, checkpoint: Checkpoint, world: World
) -> TensorSource:
    if checkpoint.manifest["base"] is None:
        return checkpoint.section("weights")
    return on_base(checkpoint, config, plain, world)


def weights_to_train(
    config: Config,
    plain: LanguageModel,
    model: LanguageModel,
    checkpoint: Checkpoint | None,
    world: World,
    stored: Stored | None,
) -> TensorSource:
    """Returns those of the checkpoint, or else a new run's. `stored` is its `model.init_from`."""
    if checkpoint is None:
        base = starting_weights(config, plain, stored)
        adapted = adapter_weights(model, config.adapter, base, config.seed)
        return quantised(plain, config.adapter, continued_weights(config.adapter, plain, adapted))
    saved = saved_weights(config, plain, checkpoint, world)
    return check_fit(model, saved, str(checkpoint.folder))


def first_weights(
    config: Config,
    plain: LanguageModel,
    world: World,
    stored: Stored | None = None,
    module: nn.Module | None = None,
) -> TensorSource:
    """Opens again the weights that the run started from, also after a resume."""
    previous = find_previous_stage(config, world)
    return weights_to_train(config, plain, build_model(config, module), previous, world, stored)
