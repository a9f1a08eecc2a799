"""From a recipe to a `Run` that is ready for its next step, fresh or resumed."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from torch import nn

from fsdp_trainer import remote
from fsdp_trainer.build.assembly import assemble, build_model
from fsdp_trainer.build.cpu import tuned_cpu
from fsdp_trainer.build.resolve import Resolved, resolve
from fsdp_trainer.build.resume import (
    Resume,
    choose_folder,
    find_checkpoint,
    find_previous_stage,
    require_same_data,
    require_same_model,
)
from fsdp_trainer.build.rollback import OwnCheckpoints
from fsdp_trainer.build.stored import (
    base_digest,
    check_fit,
    keep_source,
    run_folder_of,
    starting_weights,
    trusts,
    with_base,
)
from fsdp_trainer.checkpoint.folder import RunFolder, write_file, writing
from fsdp_trainer.checkpoint.format import Checkpoint
from fsdp_trainer.checkpoint.staging import out_folder, saver_for
from fsdp_trainer.config.load import dump_recipe
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, Json, LanguageModel, Stage, TensorSource, Tokenizer
from fsdp_trainer.data import require_data
from fsdp_trainer.data.tokenizer import apply_chat_settings, chat_settings, load_tokenizer
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.batches import own_rows
from fsdp_trainer.loop.callbacks import carry_shards
from fsdp_trainer.loop.inference import zero_carry
from fsdp_trainer.loop.run import Progress, Run
from fsdp_trainer.registry import MODELS
from fsdp_trainer.reporting import open_sinks
from fsdp_trainer.reporting.tensorboard_sink import require_tensorboard
from fsdp_trainer.tensors import fill, named_parameters
from fsdp_trainer.transforms.adapters import adapter_weights
from fsdp_trainer.transforms.nf4 import quantised

logger = logging.getLogger(__name__)


def _weights(
    resolved: Resolved, model: LanguageModel, checkpoint: Checkpoint | None
) -> TensorSource:
    config, plain = resolved.config, resolved.plain
    if checkpoint is None:
        base = starting_weights(config, plain, resolved.stored)
        adapted = adapter_weights(model, config.adapter, base, config.seed)
        return quantised(plain, config.adapter, adapted)
    return check_fit(model, _saved_weights(resolved, checkpoint), str(checkpoint.folder))


def _saved_weights(resolved: Resolved, checkpoint: Checkpoint) -> TensorSource:
    if checkpoint.manifest["base"] is None:
        return checkpoint.section("weights")
    config, plain = resolved.config, resolved.plain
    return with_base(checkpoint, quantised(plain, config.adapter, starting_weights(config, plain)))


def _load_optimizer(backend: Backend, checkpoint: Checkpoint) -> None:
    state = checkpoint.section("optimizer")
    for shard in backend.optimizer_state():
        # Only fp16 has a loss scale, and a run may change its precision.
        if state.shapes.get(shard.name) != shard.shape and not shard.name.startswith("loss_scale/"):
            raise UserError(
                f"Cannot carry on from {checkpoint.folder}: it lacks the optimizer state "
                f"{shard.name}. Restore that run's optim.* and gradient.mode, or start from "
                "its weights alone with model.init_from."
            )
    backend.load_optimizer_state(state)


def _restore(run: Run, checkpoint: Checkpoint) -> None:
    _load_optimizer(run.backend, checkpoint)
    fill(carry_shards(run), checkpoint.section("carry"))
    run.progress = Progress.stored(checkpoint.manifest["progress"])
    with run.reading:
        run.data.seek(run.progress.cursor)
    logger.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)


def _go_back(run: Run, resolved: Resolved, checkpoint: Checkpoint) -> None:
    run.backend.load_weights(_saved_weights(resolved, checkpoint))
    _restore(run, checkpoint)


def _inherit_chat_settings(run: Run, previous: Checkpoint) -> None:
    """A stage on text sets no template or stop tokens, but its model still needs them."""
    data, before, own = run.config.data, previous.config.data, chat_settings(run.tokenizer)
    same = (data.tokenizer, data.chat_template) == (before.tokenizer, before.chat_template)
    if same and not (own and own[1]) and (kept := run_folder_of(previous).tokenizer).is_dir():
        earlier = load_tokenizer(str(kept), trusts(run.config.model))
        apply_chat_settings(run.tokenizer, chat_settings(earlier))


def _begin_stage(run: Run, previous: Checkpoint, identity: Json) -> None:
    _load_optimizer(run.backend, previous)
    _inherit_chat_settings(run, previous)
    logger.info("Starting from the weights and optimizer state of %s.", previous.folder)
    if (identity["data"], run.config.seed) == (previous.manifest["data"], previous.config.seed):
        logger.warning("This run reads that run's data from the start. Change seed to reshuffle.")


def _write_run_folder(folder: RunFolder, run: Run, checkpoint: Checkpoint | None) -> None:
    """Nothing is written until the run is known to start, so a refused one leaves no trace."""
    with writing(folder.path):
        folder.claim()
        if not folder.holds_a_run():
            # These may be the user's own, or those of an attempt with other settings.
            folder.set_aside(folder.recipe)
        if not folder.has_ever_saved():
            in_use = (run.config.data.tokenizer, getattr(run.config.model, "path", None))
            for path in (folder.tokenizer, folder.source):
                if str(folder.place / path.name) not in in_use:
                    folder.set_aside(path)
        if checkpoint and not folder.holds_a_run():
            metrics = remote.local_if_there(checkpoint.folder.parent.parent / folder.metrics.name)
            with suppress(FileNotFoundError):
                shutil.copyfile(metrics, folder.metrics)
        folder.rewind(run.progress.step)
        write_file(folder.recipe, dump_recipe(run.config))
        _keep_tokenizer(folder, run.config, run.tokenizer)


def _keep_tokenizer(folder: RunFolder, config: Config, tokenizer: Tokenizer | None) -> None:
    built_in = config.data.tokenizer == "bytes" and not config.data.chat_template
    if tokenizer and not built_in and not folder.tokenizer.exists():
        draft = folder.path / ".tokenizer.tmp"
        draft.mkdir(exist_ok=True)
        tokenizer.save(str(draft))
        draft.rename(folder.tokenizer)


def _announce(run: Run, parameters: int) -> None:
    config, world = run.config, run.world
    accumulation = config.accumulation(world.size)
    logger.info(
        f"Training {parameters:,} parameters with {config.backend.label} on {world.size} x "
        f"{world.device.type} in {config.precision}{', compiled' if config.compile else ''}: "
        f"{run.schedule.total_steps:,} steps of {config.train.global_batch} x "
        f"{config.data.seq_len} tokens, in {accumulation} micro-batch(es) on each rank."
    )


def _identity(resolved: Resolved, module: nn.Module | None) -> Json:
    """The part of a checkpoint's manifest that is the same at every step."""
    generation = getattr(getattr(module, "generation_config", None), "to_json_string", None)
    return {
        "config": resolved.config.model_dump(mode="json"),
        "requested_model": resolved.requested_model,
        "hf_config": MODELS[resolved.config.model.kind].describe(resolved.plain),
        "generation_config": json.loads(generation()) if generation else None,
        "data": json.loads(json.dumps(resolved.data.fingerprint())),
        "total_steps": resolved.steps,
    }


