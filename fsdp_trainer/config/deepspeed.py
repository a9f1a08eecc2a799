"""Merges DeepSpeed JSON, as people write it for HF Trainer, into a config. Imports no deepspeed.

An entry either chooses the backend, or describes the training and must agree with the run, or tunes
the engine and is passed on. Any other entry is refused by name.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fsdp_trainer.config import deepspeed_entries as entries
from fsdp_trainer.config.deepspeed_entries import AUTO, OPTIMIZER_DEVICE, PARAM_DEVICE, STAGE
from fsdp_trainer.config.parse import shown
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

SOURCE = "backend.deepspeed"
STAGES = ("ddp", "zero1", "zero2", "zero3")


class _Claim(NamedTuple):
    """An entry of the file means that a key of the run has some value."""

    entry: str
    key: str
    value: Any


def fold(config: Config, source: str = SOURCE, *, offload_stated: bool = False) -> Config:
    """Returns `config` with the backend and precision that its DeepSpeed JSON asks for.

    The entries that decide a key move out of the JSON, so a saved run states them once.
    """
    given = entries.read(config.backend.deepspeed, source)
    stated = {name: value for name, value in given.items() if value != AUTO}
    decided = list(_decisions(stated, source))
    still_open = {"backend.name": AUTO, "precision": AUTO, "compile": AUTO}
    if not offload_stated:
        still_open["backend.offload"] = "none"
    changes = {c.key: c.value for c in decided if _get(config, c.key) == still_open.get(c.key)}
    if config.backend.name == AUTO and STAGE not in stated:
        if given.get(STAGE) == AUTO or "cpu" in map(stated.get, (OPTIMIZER_DEVICE, PARAM_DEVICE)):
            raise UserError(f"{source}: {STAGE} is not given. Write it, or set backend.name.")
        changes["backend.name"] = "ddp"
    moved = (STAGE, OPTIMIZER_DEVICE, PARAM_DEVICE, entries.NO_COMPILE)
    rest = {name: value for name, value in given.items() if name not in moved}
    if ignored := entries.ignored(config.backend.deepspeed):
        logger.warning("%s: as in DeepSpeed, these have no effect: %s.", source, shown(ignored))
    # Copies keep the record of which keys the user has set; `Config.changed` would not.
    top = {"precision": changes.pop("precision", config.precision)}
    top |= {"compile": changes.pop("compile")} if "compile" in changes else {}
    backend = {key.removeprefix("backend."): value for key, value in changes.items()}
    section = config.backend.model_copy(update=backend | {"deepspeed": entries.nested(rest)})
    config = config.model_copy(update={"backend": section, **top})
    _require(config, stated, [*decided, *_training(config, stated, source)], source)
    if config.backend.name not in STAGES[1:] and (idle := [n for n in stated if entries.tunes(n)]):
        logger.warning(
            "%s: backend.name=%s runs without DeepSpeed's engine, so these have no effect: %s.",
            *(source, config.backend.name, ", ".join(idle)),
        )
    return config


def backend_named(config: Config, source: str) -> str:
    """Returns the backend that the run or else its DeepSpeed JSON names, or `auto`."""
    if config.backend.name != AUTO:
        return config.backend.name
    stage = entries.read(config.backend.deepspeed, source).get(STAGE, AUTO)
    return AUTO if stage == AUTO else STAGES[stage]


def check_run(config: Config, world_size: int, total_steps: int, warmup_steps: int) -> None:
    """Refuses entries that contradict the resolved run, on any backend: stage 0 is DDP."""
    accumulation = config.accumulation(world_size)
    given = entries.read(config.backend.deepspeed, SOURCE)
    stated = {name: value for name, value in given.items() if value != AUTO}
    claims = [*_decisions(stated, SOURCE), *_training(config, stated, SOURCE)]
    if stated.get(name := "gradient_accumulation_steps", accumulation) != accumulation:
        rows = stated[name] * config.train.micro_batch * world_size
        if "train_batch_size" in stated:
            raise UserError(
                f"{SOURCE}: {name}={stated[name]}, but train_batch_size="
                f"{stated['train_batch_size']} takes {accumulation} with {world_size} rank(s) and "
                f'train.micro_batch={config.train.micro_batch}. Write "auto" for {name}.'
            )
        claims.append(_Claim(name, "train.global_batch", rows))
    for name, key, actual in (
        ("scheduler.params.total_num_steps", "train.steps", total_steps),
        ("scheduler.params.warmup_num_steps", "optim.warmup", warmup_steps),
    ):
        if stated.get(name, actual) != actual:
            claims.append(_Claim(name, key, stated[name]))
    actuals = {"train.steps": total_steps, "optim.warmup": warmup_steps}
    _require(config, stated, claims, SOURCE, actuals)


def engine_settings(
    config: Config,
    *,
    world_size: int,
    accumulation: int,
    total_steps: int,
    warmup_steps: int,
    hidden_size: int,
) -> dict[str, Any]:
    """Returns the config for `deepspeed.initialize`, which gets its optimizer and rate from us."""
    check_run(config, world_size, total_steps, warmup_steps)
    # HF Trainer's formulas. Any other "auto" among the tuning entries means the default.
    automatic = {
        "zero_optimization.reduce_bucket_size": hidden_size**2,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden_size,
    }
    offloaded = {
        OPTIMIZER_DEVICE: config.backend.offload != "none",
        PARAM_DEVICE: config.backend.offload == "all",
    }
    unused = tuple(name.removesuffix("device") for name, used in offloaded.items() if not used)
    settings = {
        name: automatic[name] if value == AUTO else value
        for name, value in entries.read(config.backend.deepspeed, SOURCE).items()
        if entries.tunes(name) and not name.startswith(unused)
        if value != AUTO or name in automatic
    }
    settings |= {name: "cpu" for name, used in offloaded.items() if used}
    settings |= {
        STAGE: STAGES.index(config.backend.name),
        "bf16.enabled": config.precision in ("bf16", "bf16_pure"),
        "fp16.enabled": config.precision == "fp16",
        # DeepSpeed clips at 1.0 unless it is told otherwise.
        "gradient_clipping": config.optim.clip,
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        "gradient_accumulation_steps": accumulation,
        # DeepSpeed requires this product. A step may hold fewer rows; we weight the loss.
        "train_batch_size": config.train.micro_batch * accumulation * world_size,
    }
    return entries.nested(settings)


def _decisions(stated: Mapping[str, Any], source: str) -> Iterator[_Claim]:
    """Yields the settings that the file implies, for keys left at `auto`."""
    if stated.get(entries.NO_COMPILE) is False:
        yield _Claim(entries.NO_COMPILE, "compile", True)
    if STAGE in stated:
        yield _Claim(STAGE, "backend.name", STAGES[stated[STAGE]])
    optimizer, weights = stated.get(OPTIMIZER_DEVICE), stated.get(PARAM_DEVICE)
    if weights == "cpu":
        if stated.get(STAGE, 3) != 3:
            raise UserError(f"{source}: {PARAM_DEVICE}=cpu needs stage 3. Remove offload_param.")
        if optimizer != "cpu":
            raise UserError(
                f"{source}: {PARAM_DEVICE}=cpu is supported only with {OPTIMIZER_DEVICE}=cpu. "
                "Offload both, or the optimizer alone."
            )
        yield _Claim(PARAM_DEVICE, "backend.offload", "all")
    elif optimizer is not None:
        if optimizer == "cpu" and stated.get(STAGE) == 0:
            raise UserError(f"{source}: {OPTIMIZER_DEVICE}=cpu needs stage 1, 2 or 3, not 0.")
        yield _Claim(
            OPTIMIZER_DEVICE, "backend.offload", "optimizer" if optimizer == "cpu" else "none"
        )
    enabled = [kind for kind in ("bf16", "fp16") if stated.get(f"{kind}.enabled")]
    if len(enabled) == 2:
        raise UserError(f"{source}: bf16.enabled and fp16.enabled are both true. Keep one.")
    if enabled:
        yield _Claim(f"{enabled[0]}.enabled", "precision", enabled[0])
    elif "bf16.enabled" in stated and "fp16.enabled" in stated:
        yield _Claim("bf16.enabled", "precision", "fp32")


def _training(config: Config, stated: Mapping[str, Any], source: str) -> Iterator[_Claim]:
    """Yields the file's training settings, which must agree with the run's."""
    for name, key in entries.SAME_AS.items():
        if name in stated:
            yield _Claim(name, key, stated[name])
    if stated.get(name := f"{config.precision[:4]}.enabled") is False:
        yield _Claim(name, "precision", "fp32")
    if (name := "optimizer.type") in stated:
        yield _Claim(name, "optim.name", entries.OPTIMIZERS[stated[name]])
    if (name := "scheduler.type") in stated:
        yield _Claim(name, "optim.schedule", entries.SCHEDULERS[stated[name]])
        if stated[name] == "WarmupDecayLR":
            yield _Claim(name, "optim.final_lr_ratio", 0)
    decoupled = stated.get("optimizer.params.adam_w_mode", True)
    is_adam = stated.get("optimizer.type") in ("Adam", "FusedAdam")
    if is_adam and not decoupled and config.optim.weight_decay:
        raise UserError(
            f"{source}: optimizer.params.adam_w_mode=false adds the decay to the gradient, and "
            "only decoupled decay is supported. Write true, or set optim.weight_decay=0."
        )


def _get(config: Config, key: str) -> Any:
    return config.optim.effective_momentum if key == "optim.momentum" else config.at(key)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple):
        return all(map(_same, one, other))
    return one == other if isinstance(one, str) else math.isclose(one, other, rel_tol=1e-12)


def _require(
    config: Config,
    stated: Mapping[str, Any],
    claims: list[_Claim],
    source: str,
    actuals: Mapping[str, Any] | None = None,
) -> None:
    """Names every contradiction at once, with the overrides that would resolve them all."""

    def word(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(word, value))
        return value if isinstance(value, str) else shown(value)

    lines, overrides = [], {}
    for entry, key, value in claims:
        actual = (actuals or {}).get(key, _get(config, key))
        if not _same(value, actual):
            lines.append(f"  {entry}={word(stated[entry])}, but the run has {key}={word(actual)}")
            overrides[key] = f"{key}={word(value)}"
    if lines:
        remedy = f'Write "auto" in the DeepSpeed JSON, or pass {" ".join(overrides.values())}'
        raise UserError("\n".join([f"{source} contradicts the run:", *lines, remedy]))
