"""Naming weights, and moving ranges of them between sources and shards in bounded memory."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import Shape, Shard, TensorSource
from fsdp_trainer.runtime.private.torch import persistent_buffers

PIECE = 1 << 20
"""Elements moved or drawn at a time. Seeded values depend on it, so it never changes."""


def derive_seed(*parts: object) -> int:
    """Returns an independent 63-bit seed for each distinct tuple of strings and integers."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the type that autocast computes in if it is on, and else the tensor's own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def to_autocast(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x))


def stored_name(path: str) -> str:
    """Returns a weight's name in checkpoints: its path without what wrappers and adapters add."""
    return path.removeprefix("wrapped.").replace(".base_layer.", ".")


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters by stored name. A tied one appears once, under its first name."""
    return {stored_name(path): value for path, value in model.named_parameters()}


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers that belong in a checkpoint, by stored name."""
    return {
        stored_name(f"{path}.{key}".lstrip(".")): value
        for path, module in model.named_modules()
        for key, value in persistent_buffers(module).items()
    }


def expert_stacks(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Returns the owner and key of each weight that has a matrix for each expert, by path.

    Adapters' factors are left out. `has_gate` marks a module of transformers' ExpertsInterface.
    """
    stacks = {}
    for path, value in model.named_parameters():
        parent, _, key = path.rpartition(".")
        if value.ndim >= 3 and not key.startswith("lora_"):
            owner = model.get_submodule(parent)
            if "experts" in path or hasattr(owner, "has_gate"):
                stacks[path] = owner, key
    return stacks


def factor_keys(key: str) -> tuple[str, str]:
    """Names the LoRA factors that a module holds beside its weight `key`, such as a stack.

    They are [..., rank, inputs] and [..., outputs, rank]. Their scale is in its `lora_scales`.
    """
    return f"lora_A_{key}", f"lora_B_{key}"


def self_contained(parts: Iterable[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Returns the parts that share no weight with the rest of the model."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(value for _, value in module.named_parameters(remove_duplicate=False))

    total = uses(model)
    return [part for part in parts if all(total[p] == n for p, n in uses(part).items())]


def weight_shapes(model: nn.Module) -> dict[str, Shape]:
    """Returns the shapes of parameters and buffers. Call it before the model is sharded."""
    weights: dict[str, Tensor] = {**named_parameters(model), **named_buffers(model)}
    return {name: tuple(value.shape) for name, value in weights.items()}


def whole_shard(name: str, tensor: Tensor) -> Shard:
    return Shard(name, tuple(tensor.shape), 0, tensor.detach())


def read_whole(source: TensorSource, name: str) -> Tensor:
    shape = source.shapes[name]
    return source.read(name, 0, math.prod(shape)).view(shape)


class Extent(NamedTuple):
    """Says where a tensor's bytes lie, whole and in order."""

    path: Path
    offset: int
    dtype: torch.dtype


def extent(source: TensorSource, name: str) -> Extent | None:
    """Asks a source that reads files where a tensor lies, if it gives those bytes unchanged."""
    found: Extent | None = source.extent(name) if hasattr(source, "extent") else None
    return found


def origin(source: TensorSource) -> object:
    """Asks a source for JSON that changes whenever its values may. None means that it has none."""
    return source.origin() if hasattr(source, "origin") else None


@torch.no_grad()
def fill(shards: Iterable[Shard], source: TensorSource) -> None:
    """Overwrites each shard with its range of the source's tensor of that name."""
    for shard in shards:
        flat = shard.data.view(-1)
        for at in range(0, flat.numel(), 8 * PIECE):
            part = flat[at : at + 8 * PIECE]
            part.copy_(source.read(shard.name, shard.start + at, shard.start + at + len(part)))


@dataclass(frozen=True)
class InMemory:
    """Tensors that already exist, as a source."""

    tensors: Mapping[str, Tensor]

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(value.shape) for name, value in self.tensors.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self.tensors[name].detach().reshape(-1)[start:stop].cpu()


class Computed:
    """Tensors that are made whole on demand; only the latest one is kept."""

    def __init__(self, shapes: Mapping[str, Shape], make: Callable[[str], Tensor]) -> None:
        self.shapes = shapes
        self._make = make
        self._latest: dict[str, Tensor] = {}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._latest:
            self._latest.clear()
            self._latest[name] = self._make(name).detach().reshape(-1)
        return self._latest[name][start:stop]


class Layered:
    """A source that reads each name from the first of several sources that has it."""

    def __init__(self, *sources: TensorSource) -> None:
        self._sources = sources
        self._owners = {name: source for source in reversed(sources) for name in source.shapes}
        self.shapes = {name: s for source in reversed(sources) for name, s in source.shapes.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._owners[name].read(name, start, stop)

    def extent(self, name: str) -> Extent | None:
        return extent(self._owners[name], name)

    def origin(self) -> object:
        origins = [origin(source) for source in self._sources]
        return None if None in origins else origins


Draw = Callable[[Tensor, torch.Generator], Tensor]


def normal(std: float) -> Draw:
    return lambda out, generator: out.normal_(0.0, std, generator=generator)


def uniform(low: float, high: float) -> Draw:
    return lambda out, generator: out.uniform_(low, high, generator=generator)


def constant(value: float) -> Draw:
    return lambda out, _: out.fill_(value)


@dataclass(frozen=True)
class Seeded:
    """Random tensors. Each piece has its own seed, so a rank draws only what it holds."""

    shapes: Mapping[str, Shape]
    seed: int
    rule: Callable[[str, Shape], Draw]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        shape = self.shapes[name]
        draw = self.rule(name, shape)
        first = start - start % PIECE
        out = torch.empty(min(math.prod(shape), stop + -stop % PIECE) - first)
        for at in range(0, len(out), PIECE):
            generator = torch.Generator().manual_seed(derive_seed(self.seed, name, first + at))
            draw(out[at : at + PIECE], generator)
        return out[start - first : stop - first]


@torch.no_grad()
def replace_parameters(model: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """Gives every parameter new storage, one at a time, keeping ties and `requires_grad`."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = nn.Parameter(make(old), old.requires_grad)
            setattr(module, key, made[old])
