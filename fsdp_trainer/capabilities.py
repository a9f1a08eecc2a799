"""What each feature needs and what each backend can do. They meet here, before any allocation.

The support table in the docs and the tests' matrix are made from these declarations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum

from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError


class Ability(Enum):
    """Each value says why a backend without the ability refuses."""

    OFFLOAD_OPTIMIZER = "it cannot offload the optimizer alone"
    OFFLOAD_ALL = "it cannot offload parameters"
    HYBRID = "it has no hybrid sharding"
    MATRICES = "its optimizer sees flat slices, not matrices"
    OWN_STEP = "DeepSpeed runs the step itself, on fp32 master weights"
    EARLY_GRADIENTS = "its gradients are not final until the backward pass ends"


_ON_SHARDS = {Ability.MATRICES, Ability.OWN_STEP}
BACKENDS: dict[str, set[Ability]] = {
    "ddp": _ON_SHARDS,
    "fsdp2": _ON_SHARDS | {Ability.OFFLOAD_ALL, Ability.HYBRID, Ability.EARLY_GRADIENTS},
    "zero1": {Ability.OFFLOAD_OPTIMIZER},
    "zero2": {Ability.OFFLOAD_OPTIMIZER},
    "zero3": {Ability.OFFLOAD_OPTIMIZER, Ability.OFFLOAD_ALL},
}


@dataclass(frozen=True)
class Feature:
    key: str
    value: object
    """A value that turns the feature on."""
    needs: Ability | None = None
    instead: str = ""
    is_on: Callable[[Config], object] | None = None
    """For a feature that other values turn on as well."""

    @property
    def setting(self) -> str:
        return f"{self.key}={str(self.value).lower()}"

    def used_by(self, config: Config) -> bool:
        return bool(self.is_on(config)) if self.is_on else config.at(self.key) == self.value


FEATURES = (
    Feature("precision", "bf16"),
    Feature("precision", "fp16"),
    Feature("precision", "bf16_pure", Ability.OWN_STEP, "precision=bf16"),
    Feature("backend.offload", "optimizer", Ability.OFFLOAD_OPTIMIZER),
    Feature("backend.offload", "all", Ability.OFFLOAD_ALL),
    Feature("backend.shard_size", "node", Ability.HYBRID, is_on=lambda c: c.backend.shard_size),
    Feature("optim.name", "adamw"),
    Feature("optim.name", "sgd"),
    Feature("optim.name", "adamw8bit", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.name", "adafactor", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.name", "muon", Ability.MATRICES, "optim.name=adamw"),
    Feature("optim.in_backward", True, Ability.EARLY_GRADIENTS),
    Feature("optim.grokfast", 1.5, Ability.OWN_STEP, is_on=lambda c: c.optim.grokfast),
    Feature("optim.layer_decay", 0.9),
    Feature("optim.unfreeze_stages", 4),
    Feature("train.length_growth", True),
    Feature("gradient.mode", "zbp"),
    Feature("gradient.mode", "mezo", Ability.OWN_STEP),
    Feature("adapter.kind", "lora"),
    Feature("adapter.kind", "dora"),
    Feature("recompute", "selective"),
    Feature("recompute", "full"),
    Feature("compile", True),
)


def allows(backend: str, feature: Feature, world_size: int) -> bool:
    # With no peers there is nothing to reduce, so a gradient is final as soon as it exists.
    alone = {Ability.EARLY_GRADIENTS} if backend == "ddp" and world_size == 1 else set()
    return feature.needs is None or feature.needs in BACKENDS[backend] | alone


def accumulation(config: Config, world_size: int) -> int:
    """Micro-batches in a step on each rank."""
    return -(-config.train.global_batch // (world_size * config.train.micro_batch))


def choose_backend(config: Config, world_size: int, on_gpu: bool) -> str:
    """What `backend.name=auto` means: the first choice that can do all that the run needs."""
    order = ["fsdp2", "ddp"] if on_gpu and world_size > 1 else ["ddp", "fsdp2"]
    order += ["zero2", "zero3"]
    used = [feature for feature in FEATURES if feature.used_by(config)]
    return next((b for b in order if all(allows(b, f, world_size) for f in used)), order[0])


def _backend_refusals(config: Config, world_size: int) -> Iterator[str]:
    name = config.backend.name
    for feature in FEATURES:
        if feature.needs and feature.used_by(config) and not allows(name, feature, world_size):
            others = [f"backend.name={b}" for b in BACKENDS if allows(b, feature, world_size)]
            remedies = " or ".join(filter(None, [feature.instead, *others]))
            yield (
                f"{feature.key}={str(config.at(feature.key)).lower()} does not work with "
                f"backend.name={name}: {feature.needs.value}. Use {remedies}."
            )


def _method_refusals(config: Config, world_size: int) -> Iterator[str]:
    optim, model, mode = config.optim, config.model, config.gradient.mode
    if mode == "zbp" and model.kind != "gpt":
        yield f"gradient.mode=zbp is defined for model.kind=gpt only, not {model.kind}."
    if mode == "zbp" and config.compile is True:
        yield "gradient.mode=zbp cannot be compiled: it probes live modules. Set compile=false."
    if mode == "mezo":
        if config.precision == "bf16_pure":
            yield "gradient.mode=mezo moves weights by less than bf16 holds. Set precision=bf16."
        if optim.name != "sgd" or optim.momentum or optim.grokfast or optim.in_backward:
            yield (
                "gradient.mode=mezo stores no gradient, so its step is plain SGD. Set "
                "optim.name=sgd, with no optim.momentum, optim.grokfast or optim.in_backward."
            )
    if optim.in_backward:
        prefix = "optim.in_backward updates each weight before the whole gradient is known, so"
        if optim.clip:
            yield f"{prefix} it cannot clip. Set optim.clip=0."
        if accumulation(config, world_size) > 1:
            needed = -(-config.train.global_batch // world_size)
            yield f"{prefix} it cannot accumulate. Set train.micro_batch={needed}."
        if config.precision == "fp16":
            yield f"{prefix} it cannot skip the overflows of precision=fp16. Use bf16 or fp32."
        if model.kind == "ternary" and max(model.loops) > 1 and config.backend.name == "fsdp2":
            yield f"{prefix} under FSDP2 it cannot loop blocks. Set model.loops=1."
    if config.train.length_growth and config.data.seq_len % 8:
        yield f"train.length_growth needs data.seq_len={config.data.seq_len} to be a multiple of 8."
    if model.kind == "fractus":
        if config.train.length_growth:
            yield "train.length_growth changes the number of rows, and fractus ties a lane to each."
        if config.data.isolate_documents:
            yield "data.isolate_documents does not work with fractus, whose state spans documents."
    if config.adapter.kind != "none" and model.kind in ("fractus", "ternary"):
        yield f"adapter.kind={config.adapter.kind} needs linear layers; {model.kind} has none."
    size = config.backend.shard_size
    if isinstance(size, int) and world_size % size:
        yield f"backend.shard_size={size} must divide the number of ranks, {world_size}."


def check(config: Config, world_size: int) -> None:
    """For a config whose backend and precision are no longer `auto`."""
    refusals = [*_backend_refusals(config, world_size), *_method_refusals(config, world_size)]
    if refusals:
        raise UserError("\n".join(refusals))


def table() -> str:
    """Markdown, for the docs."""

    def cell(backend: str, feature: Feature) -> str:
        if allows(backend, feature, 2):
            return "yes"
        return "one process" if allows(backend, feature, 1) else "refused"

    rows = [["Setting", *BACKENDS], ["---"] * (1 + len(BACKENDS))]
    rows += [[f"`{f.setting}`", *(cell(backend, f) for backend in BACKENDS)] for f in FEATURES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
