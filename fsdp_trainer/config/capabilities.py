"""Holds each feature's needs against the backend, the model and the GPU, before any allocation.

The support table in the docs and the tests' matrix are made from these declarations.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import BACKENDS, METHODS, MODELS, Ability
from fsdp_trainer.runtime.cards import Card

logger = logging.getLogger(__name__)

EXPERTS, CONTEXT = "backend.expert_parallel", "backend.context_parallel"
# In this section, when this key has one of these values, these keys (or all others) do nothing.
_UNUSED = (
    ("adapter", "kind", ("none",), ()),
    ("backend", "offload", ("none", "optimizer"), ("resident_blocks",)),
    ("gradient", "mode", ("bp",), ()),
    ("objective", "kind", ("lm", "distill"), ("beta",)),
    ("objective", "kind", ("lm", "dpo"), ("temperature", "label_weight")),
    ("optim", "name", ("adamw", "adamw8bit", "adafactor"), ("momentum",)),
    (
        "optim",
        "name",
        ("adamw", "adamw8bit", "adafactor", "sgd"),
        ("momentum_warmup", "base_width"),
    ),
    ("optim", "name", ("sgd", "adafactor"), ("betas", "eps")),
    ("optim", "schedule", ("cosine", "linear", "constant"), ("decay_share",)),
)


@dataclass(frozen=True)
class Feature:
    key: str
    value: object
    """A value that turns the feature on."""
    needs: Ability | None = None
    instead: str = ""
    is_on: Callable[[Config], object] | None = None
    """For a feature that other values turn on as well."""
    whole_rows: str = ""
    """Why it cannot work when a rank has only a stretch of each row, if it cannot."""

    @property
    def setting(self) -> str:
        return f"{self.key}={str(self.value).lower()}"

    def used_by(self, config: Config) -> bool:
        return bool(self.is_on(config)) if self.is_on else config.at(self.key) == self.value


_FEATURES = (
    Feature("precision", "bf16"),
    Feature("precision", "fp16"),
    Feature("precision", "bf16_pure", Ability.OWN_STEP, "precision=bf16"),
    Feature("precision", "fp8", Ability.FP8, "precision=bf16"),
    Feature("precision", "fp8_pure", Ability.FP8, "precision=bf16"),
    Feature("backend.offload", "optimizer", Ability.OFFLOAD_OPTIMIZER),
    Feature("backend.offload", "all", Ability.OFFLOAD_ALL),
    Feature("backend.shard_size", "node", Ability.HYBRID, is_on=lambda c: c.backend.shard_size),
    Feature(EXPERTS, 2, Ability.SPLITS, is_on=lambda c: c.backend.expert_parallel > 1),
    Feature(CONTEXT, 2, Ability.SPLITS, is_on=lambda c: c.backend.context_parallel > 1),
    Feature("optim.name", "adamw"),
    Feature("optim.name", "sgd"),
    Feature("optim.name", "adamw8bit", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.name", "adafactor", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.name", "muon", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.in_backward", True, Ability.EARLY_GRADIENTS),
    Feature("optim.grokfast", 1.5, Ability.MATRICES, is_on=lambda c: c.optim.grokfast),
    Feature("optim.layer_decay", 0.9),
    Feature("optim.unfreeze_stages", 4),
    Feature("train.length_growth", True),
    Feature("adapter.kind", "lora"),
    Feature("adapter.kind", "dora"),
    Feature("adapter.base", "nf4", Ability.PACKED),
    Feature("recompute", "selective"),
    Feature("recompute", "full"),
    Feature("recompute", "offload"),
    Feature("compile", True),
    Feature("objective.kind", "dpo", whole_rows="it sums over whole sequences"),
    Feature("objective.kind", "distill", whole_rows="it gives its teacher whole sequences"),
)


def features() -> list[Feature]:
    """Returns those above, and one for each gradient method but the default."""
    methods = [method for method in METHODS.values() if method.name != "bp"]
    modes = (Feature("gradient.mode", m.name, m.needs, whole_rows=m.whole_rows) for m in methods)
    return [*_FEATURES, *modes]


def allows(backend: str, feature: Feature, world_size: int) -> bool:
    return feature.needs is None or BACKENDS[backend].can(feature.needs, world_size)


def automatic_backends(config: Config, world_size: int, on_gpu: bool) -> list[str]:
    """Returns what `backend.name=auto` may mean, the safest first.

    `plan` can tell which is fastest.
    """
    names = [name for name, backend in BACKENDS.items() if backend.automatic]
    if on_gpu and world_size > 1:
        # Sharded weights need least memory, and torch's own backends no other library.
        names.sort(
            key=lambda n: not (BACKENDS[n].shards_weights and BACKENDS[n].library == "torch")
        )
    used = [feature for feature in features() if feature.used_by(config)]
    return [n for n in names if all(allows(n, f, world_size) for f in used)] or names


def _backend_refusals(config: Config, world_size: int) -> Iterator[str]:
    name = config.backend.name
    for feature in features():
        if feature.needs and feature.used_by(config) and not allows(name, feature, world_size):
            others = [f"backend.name={b}" for b in BACKENDS if allows(b, feature, world_size)]
            remedies = " or ".join(filter(None, [feature.instead, *others]))
            yield (
                f"{feature.key}={str(config.at(feature.key)).lower()} does not work with "
                f"backend.name={name}: {feature.needs.value}. Use {remedies}."
            )
    kept = config.backend.resident_blocks
    if kept and config.backend.offload == "all" and not BACKENDS[name].can_keep_blocks:
        able = " or ".join(f"backend.name={n}" for n, b in BACKENDS.items() if b.can_keep_blocks)
        yield (
            f"backend.resident_blocks={kept} does not work with backend.name={name}: it offloads "
            f"all blocks or none. Use {able}."
        )


def _method_refusals(config: Config, world_size: int) -> Iterator[str]:
    optim = config.optim
    yield from METHODS[config.gradient.mode].refusals(config)
    if optim.in_backward:
        prefix = "optim.in_backward updates each weight before the whole gradient is known, so"
        if optim.clip:
            yield f"{prefix} it cannot clip. Set optim.clip=0."
        if config.accumulation(world_size) > 1:
            needed = -(-config.train.global_batch // config.data_ranks(world_size))
            yield f"{prefix} it cannot accumulate. Set train.micro_batch={needed}."
        if config.precision == "fp16":
            yield f"{prefix} it cannot skip the overflows of precision=fp16. Use bf16 or fp32."
    if config.train.length_growth and config.data.seq_len % 8:
        yield f"train.length_growth needs data.seq_len={config.data.seq_len} to be a multiple of 8."
    size = config.backend.shard_size
    if isinstance(size, int) and world_size % size:
        yield f"backend.shard_size={size} must divide the number of ranks, {world_size}."


def _model_refusals(config: Config) -> Iterator[str]:
    kind = MODELS[config.model.kind]
    if config.adapter.kind != "none" and not kind.has_linear_layers:
        yield f"adapter.kind={config.adapter.kind} needs linear layers; {kind.name} has none."
    yield from kind.refusals(config)


def _objective_refusals(config: Config) -> Iterator[str]:
    setting = f"objective.kind={config.objective.kind}"
    if METHODS[config.gradient.mode].finite_differences:
        yield f"{setting} is tested only with backpropagation. Set gradient.mode=bp."
    if not config.objective.reads_pairs:
        return
    if config.precision != config.base_precision:
        yield (
            f"{setting} would take fp8's rounding for a preference. "
            f"Set precision={config.base_precision}."
        )
    if config.train.length_growth:
        yield f"{setting} cannot cut its pairs. Set train.length_growth=false."
    if config.train.tokens:
        yield f"{setting} has steps of any number of tokens. Set train.steps or train.epochs."


def _fp8_refusals(config: Config) -> Iterator[str]:
    setting, remedy = f"precision={config.precision}", f"Set precision={config.base_precision}."
    if not MODELS[config.model.kind].has_linear_layers:
        yield f"{setting} needs linear layers; {config.model.kind} has none. {remedy}"
    if config.adapter.kind != "none":
        yield f"{setting} takes every weight's gradient, which adapters exist to avoid. {remedy}"
    if METHODS[config.gradient.mode].finite_differences:
        mode = f"gradient.mode={config.gradient.mode}"
        yield f"{setting} rounds away the small differences that {mode} measures. {remedy}"


def _nf4_refusals(config: Config) -> Iterator[str]:
    if config.adapter.kind == "none":
        yield "adapter.base=nf4 freezes the weights, so it needs adapters. Set adapter.kind=lora."
    elif config.adapter.kind == "dora":
        yield "adapter.base=nf4 keeps no matrix to take DoRA's norms from. Set adapter.kind=lora."
    if config.gradient.mode != "bp":
        yield "adapter.base=nf4 is tested only with backpropagation. Set gradient.mode=bp."


def experts_outside_shards(experts: int, shards: int) -> str:
    return (
        f"{EXPERTS}={experts} must divide the {shards} ranks of backend.shard_size, since those "
        "hold each weight once, the experts included. Change either."
    )


def check_quantised(config: Config, name: str) -> None:
    """Refuses what cannot train adapters on a checkpoint that stays in the format of this name."""
    backend = BACKENDS.get(config.backend.name)
    if backend and not backend.can(Ability.PACKED, 2):
        cause = f"{Ability.PACKED.value}. Set backend.name=ddp"
    elif config.adapter.kind == "dora":
        cause = "there is no matrix to take DoRA's norms from. Set adapter.kind=lora"
    elif config.gradient.mode != "bp":
        cause = "that is tested only with backpropagation. Set gradient.mode=bp"
    else:
        return
    raise UserError(
        f"model.path: under adapters its weights stay in {name}, and {cause}, or train on the "
        "16-bit copy that `export` writes."
    )


def _split_refusals(config: Config, world_size: int) -> Iterator[str]:
    for axis in (EXPERTS, CONTEXT):
        if world_size % config.at(axis):
            yield f"{axis}={config.at(axis)} must divide the number of ranks, {world_size}."
    experts, shards = config.backend.expert_parallel, config.backend.shard_size
    if isinstance(shards, int) and shards % experts:
        yield experts_outside_shards(experts, shards)
    if (ranks := config.backend.context_parallel) > 1:
        for feature in features():
            if feature.whole_rows and feature.used_by(config):
                yield (
                    f"{feature.setting} does not work with {CONTEXT}={ranks}: "
                    f"{feature.whole_rows}. Set {CONTEXT}=1."
                )


def _card_refusals(config: Config, card: Card) -> Iterator[str]:
    setting = f"precision={config.precision}"
    if config.base_precision.startswith("bf16") and not card.has_bf16:
        remedy = "fp32" if config.optim.in_backward else "fp16"
        yield (
            f"{setting} needs a GPU with bf16 (SM 80 or newer), and the {card.name} has none. "
            f"Set precision={remedy}, and add --fit SIZE if that needs too much memory."
        )
    elif config.precision != config.base_precision and not card.has_fp8:
        yield (
            f"{setting} needs an NVIDIA GPU of SM 89 or newer, which the {card.name} is not. "
            f"Set precision={config.base_precision}."
        )


def check(config: Config, world_size: int, card: Card | None = None) -> None:
    """Raises UserError with every refusal. The backend and precision must no longer be `auto`."""
    refusals = [
        *_backend_refusals(config, world_size),
        *_model_refusals(config),
        *_method_refusals(config, world_size),
        *(_objective_refusals(config) if config.objective.kind != "lm" else ()),
        *(_fp8_refusals(config) if config.precision != config.base_precision else ()),
        *(_nf4_refusals(config) if config.adapter.base == "nf4" else ()),
        *(_split_refusals(config, world_size) if config.backend.splits else ()),
        *(_card_refusals(config, card) if card else ()),
    ]
    if refusals:
        raise UserError("\n".join(refusals))


def warn_of_unused_settings(config: Config) -> None:
    stated = config.model_dump(exclude_defaults=True, exclude_unset=True)
    for section, switch, values, unused in _UNUSED:
        value = config.at(f"{section}.{switch}")
        keys = [f"{section}.{k}" for k in stated.get(section, ()) if not unused or k in unused]
        if value in values and keys:
            message = "%s: no effect, since %s.%s=%s."
            logger.warning(message, ", ".join(keys), section, switch, value)
    dropping = [f"{s}.dropout" for s in ("model", "adapter") if stated.get(s, {}).get("dropout")]
    if dropping and config.objective.reads_pairs:
        logger.warning("%s: no effect, since objective.kind=dpo.", ", ".join(dropping))


def table() -> str:
    """Returns the support table in Markdown, for the docs."""

    def cell(backend: str, feature: Feature) -> str:
        if allows(backend, feature, 2):
            splits = BACKENDS[backend].can(Ability.SPLITS, 2)
            return "whole rows" if splits and feature.whole_rows else "yes"
        return "one process" if allows(backend, feature, 1) else "refused"

    rows = [["Setting", *BACKENDS], ["---"] * (1 + len(BACKENDS))]
    rows += [[f"`{f.setting}`", *(cell(backend, f) for backend in BACKENDS)] for f in features()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
