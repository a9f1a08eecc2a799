"""Reads the adapters that peft saved. Every tensor of the file is used, or refused by name."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.config.peft import PeftSettings
from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime.private.peft import (
    MAGNITUDE,
    ROWS,
    A,
    B,
    saved_key,
    saved_layers,
    stacked_factors,
    targets_module,
    transposed_stacks,
    wrapper_names,
)
from fsdp_trainer.tensors import Computed, Layered, read_whole, weight_shapes
from fsdp_trainer.transforms.adapter_targets import STACKED, Target, candidates
from fsdp_trainer.transforms.adapters import factor_shapes
from fsdp_trainer.transforms.peft_files import short_names
from fsdp_trainer.transforms.token_rows import OFFSETS, read_rows, token_tables

Route = Callable[[str], tuple[str, str | None]]
"""Gives a saved weight's name in the model, and whether more than its name changes."""

_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)")


@dataclass(frozen=True)
class _Found:
    rank: int
    scale: float
    factors: Callable[[], tuple[Tensor, Tensor]]


class SavedAdapters:
    """The file's adapters, matched with the weights of a plain model."""

    def __init__(
        self, model: LanguageModel, settings: PeftSettings, files: TensorSource, route: Route
    ) -> None:
        self._settings, self._files, self._route = settings, files, route
        self._shapes, self._unused = weight_shapes(model), set(files.shapes)
        self._candidates = {target.weight: target for target in candidates(model)}
        self._found: dict[Target, _Found] = {}
        self._magnitudes: dict[str, str] = {}
        layers = saved_layers(files.shapes, A)
        self._find_layers(layers)
        self._find_stacks(layers)
        self._find_single_experts(layers)
        self._tables = {f"{name}.weight": name for name in token_tables(model)}
        self._rows = self._find_rows()
        if self._unused:
            raise UserError(
                f"{min(self._unused)} is not supported: it is no factor of a layer in this model's "
                "blocks that the config targets. Check the base, or merge the adapter in peft."
            )
        for target in self._candidates.values():
            is_layer = target.kind == "layer" and targets_module(settings, target.name)
            if (
                is_layer or settings.targets_parameter(target.weight)
            ) and target not in self._found:
                raise UserError(
                    f"its config targets {target.name}, but it has no weights for that."
                )
        if not self._found:
            raise UserError("it holds no adapter.")

    def _take(self, layer: str, part: str, shape: Shape) -> str:
        key = saved_key(layer, part)
        if key not in self._files.shapes:
            raise UserError(f"it lacks {key}.")
        if self._files.shapes[key] != shape:
            raise UserError(
                f"{key} has the shape {list(self._files.shapes[key])}, where its config and the "
                f"base give {list(shape)}."
            )
        self._unused.discard(key)
        return key

    def _pair(self, layer: str, a: Shape, b: Shape) -> Callable[[], tuple[Tensor, Tensor]]:
        first, second = self._take(layer, A, a), self._take(layer, B, b)
        return lambda: (read_whole(self._files, first), read_whole(self._files, second))

    def _target(self, weight: str) -> Target | None:
        """Returns the target that has this name, or had it in an earlier transformers."""
        if weight in self._candidates:
            return self._candidates[weight]
        name, converted = self._route(weight)
        return None if converted else self._candidates.get(name)

    def _is_targeted(self, layer: str) -> bool:
        return self._settings.target_modules == "all-linear" or targets_module(
            self._settings, layer
        )

    def _factor_shapes(self, target: Target, rank: int) -> tuple[Shape, Shape]:
        return factor_shapes(target, self._shapes[target.weight], rank)

    def _find_layers(self, layers: Sequence[str]) -> None:
        for layer in layers:
            weight = f"{layer}.weight"
            as_parameter = self._settings.targets_parameter(weight)
            if (target := self._target(weight)) and (as_parameter or self._is_targeted(layer)):
                rank, scale = self._settings.size(weight if as_parameter else layer)
                a, b = self._factor_shapes(target, rank)
                self._found[target] = _Found(rank, scale, self._pair(layer, a, b))
                if self._settings.use_dora:
                    self._magnitudes[target.owner + MAGNITUDE] = self._take(layer, MAGNITUDE, b[:1])

    def _find_stacks(self, layers: Sequence[str]) -> None:
        order = list(self._candidates.values())
        keys = {target.key for target in order if target.kind == "stack"}
        stacks: dict[str, tuple[Target, str]] = {}
        for owner in layers:
            names = filter(self._settings.targets_parameter, (f"{owner}.{key}" for key in keys))
            own = [(target, name) for name in names if (target := self._target(name))]
            own.sort(key=lambda pair: order.index(pair[0]))
            stacks.update(zip(wrapper_names(owner, len(own)), own, strict=True))
        # Only a matrix that is not square shows which of peft's two layouts the file has.
        shown = {
            self._files.shapes[saved_key(layer, A)][-1:] != a[-1:]
            for layer, (target, _) in stacks.items()
            for a, b in [self._factor_shapes(target, 1)]
            if layer in layers and a[2] != b[1]
        }
        for layer, (target, name) in stacks.items():
            rank, scale = self._settings.size(name)
            (experts, _, inputs), (_, outputs, _) = self._factor_shapes(target, rank)
            by_version = transposed_stacks(self._settings.peft_version, target.transposed)
            if flipped := all(shown) if shown else by_version:
                inputs, outputs = outputs, inputs
            pair = self._pair(layer, (experts * rank, inputs), (outputs, experts * rank))
            self._found[target] = _Found(rank, scale, partial(_stacked, pair, experts, flipped))

    def _find_single_experts(self, layers: Sequence[str]) -> None:
        """Under transformers 4, each of an expert's matrices was a layer with its own adapter."""
        groups: dict[Target, dict[str, str]] = defaultdict(dict)
        for layer in layers:
            if (match := _EXPERT.fullmatch(layer)) and self._is_targeted(layer):
                target = self._candidates.get(self._route(f"{layer}.weight")[0])
                if target and target.kind == "stack" and not self._settings.use_dora:
                    groups[target][match[2]] = layer[: match.start(1)]
        for target, parts in groups.items():
            (experts, _, inputs), (_, outputs, _) = self._factor_shapes(target, 1)
            names = [[f"{at}{e}.{part}" for part, at in parts.items()] for e in range(experts)]
            (rank, scale), *others = {self._settings.size(n) for own in names for n in own}
            if others:
                raise UserError(f"rank_pattern or alpha_pattern differs within {target.name}.")
            joined = target.key == "gate_up_proj"
            height = outputs // 2 if joined else outputs
            starts = [height * (joined and part in STACKED[target.key][2:]) for part in parts]
            pairs = [[self._pair(n, (rank, inputs), (height, rank)) for n in own] for own in names]
            factors = partial(_joined, pairs, starts, outputs)
            self._found[target] = _Found(rank * len(parts), scale, factors)

    def _find_rows(self) -> dict[str, tuple[list[int], str]]:
        """Returns the trained tokens and their key, for each embedding or head."""
        rows = {}
        for layer in saved_layers(self._files.shapes, ROWS):
            weight = f"{layer}.weight"
            weight = weight if weight in self._tables else self._route(weight)[0]
            if weight in self._tables and (ids := self._settings.rows_of(layer)):
                size, width = self._shapes[weight]
                if max(ids) >= size:
                    raise UserError(f"trainable_token_indices: the base has no token {max(ids)}.")
                rows[weight] = ids, self._take(layer, ROWS, (len(ids), width))
        if self._settings.token_ids and not rows:
            raise UserError("its config has trainable_token_indices, but it lacks their rows.")
        return rows

    @property
    def config(self) -> AdapterConfig:
        """The section that gives the model these very adapters."""
        settings, sizes = self._settings, {t: (f.rank, f.scale) for t, f in self._found.items()}
        root = math.sqrt(settings.r) if settings.use_rslora else 1
        ranks = Counter(rank for target, (rank, _) in sizes.items() if target.kind == "stack")
        usual = AdapterConfig(
            kind="dora" if settings.use_dora else "lora",
            rank=settings.r,
            expert_rank=max(ranks, key=ranks.__getitem__, default=0),
            alpha=settings.lora_alpha * root,
            dropout=settings.lora_dropout,
            targets=tuple(short_names(list(sizes), list(self._candidates.values()))),
            tokens=tuple(sorted(settings.token_ids)),
        )
        odd = [target for target in sizes if not self._has_size(target, usual)]
        own = [
            (name, rank, rank * scale)
            for rank, scale in sorted({sizes[target] for target in odd})
            for name in short_names([t for t in odd if sizes[t] == (rank, scale)], list(sizes))
        ]
        return usual.model_copy(update={"sizes": tuple(own)})

    def _has_size(self, target: Target, config: AdapterConfig) -> bool:
        found, (rank, scale) = self._found[target], target.size(config)
        return rank == found.rank and math.isclose(scale, found.scale, rel_tol=1e-6)

    def fits(self, config: AdapterConfig, targets: Sequence[Target]) -> bool:
        """Says whether a config, which adapts these targets, can take the file's weights."""
        return (
            config.kind == ("dora" if self._settings.use_dora else "lora")
            and set(targets) == self._found.keys()
            and all(self._has_size(target, config) for target in targets)
        )

    def weights(self, base: TensorSource, tokens: Sequence[int]) -> TensorSource:
        """Returns the adapters under our names, with offsets for all of `tokens`."""

        def factor(side: int) -> Computed:
            own = {target.factors[side]: (target, found) for target, found in self._found.items()}
            shapes = {n: self._factor_shapes(t, found.rank)[side] for n, (t, found) in own.items()}
            return Computed(shapes, lambda name: own[name][1].factors()[side])

        def offsets(name: str) -> Tensor:
            out, weight = torch.zeros(tables[name]), name.removesuffix(OFFSETS) + ".weight"
            if weight in self._rows:
                ids, key = self._rows[weight]
                change = read_whole(self._files, key).float() - read_rows(base, weight, ids).float()
                out[[tokens.index(token) for token in ids]] = change
            return out

        tables: dict[str, Shape] = {
            name + OFFSETS: (len(tokens), self._shapes[weight][1])
            for weight, name in self._tables.items()
            if tokens
        }
        magnitudes = Computed(
            {name: self._files.shapes[key] for name, key in self._magnitudes.items()},
            lambda name: read_whole(self._files, self._magnitudes[name]),
        )
        return Layered(factor(0), factor(1), magnitudes, Computed(tables, offsets))


def _stacked(
    pair: Callable[[], tuple[Tensor, Tensor]], experts: int, flipped: bool
) -> tuple[Tensor, Tensor]:
    a, b = stacked_factors(*pair(), experts)
    return (b.mT, a.mT) if flipped else (a, b)


def _joined(
    pairs: list[list[Callable[[], tuple[Tensor, Tensor]]]], starts: list[int], outputs: int
) -> tuple[Tensor, Tensor]:
    """Stacks the experts' adapters. Gate's and up's lie side by side, each on its own rows of B."""
    stack_a, stack_b = [], []
    for own in pairs:
        a, b = zip(*(pair() for pair in own), strict=True)
        rows = [(0, 0, start, outputs - start - len(b[0])) for start in starts]
        stack_a.append(torch.cat(a))
        stack_b.append(torch.cat(list(map(torch.nn.functional.pad, b, rows)), dim=1))
    return torch.stack(stack_a), torch.stack(stack_b)
