"""From a recipe to a `Run` that is ready for its next step, fresh or resumed."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import nn

from fsdp_trainer import capabilities
from fsdp_trainer.build import resolve, resuming
from fsdp_trainer.build.assembly import assemble
from fsdp_trainer.build.data import training_data, validation_data
from fsdp_trainer.build.stored import (
    Stored,
    base_digest,
    check_fit,
    open_stored,
    starting_weights,
    with_base,
)
from fsdp_trainer.checkpoint.folder import RunFolder, write_file, writing
from fsdp_trainer.checkpoint.format import Checkpoint
from fsdp_trainer.checkpoint.saver import Saver
from fsdp_trainer.config.load import dump_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, Stage, TensorSource, Tokenizer
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.batches import own_rows
from fsdp_trainer.loop.callbacks import carry_shards
from fsdp_trainer.loop.inference import zero_carry
from fsdp_trainer.loop.run import Progress, Run
from fsdp_trainer.models import build_model, describe, plain_model
from fsdp_trainer.reporting import open_sinks
from fsdp_trainer.tensors import fill, named_parameters
from fsdp_trainer.transforms.adapters import adapter_weights

logger = logging.getLogger(__name__)


def check_length(model: LanguageModel, config: Config) -> None:
    if model.max_length and config.data.seq_len > model.max_length:
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than the model's {model.max_length} "
            f"positions. Set data.seq_len={model.max_length}."
        )


def _weights(
    config: Config,
    plain: LanguageModel,
    model: LanguageModel,
    stored: Stored | None,
    checkpoint: Checkpoint | None,
) -> TensorSource:
    if checkpoint is None:
        base = starting_weights(config, plain, stored)
        return adapter_weights(plain, config.adapter, base, config.seed)
    saved: TensorSource = checkpoint.section("weights")
    if checkpoint.manifest["base"] is not None:
        saved = with_base(checkpoint, starting_weights(config, plain))
    return check_fit(model, saved, str(checkpoint.folder))


def _restore(run: Run, checkpoint: Checkpoint) -> None:
    state = checkpoint.section("optimizer")
    for shard in run.backend.optimizer_state():
        # Only fp16 has a loss scale, and a run may change its precision.
        if state.shapes.get(shard.name) != shard.shape and not shard.name.startswith("loss_scale/"):
            raise UserError(
                f"Cannot resume {checkpoint.folder}: it lacks the optimizer state {shard.name}. "
                "Restore the run's optim.* and gradient.mode, or use model.init_from."
            )
    run.backend.load_optimizer_state(state)
    fill(carry_shards(run), checkpoint.section("carry"))
    run.progress = Progress(**checkpoint.manifest["progress"])
    run.data.seek(run.progress.cursor)
    logger.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)


def _furnish(folder: RunFolder, run: Run, checkpoint: Checkpoint | None) -> None:
    """Nothing is written until the run is known to start, so a refused one leaves no trace."""
    with writing(folder.path):
        if not folder.holds_a_run():
            # These may be the user's own, or those of an attempt with other settings.
            folder.set_aside(folder.recipe)
        if not folder.has_ever_saved() and str(folder.tokenizer) != run.config.data.tokenizer:
            folder.set_aside(folder.tokenizer)
        if checkpoint and not folder.holds_a_run():
            with suppress(FileNotFoundError):
                shutil.copyfile(RunFolder(checkpoint.folder.parent.parent).metrics, folder.metrics)
        folder.rewind(run.progress.step)
        write_file(folder.recipe, dump_recipe(run.config))
        _keep_tokenizer(folder, run.config, run.tokenizer)


def _keep_tokenizer(folder: RunFolder, config: Config, tokenizer: Tokenizer | None) -> None:
    if tokenizer and config.data.tokenizer != "bytes" and not folder.tokenizer.exists():
        draft = folder.path / ".tokenizer.tmp"
        draft.mkdir(exist_ok=True)
        tokenizer.save(str(draft))
        draft.rename(folder.tokenizer)


def _require_shared(folder: RunFolder) -> None:
    if not folder.path.is_dir():
        raise UserError(f"out: not every node sees {folder.path}. Put it on a shared file system.")


def _announce(run: Run, parameters: int) -> None:
    config, world = run.config, run.world
    offload = f" (offload {config.backend.offload})" if config.backend.offload != "none" else ""
    accumulation = capabilities.accumulation(config, world.size)
    logger.info(
        f"Training {parameters:,} parameters with {config.backend.name}{offload} on {world.size} x "
        f"{world.device.type} in {config.precision}{', compiled' if config.compile else ''}: "
        f"{run.schedule.total_steps:,} steps of {config.train.global_batch} x "
        f"{config.data.seq_len} tokens, in {accumulation} micro-batch(es) on each rank."
    )


def _make_run(
    config: Config,
    world: World,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    module: nn.Module | None,
) -> Run:
    requested, stored = config.model.model_dump(mode="json"), None
    if checkpoint is not None:
        config = resuming.same_run(config, checkpoint)
        requested = checkpoint.manifest["requested_model"]
    elif config.model.init_from:
        stored = open_stored(config.model.init_from)
    config, tokenizer = resolve.settle_model(config, stored.config if stored else None)
    # No backend takes `plain`, so it goes on answering for whole shapes.
    plain, model = plain_model(config, module), build_model(config, module)
    check_length(model, config)
    if config.eval.prompt is not None and (
        not tokenizer or tokenizer.vocab_size > model.vocab_size
    ):
        logger.info("No samples will be shown: there is no tokenizer that fits the model.")
        config = config.changed({"eval.prompt": None})

    if not config.eval.every:
        config = config.changed({"data.holdout": 0})  # Or `eval` would score trained-on data.
    data = training_data(config, model, tokenizer)
    validation = validation_data(config, model, tokenizer) if config.eval.every else None
    fingerprint, hf_config = json.loads(json.dumps(data.fingerprint())), describe(plain)
    if checkpoint is not None:
        saved = checkpoint.manifest
        resuming.require_same(checkpoint, "data", saved["data"], fingerprint)
        resuming.require_same(
            checkpoint, "model", saved["hf_config"] or {}, hf_config or {}, "model.config."
        )
    steps = resolve.count_steps(config, data)
    tokens = steps * config.train.global_batch * config.data.seq_len
    flops = tokens * plain.flops_per_token(config.data.seq_len)
    config = resolve.settle_compile(config, world.device, flops / world.size)

    weights = _weights(config, plain, model, stored, checkpoint)
    params = named_parameters(model)
    trained = sum(p.numel() for p in params.values() if p.requires_grad)
    # A user's own module cannot be opened again later, so its frozen weights are saved too.
    small = config.adapter.kind != "none" and module is None
    frozen = {name for name, p in params.items() if small and not p.requires_grad}
    identity = {
        "config": config.model_dump(mode="json"),
        "requested_model": requested,
        "hf_config": hf_config,
        "base": base_digest(weights, frozen) if frozen else None,
        "data": fingerprint,
        "total_steps": steps,
    }
    parts = assemble(config, model, world, steps)
    parts.backend.load_weights(weights)

    def flops_per_token(stage: Stage) -> float:
        plain.begin_step(stage)
        return plain.flops_per_token(stage.length)

    run = Run(
        config,
        world,
        parts.backend,
        parts.method,
        parts.schedule,
        data,
        validation,
        tokenizer,
        Saver(folder, world, config.checkpoint, identity, frozen),
        Progress(data.cursor()),
        zero_carry(model, len(own_rows(config.train.global_batch, world)), world),
        flops_per_token,
    )
    _announce(run, trained)
    return run


@contextmanager
def training(
    config: Config,
    resume: resuming.Resume = None,
    *,
    module: nn.Module | None = None,
    name: str = "run",
) -> Iterator[Run]:
    """`name` is for the run's folder, if `out` is not set."""
    if not config.data.train:  # Before a model or tokenizer is downloaded for nothing.
        raise UserError("data.train is not set. Give a file, folder, glob or data set, or `pydoc`.")
    world = connect(config)
    config = resolve.settle_engine(resolve.settle_paths(config), world.size, world.device)
    resolve.warn_of_idle_settings(config)
    folder = RunFolder(world.first(lambda: resuming.choose_folder(config, resume, name)))
    with ExitStack() as stack:
        world.first(lambda: stack.enter_context(folder.locked()))
        world.each(lambda: _require_shared(folder))
        checkpoint = resuming.find_checkpoint(folder, resume, world)
        config = config.changed({"out": str(folder.path)})
        run = _make_run(config, world, folder, checkpoint, module)
        stack.callback(run.backend.close)
        stack.callback(run.saver.close)
        if checkpoint is not None:
            _restore(run, checkpoint)
        world.first(lambda: _furnish(folder, run, checkpoint))
        if world.rank == 0:
            first, total = run.progress.step, run.schedule.total_steps
            run.sinks += open_sinks(folder.path, run.config, first_step=first, total_steps=total)
        for sink in run.sinks:
            stack.callback(sink.close)
        yield run
