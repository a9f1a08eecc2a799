"""Lists the entries of DeepSpeed JSON that we know, by dotted name, and the values they take."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fsdp_trainer.config.files import Bare, typed
from fsdp_trainer.config.keys import nearest
from fsdp_trainer.config.parse import shown
from fsdp_trainer.errors import UserError

AUTO = "auto"
STAGE = "zero_optimization.stage"
OPTIMIZER_DEVICE = "zero_optimization.offload_optimizer.device"
PARAM_DEVICE = "zero_optimization.offload_param.device"
NO_COMPILE = "compile.disable"

OPTIMIZERS = {"AdamW": "adamw", "Adam": "adamw", "FusedAdam": "adamw", "SGD": "sgd"}
SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
SAME_AS = {
    "train_batch_size": "train.global_batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_clipping": "optim.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "optimizer.params.momentum": "optim.momentum",
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.cos_min_ratio": "optim.final_lr_ratio",
}

# What an entry takes: one of these descriptions, or a tuple of the values that we honour.
SWITCH = "true or false"
COUNT = "a whole number, 0 or more"
SIZE = "a whole number, 1 or more"
NUMBER = "a number, 0 or more"
PAIR = "a list of two numbers"
Takes = str | tuple[Any, ...]


def _each(takes: Takes, prefix: str, names: str) -> dict[str, Takes]:
    return {prefix + name: takes for name in names.split()}


_ZERO = "zero_optimization."
# These change speed or memory, or the search for a loss scale, and go to DeepSpeed as they are.
_TUNING = {
    **_each(SWITCH, _ZERO, "overlap_comm contiguous_gradients reduce_scatter"),
    **_each(SWITCH, _ZERO, "allgather_partitions round_robin_gradients"),
    **_each(SWITCH, _ZERO, "offload_optimizer.pin_memory offload_param.pin_memory"),
    **_each(SIZE, _ZERO, "reduce_bucket_size allgather_bucket_size"),
    **_each(COUNT, _ZERO, "sub_group_size stage3_prefetch_bucket_size"),
    **_each(COUNT, _ZERO + "stage3_", "param_persistence_threshold model_persistence_threshold"),
    **_each(COUNT, _ZERO + "stage3_", "max_live_parameters max_reuse_distance"),
    **_each(NUMBER, "fp16.", "loss_scale"),
    **_each(COUNT, "fp16.", "initial_scale_power hysteresis"),
    **_each(SIZE, "fp16.", "loss_scale_window min_loss_scale"),
    **_each(SWITCH, "", "fp16.consecutive_hysteresis wall_clock_breakdown"),
    **_each(SIZE, "", "steps_per_print"),
}
_KNOWN: dict[str, Takes] = {
    **_TUNING,
    STAGE: (0, 1, 2, 3),
    OPTIMIZER_DEVICE: ("none", "cpu"),
    PARAM_DEVICE: ("none", "cpu"),
    "optimizer.type": tuple(OPTIMIZERS),
    "scheduler.type": tuple(SCHEDULERS),
    **_each(SWITCH, "", "bf16.enabled fp16.enabled optimizer.params.adam_w_mode"),
    **_each(SIZE, "", "train_batch_size train_micro_batch_size_per_gpu"),
    **_each(SIZE, "", "gradient_accumulation_steps scheduler.params.total_num_steps"),
    **_each(COUNT, "scheduler.params.", "warmup_num_steps"),
    **_each(NUMBER, "scheduler.params.", "warmup_max_lr cos_min_ratio"),
    **_each(NUMBER, "optimizer.params.", "lr eps weight_decay momentum"),
    **_each(PAIR, "optimizer.params.", "betas"),
    **_each(NUMBER, "", "gradient_clipping"),
    # Either value is fine: checkpoints always hold whole weights, and all Adam forms agree.
    **_each(SWITCH, _ZERO, "stage3_gather_16bit_weights_on_model_save"),
    **_each(SWITCH, "", "optimizer.params.torch_adam"),
    # Likewise: they guard an optimizer of the user's, or save memory that we save in another way.
    **_each(SWITCH, "", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    **_each(SWITCH, _ZERO, "memory_efficient_linear"),
    NO_COMPILE: SWITCH,
    "compile.backend": ("inductor",),
    # Accepted only with the value that matches what the trainer does.
    **_each((True,), "", "optimizer.params.bias_correction bf16.check_grad_overflow"),
    **_each((True,), _ZERO, "ignore_unused_parameters load_from_fp32_weights"),
    **_each((True,), _ZERO, "use_multi_rank_bucket_allreduce"),
    **_each((False,), _ZERO, "legacy_stage1 elastic_checkpoint"),
    **_each((False,), "", "prescale_gradients sparse_gradients optimizer.params.amsgrad"),
    **_each((False,), "", "compile.deepcompile"),
    **_each((-1,), "scheduler.params.", "last_batch_iteration"),
    **_each((0, 1), _ZERO, "zero_hpz_partition_size"),
    **_each((False,), "", "fp16.auto_cast fp16.fp16_master_weights_and_grads"),
    **_each((False,), "", "dump_state memory_breakdown"),
    **_each((False,), _ZERO, "zero_quantized_weights zero_quantized_gradients"),
    **_each((False,), _ZERO, "zero_quantized_nontrainable_weights offload_optimizer.fast_init"),
    **_each((1,), _ZERO, "offload_optimizer.ratio"),
    **_each((1,), "", "gradient_predivide_factor"),
    **_each((0,), "scheduler.params.", "warmup_min_lr warmup_min_ratio"),
    **_each(("linear",), "scheduler.params.", "warmup_type"),
}
_STAGE3_FIELDS = (
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save"),
)
# DeepSpeed reads these only for offload to NVMe, or not at all.
_IGNORED = re.compile(
    r"(aio|comms_config|monitor_config)\..*|zero_optimization\.offload_(param|optimizer)\."
    r"(nvme_path|buffer_count|buffer_size|max_in_cpu|pipeline_read|pipeline_write)"
)
# DeepSpeed would allocate a bucket of any size, and compute any power of two.
_MOST = {
    **dict.fromkeys((_ZERO + "reduce_bucket_size", _ZERO + "allgather_bucket_size"), 10**11),
    "fp16.initial_scale_power": 64,
}
_OTHER_NAMES = {
    **{_ZERO + name: f"{_ZERO}stage3_{name}" for name in _STAGE3_FIELDS},
    "bfloat16.enabled": "bf16.enabled",
    _ZERO + "cpu_offload": OPTIMIZER_DEVICE,
    _ZERO + "cpu_offload_param": PARAM_DEVICE,
    _ZERO + "cpu_offload_params": PARAM_DEVICE,
    _ZERO + "stage3_gather_fp16_weights_on_model_save": (
        _ZERO + "stage3_gather_16bit_weights_on_model_save"
    ),
}
# Why something is refused, by a part of its name or value.
_REASONS = {
    "nvme": "Offload to NVMe is not supported. Offload to the cpu",
    "deepcompile": "DeepCompile is not supported. Set compile=true to compile each block",
    "tensor_parallel.": "Tensor parallelism is not supported. Remove the section",
    "fp8.": "DeepSpeed has no such section. Remove it; precision=fp8 works on ddp and fsdp2",
    "quantized": "ZeRO++ is not supported. Remove it",
    "hpz": 'ZeRO++ is not supported. --fsdp "hybrid_shard" shards within a node',
    "mics": 'MiCS is not supported. --fsdp "hybrid_shard" shards within a node',
    "amp.": "Apex AMP is not supported. Use bf16 or fp16",
    "torch_autocast.": "Remove the section, and set precision",
    "activation_checkpointing.": "Remove the section, and set recompute=full or selective",
    "checkpoint.": "Checkpoints have one format on all backends. Remove the section",
    "wandb.": "Remove the section, and set log.wandb",
    "flops_profiler.": "Remove the section, and set log.profile_steps",
    "tensorboard.": "Remove the section, and set log.tensorboard=true",
    "csv_monitor.": "Remove the section; a run writes metrics.jsonl",
}
_SECTIONS = {name.rpartition(".")[0] for name in _KNOWN} | {"bfloat16"}


def tunes(name: str) -> bool:
    return name in _TUNING


def ignored(tree: Mapping[str, Any]) -> list[str]:
    """Returns the entries that `read` leaves out, because DeepSpeed would ignore them too."""
    return [name for name, _ in _flatten(tree, "") if _IGNORED.fullmatch(name)]


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[leaf] = value
    return tree


def read(tree: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the file's checked entries by dotted name, less those that are null or off."""
    found: dict[str, Any] = {}
    for written, value in _flatten(tree, ""):
        name = _OTHER_NAMES.get(written, written)
        if _IGNORED.fullmatch(name):
            continue
        if name != written and name.endswith(".device") and isinstance(value, bool):
            value = "cpu" if value else "none"
        if name not in _KNOWN:
            raise UserError(f"{source}: {_unknown(name)}")
        takes = _KNOWN[name]
        if (checked := _value(takes, value)) is None:
            expected = takes if isinstance(takes, str) else " or ".join(map(json.dumps, takes))
            remedy = _reason(f"{name}={value}") or f'Expected {expected}, or "auto"'
            raise UserError(f"{source}: {written} cannot be {shown(value)}. {remedy}.")
        if name in _MOST and checked != AUTO and checked > _MOST[name]:
            raise UserError(
                f"{source}: {written} cannot be {shown(value)}. The limit is {_MOST[name]:,}."
            )
        if found.setdefault(name, checked) != checked:
            raise UserError(f"{source}: {name} is given twice, once by another name. Keep one.")
    return found


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if value is None or str(key).startswith(("_comment", "comment", "//", "#")):
            continue
        if not isinstance(value, Mapping) or name in _KNOWN:
            yield name, value
        elif name in _SECTIONS or not _switched_off(value):
            yield from _flatten(value, name + ".")


