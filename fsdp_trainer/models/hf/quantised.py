"""Reads a `quantization_config`, and finds the quantised weights among a checkpoint's tensors.

The files say which weights are quantised, and how. The config gives what they cannot, and stands
in for them where there are none yet, as for `plan`.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fsdp_trainer.contracts import Json, Shape, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.packed import Format
from fsdp_trainer.packed.formats import AWQ, GPTQ, MXFP4, Bitsandbytes, BlockFP8
from fsdp_trainer.packed.sources import Saved
from fsdp_trainer.tensors import read_whole

_KEYS = ("quantization_config", "compression_config")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
# What only a quantised weight has beside it.
_PART = re.compile(
    r"(\.(qweight|qzeros|scales|g_idx|SCB|weight_scale|weight_packed)|_scale_inv|_proj_blocks"
    r"|_proj_scales|[._]absmax|[._]quant_map|\.quant_state\.bitsandbytes__\w+)$"
)


class Unreadable(UserError):
    """Its message follows the checkpoint's name."""


class _Tensors:
    """Holds a checkpoint's tensors, and notes those that have been taken as parts."""

    def __init__(self, files: TensorSource, metas: Mapping[str, Tensor]) -> None:
        self.files, self.metas, self.taken = files, metas, set[str]()

    def take(self, key: str, *dtypes: torch.dtype, least_dims: int = 0) -> Tensor:
        if key not in self.metas:
            raise Unreadable(f"lacks {key}, a part of a quantised weight. Download it again.")
        meta = self.metas[key]
        if (dtypes and meta.dtype not in dtypes) or meta.ndim < least_dims or not meta.numel():
            raise Unreadable(
                f"{key} is {meta.dtype} of shape {list(meta.shape)}, which its format never has."
            )
        self.taken.add(key)
        return meta

    def saved(self, form: Format, shape: Shape, keys: Mapping[str, str | Tensor]) -> Saved:
        """Checks each part against the shape that the format gives it."""
        for suffix, wanted in form.parts(shape).items():
            if isinstance(key := keys[suffix], str):
                meta = self.take(key, least_dims=1)
                has = (*meta.shape[:-1], meta.shape[-1] * meta.itemsize)
                if isinstance(form, Bitsandbytes):  # Its files have every part flattened.
                    has, wanted = (meta.nbytes,), (math.prod(wanted),)
                if has != wanted:
                    raise Unreadable(
                        f"{key} has the shape {list(meta.shape)}, but a {form.name} weight of "
                        f"shape {list(shape)} needs {[*wanted[:-1], wanted[-1] // meta.itemsize]}."
                    )
        return Saved(form, shape, {suffix: [key] for suffix, key in keys.items()})


@dataclass(frozen=True)
class Method:
    """Stands for one value of `quant_method`, with the rest of its config."""

    settings: Json
    owns_layout: ClassVar[bool] = True
    """Whether it stores a row for each output even where the model's layer is a Conv1D."""

    def unsupported(self) -> Iterator[str]:
        """Yields the settings that make it a variant which cannot be read."""
        return iter(())

    def format(self, module: str, shape: Shape) -> Format | None:
        """Returns the format that the config promises for a weight of this module."""
        raise NotImplementedError

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        """Yields each quantised weight under the name that a plain checkpoint would give it."""
        raise NotImplementedError

    def skips(self, module: str) -> bool:
        for entry in (entry for key in _SKIP_LISTS for entry in self.settings.get(key) or ()):
            pattern = re.escape(str(entry)).replace(r"\*", ".*")
            if re.search(rf"(^|\.){pattern}(\.|$)", module):
                return True
        return False

    def _other_than(self, **allowed: tuple[Any, ...]) -> Iterator[str]:
        for key, values in allowed.items():
            value = self.settings.get(key)
            if value is not None and (value.lower() if type(value) is str else value) not in values:
                yield f"{key}={value}"


class _MXFP4(Method):
    def format(self, module: str, shape: Shape) -> Format | None:
        return MXFP4(transposed=True) if len(shape) == 3 and shape[1] % 32 == 0 else None

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        for name in _stems(tensors.metas, "_blocks|_scales"):
            keys = {suffix: f"{name}_{suffix}" for suffix in ("blocks", "scales")}
            blocks = tensors.take(keys["blocks"], torch.uint8, least_dims=4)
            *experts, rows, groups, _ = blocks.shape
            tensors.take(keys["scales"], torch.uint8, torch.float8_e8m0fnu)
            yield name, tensors.saved(MXFP4(transposed=True), (*experts, 32 * groups, rows), keys)


