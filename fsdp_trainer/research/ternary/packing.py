"""Packs ternary weights at 2 bits each, and unpacks them.

`W` is stored as `W.codes` (uint8; code + 1, four to a byte, lowest bits first), `W.gamma` and
`W.shape`. Unpacking does not give gamma * codes, whose own gamma would be smaller, but weights that
quantise to the stored codes and gamma again. So the model needs no second mode.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.research.ternary.quantise import from_bytes, ternarise, to_bytes
from fsdp_trainer.tensors import Computed, read_whole

VERSION = 1
_VERSION_NAME = "ternary_packing_version"
_PARTS = (".codes", ".gamma", ".shape")


def pack(
    weights: TensorSource, names: Collection[str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields all of `weights`, with `names` packed as a model that computes in `dtype` quantises
    them."""
    yield _VERSION_NAME, torch.tensor([VERSION])
    for name in weights.shapes:
        weight = read_whole(weights, name)
        if name not in names:
            yield name, weight
            continue
        codes, gamma = ternarise(weight.to(dtype))
        yield f"{name}.codes", to_bytes(codes)
        yield f"{name}.gamma", gamma
        yield f"{name}.shape", torch.tensor(weight.shape)


def _weights_for(codes: Tensor, gamma: float) -> Tensor:
    """Returns flat weights with these codes and a mean magnitude of gamma, even once cast to 16
    bits."""
    used = codes != 0
    count = int(used.sum())
    if not count:
        return torch.zeros(len(codes))
    total = gamma * len(codes)
    # Share the total out in steps that bf16 holds exactly. What remains is too small for a code.
    step = 2.0 ** (math.floor(math.log2(total / count)) - 7)
    each, extra = divmod(int(total / step), count)
    out = (each + (used.cumsum(0) <= extra)).mul_(codes).float().mul_(step)
    rest = total % step
    if count == len(codes):
        out[0] += rest * codes[0]
    else:
        spare = (~used).nonzero()[: math.ceil(4 * step / gamma), 0]
        out[spare] = rest / len(spare)
    return out


class _Unpacked:
    def __init__(self, source: TensorSource) -> None:
        self._source = source
        packed: dict[str, Shape] = {}
        self.shapes: dict[str, Shape] = {}
        for name, shape in source.shapes.items():
            if name.endswith(_PARTS):
                stem = name.rpartition(".")[0]
                if any(stem + part not in source.shapes for part in _PARTS):
                    raise _damaged(stem)
                shape = tuple(read_whole(source, f"{stem}.shape").tolist())
                packed[stem] = self.shapes[stem] = shape
            elif name != _VERSION_NAME:
                self.shapes[name] = shape
        self._packed = Computed(packed, self._expand)

    def _expand(self, name: str) -> Tensor:
        size = math.prod(self.shapes[name])
        data = read_whole(self._source, f"{name}.codes")
        gamma = float(read_whole(self._source, f"{name}.gamma"))
        if data.dtype != torch.uint8 or data.shape != (-(-size // 4),) or not 0 < gamma < math.inf:
            raise _damaged(name)
        codes = from_bytes(data, size)
        if (codes > 1).any():
            raise _damaged(name)
        return _weights_for(codes, gamma)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        owner = self._packed if name in self._packed.shapes else self._source
        return owner.read(name, start, stop)


def _damaged(name: str) -> UserError:
    return UserError(f"{name}: this packed weight is damaged. Export the run again.")


def unpack(source: TensorSource) -> TensorSource:
    """Returns weights that the model can load, whether `source` is packed or not."""
    if _VERSION_NAME not in source.shapes:
        return source
    version = int(read_whole(source, _VERSION_NAME))
    if version > VERSION:
        raise UserError(
            f"These ternary weights are packed in format {version}, and this fsdp-trainer reads "
            f"up to {VERSION}. Upgrade fsdp-trainer."
        )
    return _Unpacked(source)