def _make_run(
    resolved: Resolved,
    world: World,
    folder: RunFolder,
    identity: Json,
    checkpoint: Checkpoint | None,
    module: nn.Module | None,
) -> Run:
    config, plain = resolved.config, resolved.plain
    model = build_model(config, module)
    weights = _weights(resolved, model, checkpoint)
    params = named_parameters(model)
    trained = sum(p.numel() for p in params.values() if p.requires_grad)
    # A user's own module cannot be opened again later, so its frozen weights are saved too.
    adapters_only = config.adapter.kind != "none" and module is None
    frozen = {name for name, p in params.items() if adapters_only and not p.requires_grad}
    identity = identity | {"base": base_digest(weights, frozen) if frozen else None}
    parts = assemble(config, model, world, resolved.steps)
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
        resolved.data,
        resolved.validation,
        resolved.tokenizer,
        saver_for(folder)(folder, world, config.checkpoint, identity, frozen),
        Progress(resolved.data.cursor()),
        zero_carry(model, len(own_rows(config.train.global_batch, world)), world),
        flops_per_token,
    )
    _announce(run, trained)
    return run


@contextmanager
def training(
    config: Config,
    resume: Resume = None,
    *,
    module: nn.Module | None = None,
    name: str = "run",
    choose: Callable[[Config], Config] | None = None,
) -> Iterator[Run]:
    """`name` is for the run's folder, if `out` is not set. `choose` may name an `auto` backend."""
    require_data(config.data)  # Before a model or tokenizer is downloaded for nothing.
    if config.log.tensorboard:
        require_tensorboard()
    world = connect(config)
    folder = out_folder(world.first(lambda: choose_folder(config, resume, name)))
    with ExitStack() as stack:
        world.first(lambda: stack.enter_context(folder.locked()))
        folder.join(world)
        resumed = find_checkpoint(folder, resume, world)
        previous = None if resumed else find_previous_stage(config, world)
        # In version 1 `auto` was always the safest backend, and another rounds differently.
        if choose and (resumed is None or resumed.config.version > 1):
            config = choose(config)
        resolved = resolve(config, world, folder.place, resumed, previous, module)
        identity = _identity(resolved, module)
        if resumed is not None:
            require_same_data(resumed, identity)
            require_same_model(resumed, identity)
        elif previous is not None and previous.config.model == resolved.config.model:
            require_same_model(previous, identity)
        stack.enter_context(tuned_cpu(resolved.config, world.device))
        run = _make_run(resolved, world, folder, identity, resumed or previous, module)
        stack.callback(run.backend.close)
        stack.callback(run.saver.close)
        run.checkpoints = OwnCheckpoints(folder, world, partial(_go_back, run, resolved))
        stack.callback(setattr, run, "checkpoints", None)  # The cycle would keep the weights.
        if resumed is not None:
            _restore(run, resumed)
        elif previous is not None:
            _begin_stage(run, previous, identity)
        world.first(lambda: _write_run_folder(folder, run, resumed))
        world.first(lambda: keep_source(folder, run.config, resolved.stored, resumed or previous))
        stack.enter_context(folder.mirroring(world))
        if world.rank == 0:
            first, total = run.progress.step, run.schedule.total_steps
            run.sinks += open_sinks(folder.path, run.config, first_step=first, total_steps=total)
        for sink in run.sinks:
            stack.callback(sink.close)
        yield run
