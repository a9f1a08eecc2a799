"""Runs ZeRO-1, 2 and 3. DeepSpeed partitions, reduces, offloads and gathers; step.py updates."""

from __future__ import annotations

from typing import Any

import torch

from fsdp_trainer.backends import scaling
from fsdp_trainer.backends.setup import Setup, UsageCheck, objective, place_buffers
from fsdp_trainer.backends.zero import internals
from fsdp_trainer.backends.zero.cpu_adam import CpuAdamStep, make_cpu_adam
from fsdp_trainer.backends.zero.gathered import save_weights_by_reference
from fsdp_trainer.backends.zero.step import OwnStep
from fsdp_trainer.config.deepspeed import engine_settings
from fsdp_trainer.contracts import (
    LanguageModel,
    MicroBatch,
    Output,
    Shard,
    StepPlan,
    TensorSource,
    Update,
)
from fsdp_trainer.distributed.world import ensure_group
from fsdp_trainer.runtime import hardware
from fsdp_trainer.tensors import (
    fill,
    named_buffers,
    named_parameters,
    read_whole,
    replace_parameters,
    whole_shard,
)

# DeepSpeed's default buckets of 500M elements and more would take gigabytes of a small GPU.
_BUCKET_ELEMENTS = 1 << 24
_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size")
_STAGE3_BUCKETS = ("sub_group_size", "stage3_prefetch_bucket_size", "stage3_max_live_parameters")


def zero_settings(model: LanguageModel, setup: Setup) -> dict[str, Any]:
    config, world = setup.config, setup.world
    embedding = next((p for p in model.parameters() if p.ndim == 2), torch.empty(1, 1))
    settings = engine_settings(
        config,
        world_size=world.size,
        accumulation=config.accumulation(world.size),
        total_steps=setup.total_steps,
        warmup_steps=setup.warmup_steps,
        hidden_size=embedding.shape[1],
    )
    zero = settings["zero_optimization"]
    bucket = min(_BUCKET_ELEMENTS, 1 << sum(p.numel() for p in model.parameters()).bit_length())
    for key in _BUCKETS + (_STAGE3_BUCKETS if zero["stage"] == 3 else ()):
        zero.setdefault(key, bucket)
    zero["allgather_bucket_size"] += zero["allgather_bucket_size"] % 2  # DeepSpeed asserts it.
    if zero["stage"] == 3:
        # A block kept gathered for reuse would take its full, unsharded memory.
        zero.setdefault("stage3_max_reuse_distance", 0)
        zero["memory_efficient_linear"] = False  # See gathered.py.
    else:
        # One compiled graph serves every block, and assumes the first one's alignment.
        zero["parameter_alignment"] = True
    # A CPU has no second stream, so there it would only cost a second bucket.
    zero.setdefault("overlap_comm", zero["stage"] == 3 or hardware.gpu(world.device) is not None)
    for key in ("offload_optimizer", "offload_param"):
        if key in zero:
            zero[key].setdefault("pin_memory", True)
            zero[key]["pin_memory"] &= world.device != hardware.CPU
    if config.precision == "fp16":
        settings["fp16"].setdefault("initial_scale_power", scaling.initial_scale_power(config))
        settings["fp16"].setdefault("loss_scale_window", scaling.GROWTH_INTERVAL)
        settings["fp16"].setdefault("hysteresis", 1)
    settings |= {"zero_force_ds_cpu_optimizer": False, "zero_allow_untested_optimizer": True}
    return settings


