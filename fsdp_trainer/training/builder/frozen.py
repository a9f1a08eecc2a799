"""Finds a file for each frozen weight of a large model: the checkpoint's own, or the cache's.

The first run writes the cache a piece at a time, and hashes the model in the same pass.
"""

from __future__ import annotations

import hashlib
import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.backends.setup import Setup
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel, Shape, TensorSource
from fsdp_trainer.costs import Sizes, is_large
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.registry import BACKENDS
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.job_memory import job_memory
from fsdp_trainer.storage import weight_cache
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.storage.mapping import MappedTensors
from fsdp_trainer.storage.tensor_files import TensorFiles, file_pieces
from fsdp_trainer.tensors import PIECE, Extent, extent, named_parameters
from fsdp_trainer.training.builder.base_model import (
    LOCATION_KEYS,
    checkpoint_digest,
    json_digest,
    signature,
    tensor_digest,
)
from fsdp_trainer.training.builder.stored import Stored, open_base, starting_weights
from fsdp_trainer.transforms.quantised import quantised, stored_only

logger = logging.getLogger(__name__)

_FORMAT = 1
"""Raise it when the same weights would be cached as other bytes."""
_MOST_THREADS = 8

Layout = dict[str, Tensor]
"""Meta tensors by name."""
Reads = list[tuple[str, int, Tensor]]


class _Hashed:
    """A source that hashes what is read from it anyway."""

    def __init__(self, source: TensorSource) -> None:
        self.shapes, self._source = source.shapes, source
        self._digests: dict[str, Any] = defaultdict(hashlib.sha256)
        self._done: dict[str, int] = defaultdict(int)
        self._thread = threading.local()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        piece = self._source.read(name, start, stop)
        self._thread.reads.append((name, start, piece))
        return piece

    def watching(self, work: Callable[[], Tensor]) -> tuple[Tensor, Reads]:
        """Runs it on any thread, and also returns what it read, for `add`."""
        self._thread.reads = []
        return work(), self._thread.reads

    def add(self, reads: Reads) -> None:
        for name, start, piece in reads:
            if 0 <= (known := self._done[name] - start) < len(piece):
                new = piece[known:].contiguous()
                self._digests[name].update(new.view(torch.uint8).numpy().data)
                self._done[name] += len(new)

    def digest(self) -> str:
        """Returns what `base_digest` would, and reads only the tensors that are still lacking."""
        whole = {name for name, done in self._done.items() if done == math.prod(self.shapes[name])}
        lacking = {name: tensor_digest(self._source, name) for name in self.shapes.keys() - whole}
        return json_digest(lacking | {name: self._digests[name].hexdigest() for name in whole})


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """Gives threads that each run torch on one core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(count, "cache") as pool:
            yield pool
    finally:
        torch.set_num_threads(before)


def _piece_size(shape: Shape, packed: bool) -> int:
    """Packed rows come in powers of two, as seeded weights are drawn, so none is drawn twice."""
    if not packed:
        return 8 * PIECE
    return shape[-1] << max(0, (4 * PIECE // shape[-1]).bit_length() - 1)


@dataclass(frozen=True)
class _Base:
    weights: TensorSource
    """The model as its digest covers it."""
    hold: Callable[[TensorSource], TensorSource]
    """Turns that into what the run's model holds."""
    signature: Callable[[], str | None]

    def files(self, layouts: list[Layout]) -> list[Path]:
        """Returns the cache's file for each layout, and writes those that it lacks."""
        if (found := self._find(layouts)) and all(found):
            return list(filter(None, found))
        with weight_cache.locked():
            found = self._find(layouts)  # Another run may have written them meanwhile.
            lacking = [layout for layout, path in zip(layouts, found, strict=True) if not path]
            written = iter(self._write(lacking) if lacking else ())
            return [path or next(written) for path in found]

    def _find(self, layouts: list[Layout]) -> list[Path | None]:
        digest = weight_cache.remembered(self.signature() or "")
        return [weight_cache.find(_key(digest, layout)) if digest else None for layout in layouts]

    def _write(self, layouts: list[Layout]) -> list[Path]:
        size, before = _bytes(layouts), self.signature()
        weight_cache.require_room(size)
        message = "Writing %.1f GiB of frozen weights to %s, for this and later runs."
        logger.info(message, size / 2**30, weight_cache.folder())
        hashed, count = _Hashed(self.weights), min(hardware.count_cores(), _MOST_THREADS)
        held = self.hold(hashed)

        def pieces(layout: Layout, name: str) -> Iterator[Tensor]:
            like = layout[name]
            step = _piece_size(like.shape, packed=name not in hashed.shapes)

            def make(start: int) -> Tensor:
                return held.read(name, start, min(like.numel(), start + step)).to(like.dtype)

            starts, begun = deque(range(0, like.numel(), step)), deque[Any]()
            ahead = 1  # The first read may make the whole tensor, which the others then share.
            while starts or begun:
                while starts and len(begun) < ahead:
                    begun.append(pool.submit(hashed.watching, partial(make, starts.popleft())))
                piece, reads = begun.popleft().result()
                hashed.add(reads)
                ahead = count + 2
                yield piece

        with _threads(count) as pool:
            drafts = [weight_cache.Draft(file_pieces(x, partial(pieces, x))) for x in layouts]
        digest = hashed.digest()
        if before is None or self.signature() != before:
            raise UserError("model: its files changed while they were being read. Start again.")
        paths = [d.commit(_key(digest, x)) for d, x in zip(drafts, layouts, strict=True)]
        weight_cache.remember(before, digest)
        return paths


