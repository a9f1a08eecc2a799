"""Turns a recipe into a `Run` that is ready for its next step, fresh or resumed."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, Json, LanguageModel, StepPlan, TensorSource
from fsdp_trainer.data import require_data
from fsdp_trainer.data.tokenizer import apply_chat_settings, chat_settings, load_tokenizer
from fsdp_trainer.data.tokenizer import identity as tokenizer_identity
from fsdp_trainer.distributed.world import World, connect
from fsdp_trainer.errors import UserError
from fsdp_trainer.models import describe
from fsdp_trainer.objectives import DPO, Distillation, Objective
from fsdp_trainer.reporting import open_sinks
from fsdp_trainer.reporting.tensorboard_sink import require_tensorboard
from fsdp_trainer.storage.checkpoint.format import TOKENIZER, Checkpoint
from fsdp_trainer.storage.checkpoint.saver import Saver
from fsdp_trainer.storage.checkpoint.staging import out_folder, saver_for
from fsdp_trainer.storage.mapping import MappedTensors
from fsdp_trainer.tensors import fill, named_parameters
from fsdp_trainer.training.builder.assembly import assemble, build_model, device_settings
from fsdp_trainer.training.builder.base_model import describe_base, format_settings
from fsdp_trainer.training.builder.checkpoints import (
    OwnCheckpoints,
    Resume,
    choose_folder,
    find_checkpoint,
    find_previous_stage,
)
from fsdp_trainer.training.builder.frozen import frozen_files
from fsdp_trainer.training.builder.objective import make_objective
from fsdp_trainer.training.builder.reference import score_ahead
from fsdp_trainer.training.builder.resolve import Resolved, resolve
from fsdp_trainer.training.builder.resume import (
    require_same_data,
    require_same_model,
    require_same_objective,
    validates_alike,
)
from fsdp_trainer.training.builder.run_folder import write_run_folder
from fsdp_trainer.training.builder.stored import (
    open_base,
    starting_weights,
    trusts,
)
from fsdp_trainer.training.builder.teacher import check_teacher, load_teacher
from fsdp_trainer.training.builder.weights import first_weights, saved_weights, weights_to_train
from fsdp_trainer.training.loop.batches import own_rows
from fsdp_trainer.training.loop.callbacks import carry_shards
from fsdp_trainer.training.loop.inference import zero_carry
from fsdp_trainer.training.loop.run import Progress, Run
from fsdp_trainer.training.loop.tasks import Tasks
from fsdp_trainer.transforms.quantised import stored_only

logger = logging.getLogger(__name__)


def _base(
    resolved: Resolved, earlier: Checkpoint | None, world: World
) -> tuple[Json, Checkpoint | None]:
    """Returns an adapter run's entry for the manifest, and its base if that is a checkpoint."""
    config = resolved.config
    stored = open_base(config, earlier) if earlier else resolved.stored
    checkpoint = stored.checkpoint if stored else None
    if earlier and earlier.base:
        return earlier.base, checkpoint
    weights = stored_only(resolved.plain, starting_weights(config, resolved.plain, stored))
    base = describe_base(config, weights, checkpoint, world)
    if formats := format_settings(resolved.plain):
        base["formats"] = formats
    return base, checkpoint


def _load_optimizer(backend: Backend, checkpoint: Checkpoint) -> None:
    state = checkpoint.optimizer_state()
    for shard in backend.optimizer_state():
        # Only fp16 has a loss scale, and a run may change its precision.
        if state.shapes.get(shard.name) != shard.shape and not shard.name.startswith("loss_scale/"):
            raise UserError(
                f"Cannot carry on from {checkpoint.folder}: it lacks the optimizer state "
                f"{shard.name}. Restore that run's optim.* and gradient.mode, or start from "
                "its weights alone with model.init_from."
            )
    backend.load_optimizer_state(state)