class _FP8(Method):
    owns_layout = False

    def unsupported(self) -> Iterator[str]:
        block = self.settings.get("weight_block_size", [128, 128])
        if not (isinstance(block, list) and len(block) == 2 and all(map(_is_size, block))):
            yield f"weight_block_size={json.dumps(block)}"
        yield from self._other_than(fmt=("e4m3",), activation_scheme=("dynamic",))

    def format(self, module: str, shape: Shape) -> BlockFP8:
        rows, columns = self.settings.get("weight_block_size", [128, 128])
        return BlockFP8(block=(rows, columns))

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        codes = [key for key, meta in tensors.metas.items() if meta.dtype == torch.float8_e4m3fn]
        for name in dict.fromkeys([*codes, *_stems(tensors.metas, "_scale_inv")]):
            keys = {"codes": name, "scales": f"{name}_scale_inv"}
            shape = tuple(tensors.take(name, torch.float8_e4m3fn, least_dims=2).shape)
            scales = tensors.take(keys["scales"], *_FLOATS, torch.uint8, torch.float8_e8m0fnu)
            form = replace(self.format(name, shape), scale_type=scales.dtype)
            yield name, tensors.saved(form, shape, keys)


class _Bitsandbytes(Method):
    def unsupported(self) -> Iterator[str]:
        if not (self.settings.get("load_in_4bit") or self.settings.get("_load_in_4bit")):
            yield "8 bits"
        yield from self._other_than(bnb_4bit_quant_type=("nf4", "fp4"))

    def format(self, module: str, shape: Shape) -> Format:
        nested = 256 if self.settings.get("bnb_4bit_use_double_quant") else None
        return Bitsandbytes(levels=(0.0,) * 16, nested_block=nested)  # The files have the levels.

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        codes = [key for key, meta in tensors.metas.items() if _is_column_of_bytes(meta)]
        for name in dict.fromkeys([*codes, *_stems(tensors.metas, r"\.absmax|\.quant_map")]):
            yield name, self._saved(tensors, name)

    def _saved(self, tensors: _Tensors, name: str) -> Saved:
        states = [f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
        state_key = states[states[1] in tensors.metas]
        tensors.take(state_key, torch.uint8)
        try:
            state = json.loads(read_whole(tensors.files, state_key).numpy().tobytes())
            (rows, columns), block = state["shape"], state["blocksize"]
            nested = state.get("nested_blocksize")
            offset = torch.tensor([float(state["nested_offset"]) if nested else 0.0])
            if not all(map(_is_size, (rows, columns, block, nested or 1))) or block % 2:
                raise ValueError("its sizes are impossible")
        except (ValueError, KeyError, TypeError) as error:
            raise Unreadable(f"{state_key} does not describe a matrix: {error}.") from error
        floats = ["nested_absmax", "nested_quant_map"] if nested else ["absmax"]
        for suffix in floats:
            tensors.take(f"{name}.{suffix}", torch.float32)
        if tensors.take(f"{name}.quant_map", torch.float32).shape != (16,):
            raise Unreadable(f"{name}.quant_map does not have 16 levels.")
        levels = tuple(read_whole(tensors.files, f"{name}.quant_map").tolist())
        form = Bitsandbytes(levels=levels, block=block, nested_block=nested)
        keys: dict[str, str | Tensor] = {each: f"{name}.{each}" for each in ("absmax", *floats)}
        return tensors.saved(
            form, (rows, columns), {"codes": name, **keys, "nested_offset": offset}
        )


class _Integers(Method):
    def unsupported(self) -> Iterator[str]:
        for own in (self.settings, *(self.settings.get("dynamic") or {}).values()):
            yield from Method(own or {})._other_than(bits=(4,), w_bit=(4,), pack_dtype=("int32",))
            group = (own or {}).get("group_size", 128)
            if group != -1 and not (_is_size(group) and group % 2 == 0):
                yield f"group_size={group}"

    def _own(self, module: str) -> Json | None:
        """Applies gptqmodel's `dynamic`, whose first matching pattern changes or skips a module."""
        for pattern, changes in (self.settings.get("dynamic") or {}).items():
            with suppress(re.error):
                if re.match(re.sub(r"^[+-]:", "", pattern), module):
                    return None if pattern.startswith("-:") else self.settings | changes
        return self.settings

    def _group(self, module: str) -> int:
        own = self._own(module) or self.settings
        return int(own["group_size"] if "group_size" in own else own.get("q_group_size", 128))

    def skips(self, module: str) -> bool:
        listed: list[str] = sum(self.settings.get("modules_in_block_to_quantize") or [], [])
        is_listed = not listed or ".experts" in module or module.endswith(tuple(listed))
        return super().skips(module) or not is_listed or self._own(module) is None

    def _parts(self, tensors: _Tensors) -> Iterator[tuple[str, dict[str, str], Shape, torch.dtype]]:
        """Yields each module, its parts' names, the shape of its words and its scales' type."""
        for module in _stems(tensors.metas, r"\.qweight|\.qzeros"):
            keys = {suffix: f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales")}
            words = tensors.take(keys["qweight"], torch.int32, least_dims=2)
            tensors.take(keys["qzeros"], torch.int32)
            yield module, keys, words.shape[-2:], tensors.take(keys["scales"], *_FLOATS).dtype


class _GPTQ(_Integers):
    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        layouts = ("gptq", "gptq_v2")
        yield from self._other_than(
            checkpoint_format=layouts, format=layouts, is_marlin_format=(False,)
        )

    def _format(self, module: str) -> GPTQ:
        layout = self.settings.get("checkpoint_format") or self.settings.get("format")
        return GPTQ(group=self._group(module), zeros_less_one=str(layout).lower() != "gptq_v2")

    def format(self, module: str, shape: Shape) -> Format | None:
        form = self._format(module)
        is_ragged = form.group > 0 and shape[-1] % form.group > 0
        form = replace(form, indexed=is_ragged or bool(self.settings.get("desc_act")))
        return None if shape[-1] % 8 or shape[-2] % 8 else form

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        found = list(self._parts(tensors))
        # All or none, so that a layer's experts can be stacked.
        indexed = [self._is_indexed(tensors, module, 8 * words[0]) for module, _, words, _ in found]
        for module, keys, (words, rows), scale_type in found:
            form = replace(self._format(module), scale_type=scale_type, indexed=any(indexed))
            parts = keys | {"g_idx": f"{module}.g_idx"}
            yield f"{module}.weight", tensors.saved(form, (rows, 8 * words), parts)

    def _is_indexed(self, tensors: _Tensors, module: str, columns: int) -> bool:
        """Says whether the groups are other than equal runs of inputs, whatever the config says."""
        key, group = f"{module}.g_idx", self._group(module)
        group = columns if group < 0 else group
        if key not in tensors.metas:
            return bool(self.settings.get("desc_act") or columns % group)
        tensors.take(key, torch.int32)
        index = read_whole(tensors.files, key)
        if index.min() < 0 or index.max() >= math.ceil(columns / group):
            raise Unreadable(f"{key} names groups that a group_size of {group} does not give.")
        return columns % group > 0 or not torch.equal(index.long(), torch.arange(columns) // group)


class _AWQ(_Integers):
    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        layouts = dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
        yield from self._other_than(**layouts, zero_point=(True,))
        if self.settings.get("backend") == "llm-awq":
            yield "backend=llm-awq"

    def format(self, module: str, shape: Shape) -> Format | None:
        group = self._group(module)
        return None if shape[-2] % 8 or shape[-1] % abs(group) else AWQ(group=group)

    def find(self, tensors: _Tensors) -> Iterator[tuple[str, Saved]]:
        for module, keys, (columns, words), scale_type in self._parts(tensors):
            if columns % abs(group := self._group(module)):
                raise Unreadable(f"{module} has {columns} inputs, which are no groups of {group}.")
            form = AWQ(group=group, scale_type=scale_type)
            yield f"{module}.weight", tensors.saved(form, (8 * words, columns), keys)


_METHODS = {
    "mxfp4": _MXFP4,
    "fp8": _FP8,
    "bitsandbytes": _Bitsandbytes,
    "gptq": _GPTQ,
    "awq": _AWQ,
}


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _is_column_of_bytes(meta: Tensor) -> bool:
    return meta.dtype == torch.uint8 and meta.shape[1:] == (1,)


def _stems(keys: Mapping[str, Tensor], suffixes: str) -> list[str]:
    """Returns the names that precede any of these suffixes, so that a missing part is noticed."""
    pattern = re.compile(f"(.*)(?:{suffixes})")
    return list(dict.fromkeys(found[1] for key in keys if (found := pattern.fullmatch(key))))


def unquantised(config: Json) -> Json:
    """Returns the config of the same model with plain weights."""
    return {
        key: unquantised(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def method_of(config: Json) -> Method | None:
    """Returns how a model's config says that it is quantised, or refuses that by name."""
    homes = [home for home in (config, config.get("text_config")) if isinstance(home, dict)]
    stated = next((home[key] for home in homes for key in _KEYS if home.get(key)), None)
    if stated is None:
        return None
    settings = stated if isinstance(stated, dict) else {}
    older = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else None
    name = str(settings.get("quant_method") or older or "a method that it does not name").lower()
    if name in _METHODS:
        method = _METHODS[name](settings)
        if not (variant := ", ".join(dict.fromkeys(method.unsupported()))):
            return method
        name = f"{name} ({variant})"
    raise Unreadable(
        f"is quantised with {name}, which cannot be read. Name the model that it was made from, or "
        "a copy in MXFP4, block FP8, bitsandbytes 4-bit, or 4-bit GPTQ or AWQ (gemm)."
    )


def find_quantised(
    method: Method | None, files: TensorSource, metas: Mapping[str, Tensor]
) -> tuple[dict[str, Saved], dict[str, Tensor]]:
    """Returns the files' quantised weights, and the meta tensors of all that is plain."""
    tensors = _Tensors(files, metas)
    found = dict(method.find(tensors)) if method else {}
    plain = {key: meta for key, meta in metas.items() if key not in tensors.taken}
    for key, meta in plain.items():
        is_codes = meta.is_floating_point() and meta.itemsize == 1
        if is_codes or (_PART.search(key) and (method or not meta.is_floating_point())):
            stated = "its quantization_config" if method else "a config with no quantization_config"
            raise Unreadable(
                f"holds {key} ({meta.dtype}), so it is quantised in a way that {stated} does not "
                "describe. Name the model that it was made from."
            )
    return found, plain