def _key(digest: str, layout: Layout) -> str:
    described = {name: [like.shape, str(like.dtype)] for name, like in layout.items()}
    return json_digest([_FORMAT, digest, described])[:32]


def _bytes(layouts: list[Layout]) -> int:
    return sum(like.nbytes for layout in layouts for like in layout.values())


def _cached(base: _Base, layouts: list[Layout], on_host: bool, world: World) -> dict[str, Extent]:
    """Each node's first rank finds or writes the files. With no cache, the result is empty."""

    def files() -> list[Path]:
        try:
            return base.files(layouts)
        except OSError as error:
            size = _bytes(layouts)
            problem = (
                f"{weight_cache.folder()}: cannot take {size / 2**30:.1f} GiB of frozen weights: "
                f"{error.strerror}. Free disk space, or set FSDP_TRAINER_CACHE to another folder."
            )
            if on_host and size > job_memory().available:
                raise UserError(f"{problem} They do not fit in this host's memory.") from error
            logger.warning("%s Going on without the cache.", problem)
            return []

    found = world.each(lambda: files() if world.local_rank == 0 else [])
    first = world.rank if world.node is None else torch.distributed.get_global_rank(world.node, 0)
    cache = TensorFiles(found[first])
    return {name: cache.extent(name) for name in cache.shapes}


def _origin(checkpoint: Checkpoint, config: Config) -> object:
    """Names a base that is a checkpoint, alike in the copy that a resume opens.

    The seed draws what a larger model adds to it.
    """
    stated = [checkpoint.manifest[key] for key in ("config", "hf_config", "base")]
    section = config.model.model_dump(mode="json", exclude={*LOCATION_KEYS})
    return [checkpoint_digest(checkpoint), stated, section, config.seed]


def frozen_files(
    config: Config,
    model: LanguageModel,
    plain: LanguageModel,
    world: World,
    earlier: Checkpoint | None,
    stored: Stored | None = None,
) -> MappedTensors:
    """Returns those of the meta model's frozen weights that are worth keeping in a file.

    The run carries on the adapters of `earlier`, or else `stored` is its `model.init_from`.
    """
    if config.adapter.kind == "none" or not is_large(Sizes.of(plain).total):
        return MappedTensors()
    stored = open_base(config, earlier) if earlier else stored
    weights = stored_only(plain, starting_weights(config, plain, stored))

    def hold(source: TensorSource) -> TensorSource:
        return source if plain.stored_formats else quantised(plain, config.adapter, source)

    setup, saved = Setup(config, world), earlier.section("weights").shapes if earlier else {}
    on_host = BACKENDS[config.backend.name].maps_weights(config, world.device != hardware.CPU)
    held = hold(weights)
    shapes = {name: shape for name, shape in held.shapes.items() if name not in saved}
    extents: dict[str, Extent] = {}
    # Packed weights have a file of their own, which serves every precision.
    layouts: Mapping[torch.dtype, Layout] = defaultdict(dict)
    for name, param in named_parameters(model).items():
        # Reading a weight that we do not quantise is no slower than reading its copy.
        if param.requires_grad or name not in shapes or (name in weights.shapes and not on_host):
            continue
        dtype = setup.storage_dtype(param)
        own = extent(held, name)
        if own and own.dtype == dtype and own.offset % dtype.itemsize == 0:
            extents[name] = own
        elif param.numel():
            layouts[dtype][name] = torch.empty(shapes[name], dtype=dtype, device="meta")
    made_from = stored and stored.checkpoint and _origin(stored.checkpoint, config)
    base = _Base(weights, hold, partial(signature, weights, made_from))
    if all(world.gather(bool(layouts and base.signature()))):
        extents |= _cached(base, list(layouts.values()), on_host, world)
    return MappedTensors(extents, shapes)