def _restore(run: Run, resolved: Resolved, checkpoint: Checkpoint) -> None:
    run.restored_weights = partial(
        saved_weights, resolved.config, resolved.plain, checkpoint, run.world
    )
    run.objective.load_state(checkpoint.section("objective"))
    _load_optimizer(run.backend, checkpoint)
    fill(carry_shards(run), checkpoint.section("carry"))
    run.progress = Progress.stored(checkpoint.manifest["progress"])
    if not validates_alike(run.config, checkpoint.config):
        run.progress.validation_changes = [*run.progress.validation_changes, checkpoint.step]
    with run.reading:
        run.data.seek(run.progress.cursor)
    logger.info("Resuming after step %d, from %s.", checkpoint.step, checkpoint.folder)


def _go_back(run: Run, resolved: Resolved, checkpoint: Checkpoint) -> None:
    run.backend.load_weights(saved_weights(resolved.config, resolved.plain, checkpoint, run.world))
    _restore(run, resolved, checkpoint)


def _inherit_chat_settings(run: Run, previous: Checkpoint) -> None:
    """A stage on text sets no template or stop tokens, but its model still needs them."""
    data, before, own = run.config.data, previous.config.data, chat_settings(run.tokenizer)
    same = (data.tokenizer, data.chat_template) == (before.tokenizer, before.chat_template)
    if same and not (own and own[1]) and (kept := previous.part(TOKENIZER)):
        earlier = load_tokenizer(str(kept), trusts(run.config.model))
        apply_chat_settings(run.tokenizer, chat_settings(earlier))


def _begin_stage(run: Run, previous: Checkpoint) -> None:
    _load_optimizer(run.backend, previous)
    _inherit_chat_settings(run, previous)
    logger.info("Starting from the weights and optimizer state of %s.", previous.folder)


def _announce(run: Run, parameters: int) -> None:
    config, world = run.config, run.world
    accumulation = config.accumulation(world.size)
    rows = "pairs of up to" if config.objective.reads_pairs else "x"
    logger.info(
        f"Training {parameters:,} parameters with {config.backend.label} on {world.size} x "
        f"{world.device.type} in {config.precision}{', compiled' if config.compile else ''}: "
        f"{run.schedule.total_steps:,} steps of {config.train.global_batch} {rows} "
        f"{config.data.seq_len} tokens, in {accumulation} micro-batch(es) on each rank."
    )


def _identity(resolved: Resolved, module: nn.Module | None, resumed: Checkpoint | None) -> Json:
    """Returns the part of a checkpoint's manifest that is the same at every step."""
    generation = getattr(getattr(module, "generation_config", None), "to_json_string", None)
    return {
        "config": resolved.recorded.model_dump(mode="json"),
        "requested_model": resolved.requested_model,
        "upgraded_keys": resumed.manifest["upgraded_keys"] if resumed else {},
        "hf_config": describe(resolved.config, resolved.plain),
        "generation_config": json.loads(generation()) if generation else None,
        "data": json.loads(json.dumps(resolved.data.fingerprint())),
        "tokenizer": resolved.tokenizer and tokenizer_identity(resolved.tokenizer),
        "data_from": resolved.data_from,
        "total_steps": resolved.steps,
        "base": None,
    }


def _require_carries_on(
    resolved: Resolved, identity: Json, resumed: Checkpoint | None, previous: Checkpoint | None
) -> None:
    if resumed is not None:
        require_same_data(resumed, identity)
        require_same_model(resumed, identity)
        require_same_objective(resumed, identity)
    elif previous is not None:
        changeable = {"config", "vocab_size"}
        sections = (previous.config.model, resolved.config.model)
        before, now = (section.model_dump(include=changeable) for section in sections)
        if before == now:
            require_same_model(previous, identity)