class Zero:
    def __init__(self, model: LanguageModel, setup: Setup) -> None:
        self.model, self._world = model, setup.world
        device, dtype = setup.world.device, setup.dtype
        settings = zero_settings(model, setup)
        ensure_group(device)
        deepspeed = internals.start(setup.world)
        place_buffers(model, device)
        if settings["zero_optimization"]["stage"] == 3:
            # Untouched host memory costs nothing, and Init partitions one weight at a time.
            replace_parameters(model, lambda old: torch.empty(old.shape, dtype=dtype))
            deepspeed.zero.Init(
                module=model,
                config_dict_or_path=settings,
                dtype=dtype,
                mem_efficient_linear=False,
            )
            for block in model.blocks():
                deepspeed.utils.set_z3_leaf_module(block, True)
        else:
            replace_parameters(
                model, lambda old: torch.zeros(old.shape, dtype=dtype, device=device)
            )
        self._params = named_parameters(model)
        self._check_usage = UsageCheck(model)
        groups = [
            {"params": [self._params[n] for n in g.names], "weight_decay": g.weight_decay, "at": at}
            for at, g in enumerate(setup.groups)
        ]
        adam = make_cpu_adam(setup, groups)
        # SGD is never stepped. It only tells DeepSpeed the groups.
        inner = adam or (torch.optim.SGD(groups) if groups else None)
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=model, optimizer=inner, config=settings
        )
        if settings["zero_optimization"]["stage"] == 3:
            for block in model.blocks():
                save_weights_by_reference(block)
        names = {param: name for name, param in self._params.items()}
        self._slots = list(internals.slots(self._zero, names, setup.world)) if groups else []
        self._masters_moved = False
        self._step: CpuAdamStep | OwnStep | None = None
        if setup.make_optimizer is not None:
            internals.skip_overflows(self._zero)
            internals.reduce_each_gradient_when_final(self._zero)
            if adam is not None:
                self._step = CpuAdamStep(self._engine, self._slots, adam)
            else:
                self._step = OwnStep(self._engine, self._slots, setup)

    def _run(self, micro: MicroBatch) -> Output:
        if self._masters_moved:
            internals.publish_masters(self._zero, self._world.device)
            self._masters_moved = False
        output: Output = self._engine(micro.batch, micro.carry)
        return output

    @torch.no_grad()
    def forward(self, micro: MicroBatch) -> Output:
        return self._run(micro)

    def backward(self, micro: MicroBatch, plan: StepPlan) -> Output:
        self._engine.set_gradient_accumulation_boundary(micro.last)
        output = self._run(micro)
        loss = objective(micro, output, self._world)
        self._check_usage(loss)
        self._engine.backward(loss, scale_wrt_gas=False)
        if not micro.last:
            self._engine.step()  # Before the last micro-batch, this only counts them.
        return output

    def update(self, plan: StepPlan) -> Update:
        assert self._step is not None
        self.model.weights_changed()
        return self._step.update(plan)

    def _masters(self) -> list[Shard]:
        return [slot.shard(slot.master) for slot in self._slots]

    def _working(self) -> list[Shard]:
        buffers = [whole_shard(name, value) for name, value in named_buffers(self.model).items()]
        params = self._params.items()
        return [*(internals.working_shard(name, p, self._world) for name, p in params), *buffers]

    def weights(self) -> list[Shard]:
        trained = {slot.name for slot in self._slots}
        return [*self._masters(), *(s for s in self._working() if s.name not in trained)]

    def weights_changed(self) -> None:
        self._masters_moved = True
        self.model.weights_changed()

    def load_weights(self, source: TensorSource) -> None:
        internals.release_gathered(self._zero)
        # By name, so that a source that computes whole tensors makes each only once.
        fill(sorted([*self._masters(), *self._working()], key=lambda s: s.name), source)
        self.model.weights_changed()

    def optimizer_state(self) -> list[Shard]:
        if self._step is None:
            return []
        shards = self._step.state()
        if scale := internals.loss_scale(self._zero):
            for name, value in zip((scaling.SCALE, scaling.GOOD_STEPS), scale, strict=True):
                shards.append(whole_shard(name, torch.tensor(float(value))))
        return shards

    def load_optimizer_state(self, source: TensorSource) -> None:
        if self._step is None:
            return
        self._step.load(source)
        if internals.loss_scale(self._zero) and scaling.SCALE in source.shapes:
            scale, good_steps = (read_whole(source, n) for n in (scaling.SCALE, scaling.GOOD_STEPS))
            internals.set_loss_scale(self._zero, float(scale), int(good_steps))

    def close(self) -> None:
        self._engine.destroy()
