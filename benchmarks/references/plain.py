"""Runs the loop that one writes by hand: in one process, or on bare DDP, FSDP2 or DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.references import Sequences, resolved
from benchmarks.references.llama import Llama, short_name
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.optim import OptimConfig
from fsdp_trainer.config.schema import Config
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import read_whole

Backward = Callable[[Tensor, Tensor, bool], Tensor]
"""From inputs, targets and whether this is the step's last micro-batch, to the mean loss."""
Update = Callable[[], Any]
"""Takes the optimizer step, and returns the gradient's norm if it was clipped."""


@torch.no_grad()
def _fill(model: Llama, config: Config, device: torch.device) -> None:
    source = plain_model(config).initial_weights(config.seed)
    stored = {short_name(name): name for name in source.shapes}
    model.to_empty(device=device)
    for name, weight in model.named_parameters():
        values = read_whole(source, stored[name])
        if hasattr(weight, "to_local"):
            rows = -(-len(values) // dist.get_world_size())
            weight.to_local().copy_(values[dist.get_rank() * rows :][:rows])
        else:
            weight.copy_(values)


def _optimizers(model: Llama, config: OptimConfig, fused: bool) -> list[torch.optim.Optimizer]:
    groups: dict[tuple[bool, float, float], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        in_block, top = name.startswith("layers."), len(model.layers)
        if in_block:
            depth = top - 1 - int(name.split(".")[1])
        elif "embed" in name:
            depth = top
        else:
            depth = 0
        for_muon = config.name == "muon" and in_block and weight.ndim == 2
        decay = config.weight_decay if weight.ndim == 2 else 0.0
        lr = config.lr * config.layer_decay**depth
        groups.setdefault((for_muon, lr, decay), []).append(weight)
    rest, matrices = (
        [
            {"params": p, "lr": lr, "weight_decay": d}
            for (m, lr, d), p in groups.items()
            if m == side
        ]
        for side in (False, True)
    )
    momentum = config.effective_momentum
    if config.name == "sgd":
        # The fused SGD does not take FSDP2's tensors.
        fused &= not hasattr(model.norm.weight, "to_local")
        return [torch.optim.SGD(rest, momentum=momentum, fused=fused or None)]
    adamw = torch.optim.AdamW(rest, betas=config.betas, eps=config.eps, fused=fused or None)
    return [adamw, torch.optim.Muon(matrices, momentum=momentum)] if matrices else [adamw]


def _shard(model: Llama, config: Config, device: torch.device) -> None:
    from torch.distributed import fsdp, init_device_mesh

    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (dist.get_world_size(),))}
    if config.precision == "bf16":
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if config.backend.offload != "none":
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type != "cpu")
    for block in model.layers:
        fsdp.fully_shard(block, reshard_after_forward=config.backend.reshard, **options)
    fsdp.fully_shard(model, **options)


def _on_torch(
    model: Llama, case: Case, config: Config, device: torch.device, count: int
) -> tuple[Backward, Update]:
    sharded, optim = config.backend.name == "fsdp2", config.optim
    if sharded:
        _shard(model, config, device)
    _fill(model, config, device if config.backend.offload == "none" else torch.device("cpu"))
    replicated = case.ranks > 1 and not sharded
    wrapped: Any = model
    if replicated:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    forward = torch.compile(wrapped) if config.compile else wrapped
    optimizers, weights = _optimizers(model, optim, case.fused), list(model.parameters())
    autocast = config.precision == "bf16" and not sharded
    means: list[Tensor] = []

    def backward(inputs: Tensor, targets: Tensor, last: bool) -> Tensor:
        with wrapped.no_sync() if replicated and not last else nullcontext():
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss: Tensor = forward(inputs, targets)
            (loss / count).backward()
        return loss.detach()

    def update() -> Tensor | None:
        if optim.grokfast:
            grads = [weight.grad for weight in weights if weight.grad is not None]
            means[:] = means or [grad.clone() for grad in grads]
            for mean, grad in zip(means, grads, strict=True):
                grad.add_(mean.lerp_(grad, 1 - optim.grokfast_decay), alpha=optim.grokfast)
        norm = nn.utils.clip_grad_norm_(weights, optim.clip) if optim.clip else None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norm

    return backward, update


def _on_deepspeed(
    model: Llama, case: Case, config: Config, device: torch.device, count: int
) -> tuple[Backward, Update]:
    import deepspeed

    # Our backend does without this CPU-only extension too; it takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _fill(model, config, torch.device("cpu"))
    zero: dict[str, Any] = {"stage": int(config.backend.name[-1])}
    host = {"device": "cpu", "pin_memory": device.type != "cpu"}
    if config.backend.offload != "none":
        zero["offload_optimizer"] = host
    if config.backend.offload == "all":
        zero["offload_param"] = host
    # Our backend's sizes. DeepSpeed's own would waste gigabytes, and flatter us.
    buckets = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    zero |= dict.fromkeys((*buckets, "sub_group_size"), 1 << 24)
    engine = deepspeed.initialize(
        model=model,
        optimizer=_optimizers(model, config.optim, case.fused)[0],
        config={
            "train_micro_batch_size_per_gpu": config.train.micro_batch,
            "gradient_accumulation_steps": count,
            "gradient_clipping": config.optim.clip,
            "bf16": {"enabled": config.precision != "fp32"},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
        },
    )[0]
    if config.compile:
        engine.compile()

    def backward(inputs: Tensor, targets: Tensor, last: bool) -> Tensor:
        loss: Tensor = engine(inputs, targets)
        engine.backward(loss)
        if not last:
            engine.step()
        return loss.detach()

    def update() -> Any:
        engine.step()
        return engine.get_global_grad_norm()

    return backward, update


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    device, config = timeline.device, resolved(config, timeline.device)
    with torch.device("meta"):
        ternary, recompute = config.model.kind == "ternary", config.recompute == "full"
        model = Llama(config.model, ternary=ternary, recompute=recompute)
    if config.precision == "bf16_pure":
        model.bfloat16()
    rows, share = config.train.micro_batch, config.train.global_batch // case.ranks
    count, rank = share // rows, dist.get_rank() if dist.is_initialized() else 0
    wire = _on_deepspeed if config.backend.name.startswith("zero") else _on_torch
    backward, update = wire(model, case, config, device, count)
    sequences = Sequences(config)
    timeline.built()
    for step in range(case.warmup + case.steps):
        total = torch.zeros((), device=device)
        for index in range(count):
            first = step * config.train.global_batch + rank * share + index * rows
            inputs, targets = (part.to(device) for part in sequences.rows(first, rows))
            total += backward(inputs, targets, index == count - 1)
            timeline.micro_batch()
        norm = update()
        if case.ranks > 1:
            dist.all_reduce(total)
        loss = total.item() / count / case.ranks
        timeline.step(loss, grad_norm=None if norm is None else float(norm))
    return config