def _make_run(
    resolved: Resolved,
    world: World,
    model: LanguageModel,
    weights: TensorSource,
    mapped: MappedTensors | None,
    objective: Objective,
    saver: Saver,
) -> Run:
    config, plain = resolved.config, resolved.plain
    trained = sum(p.numel() for p in named_parameters(model).values() if p.requires_grad)
    parts = assemble(config, model, world, resolved.steps, objective.regularised, mapped)
    parts.backend.load_weights(weights)

    def flops_per_token(plan: StepPlan) -> float:
        plain.begin_step(plan)
        return plain.flops_per_token(plan.length)

    run = Run(
        resolved.recorded,
        world,
        parts.backend,
        objective,
        parts.method,
        parts.schedule,
        resolved.data,
        resolved.validation,
        resolved.tokenizer,
        saver,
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
    objective: Objective | None = None,
    name: str = "run",
    choose: Callable[[Config], Config] | None = None,
) -> Iterator[Run]:
    """`name` is for the run's folder, if `out` is not set. `choose` may name an `auto` backend."""
    require_data(config.data)  # Before a model or tokenizer is downloaded for nothing.
    if config.log.tensorboard:
        require_tensorboard()
    world = connect(config)
    tasks = Tasks(config, world) if config.eval.tasks else None
    folder = out_folder(world.first(lambda: choose_folder(config, resume, name)))
    with ExitStack() as stack:
        world.first(lambda: stack.enter_context(folder.locked()))
        folder.join(world)
        resumed = find_checkpoint(folder, resume, world)
        previous = None if resumed else find_previous_stage(config, world)
        if choose:
            config = choose(config)
        resolved = resolve(config, world, folder.place, resumed, previous, module)
        identity = _identity(resolved, module, resumed)
        identity["objective"] = objective and type(objective).__qualname__
        _require_carries_on(resolved, identity, resumed, previous)
        objective = make_objective(resolved.config, resolved.plain, objective)
        if isinstance(objective, Distillation):
            check_teacher(resolved.config, resolved.plain, resolved.tokenizer)
            objective.teacher, objective.digest = load_teacher(resolved.config)
            stack.callback(delattr, objective, "teacher")
        stack.enter_context(device_settings(resolved.config, world.device))
        if resolved.config.adapter.kind != "none":
            resolved.plain.stored_parts()  # The files decide which weights are packed.
        model = build_model(resolved.config, module)
        mapped = None
        if module is None:  # First, since writing the cache also gives the base's digest.
            mapped = frozen_files(
                resolved.config, model, resolved.plain, world, resumed or previous, resolved.stored
            )
        weights = weights_to_train(
            resolved.config, resolved.plain, model, resumed or previous, world, resolved.stored
        )
        frozen: set[str] = set()
        base: Checkpoint | None = None
        # A user's own module cannot be opened again later, so its frozen weights are saved too.
        if resolved.config.adapter.kind != "none" and module is None:
            frozen = {name for name, p in named_parameters(model).items() if not p.requires_grad}
            identity["base"], base = _base(resolved, resumed or previous, world)
        saver = saver_for(folder)(folder, world, config.checkpoint, identity, frozen)
        run = _make_run(resolved, world, model, weights, mapped, objective, saver)
        del model, weights  # A source holds the last tensor that it made.
        run.tasks = tasks
        stack.callback(run.backend.close)
        stack.callback(run.saver.close)
        run.checkpoints = OwnCheckpoints(folder, world, partial(_go_back, run, resolved))
        stack.callback(setattr, run, "checkpoints", None)  # The cycle would keep the weights.
        if isinstance(objective, DPO):
            origin = resolved.config, resolved.plain, world, resolved.stored, module
            run.prepare = partial(score_ahead, objective, partial(first_weights, *origin))
        if resumed is not None:
            _restore(run, resolved, resumed)
        elif previous is not None:
            _begin_stage(run, previous)
        if tasks:
            tasks.rehearse(run.config, run.backend, run.tokenizer)
        world.first(lambda: write_run_folder(folder, resolved, resumed, previous, base))
        world.first(saver.take_parts)
        stack.enter_context(folder.mirroring(world))
        if world.rank == 0:
            first, total = run.progress.step, run.schedule.total_steps
            run.sinks += open_sinks(folder.path, run.config, first_step=first, total_steps=total)
        for sink in run.sinks:
            stack.callback(sink.close)
        yield run