def _switched_off(section: Mapping[str, Any]) -> bool:
    if "enabled" in section:
        return section["enabled"] in (False, AUTO)
    return all(value is False or value is None for value in section.values())


def _value(takes: Takes, value: Any) -> Any:
    """Returns `value` as DeepSpeed wants it, or None if the entry does not take it."""
    if isinstance(value, str):
        value = typed(Bare(value.strip().lower()))
    if value == AUTO:
        return AUTO
    if isinstance(takes, tuple):
        same_kind = (one for one in takes if isinstance(one, bool) == isinstance(value, bool))
        return next((one for one in same_kind if value in (one, str(one).lower())), None)
    if takes == SWITCH:
        return value if isinstance(value, bool) else None
    if takes == PAIR:
        pair = [_value(NUMBER, one) for one in value] if isinstance(value, list) else []
        return pair if len(pair) == 2 and None not in pair and AUTO not in pair else None
    if type(value) not in (int, float) or not (takes == SIZE) <= value < 2**64:
        return None
    if takes == NUMBER:
        return value
    return int(value) if value == math.floor(value) else None


def _reason(text: str) -> str | None:
    return next((reason for part, reason in _REASONS.items() if part in text.lower()), None)


def _unknown(name: str) -> str:
    if name in _SECTIONS:
        return f"{name} must be an object, {{...}}."
    label = name if name.isprintable() and len(name) < 100 else shown(name)
    if reason := _reason(name):
        return f"{label} cannot be used. {reason}."
    guess = nearest(name, _KNOWN, at_least=0.8)
    remedy = f"Did you mean {guess}?" if guess else "Remove it."
    return f"{label} is unknown or has not been tested with this trainer. {remedy}"
