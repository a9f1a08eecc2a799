"""Copies between a GPU and pinned host memory. The host waits for none of them.

So the host may read what they wrote, or write what they read, only after `hardware.synchronize`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsdp_trainer.config.schema import Config
from fsdp_trainer.costs import STAGING_BUFFERS
from fsdp_trainer.kernels.base import Cost, operator
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.device_spec import spec


def streams_update(config: Config) -> bool:
    """Tells whether offloaded weights visit the GPU to be updated.

    A CPU takes many passes to round to bf16, but for fp32 masters it is as fast as the bus.
    Grokfast needs all gradients twice.
    """
    rounds = config.base_precision == "bf16_pure" and not config.optim.grokfast
    return config.backend.offload == "all" and (rounds or config.optim.in_backward is True)


def update_device(config: Config, device: torch.device) -> torch.device | None:
    """Returns None if weights are updated where they lie."""
    return device if spec(device).asynchronous and streams_update(config) else None


@operator(
    fake=lambda like: torch.empty_like(like, device=hardware.CPU),
    cost=lambda like: Cost(0, 0, pinned=like.nbytes),
)
def host_buffer(like: Tensor) -> Tensor:
    return hardware.pinned_zeros(like.shape, like.dtype, like.device)


@operator(
    fake=lambda target, source: None,
    cost=lambda target, source: Cost(1, source.nbytes, bus=source.nbytes),
    mutates=["target"],
)
def transfer(target: Tensor, source: Tensor) -> None:
    """Copies on the current stream."""
    target.copy_(source, non_blocking=True)


def fetched(source: Tensor, device: torch.device) -> Tensor:
    target = torch.empty_like(source, device=device)
    transfer(target, source)
    return target


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


class BackgroundCopy:
    """Copies that start after the kernels queued so far, and run beside later ones.

    The GPU's tensors belong to the current stream, and are held until it has waited for the copy.
    `record_stream` would instead hold their memory for as long as the host is ahead of the GPU.
    """

    def __init__(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device
    ) -> None:
        self._targets, self._sources, self._done = targets, sources, None
        streams, side = torch.get_device_module(device), _side_stream(device)
        self._stream = streams.current_stream(device)
        side.wait_stream(self._stream)
        with streams.stream(side):
            for target, source in zip(targets, sources, strict=True):
                transfer(target, source)
        self.ended = self._done = side.record_event()

    def wait(self) -> Sequence[Tensor]:
        """Returns the targets, for kernels that are queued from now on."""
        if self._done is not None:
            self._stream.wait_event(self._done)
            self._done = None
        return self._targets

    def __del__(self) -> None:
        self.wait()


def prefetched(sources: Sequence[Tensor], device: torch.device) -> BackgroundCopy:
    return BackgroundCopy([torch.empty_like(s, device=device) for s in sources], sources, device)


def _room(tensor: Tensor) -> int:
    """Rounds its size up, so that what follows it in a buffer is aligned."""
    return tensor.nbytes + -tensor.nbytes % 64


class Staging:
    """Pinned buffers that take turns to carry mapped weights, whose own pages are not pinned.

    The host fills them, so here it does wait, if it has run that many copies ahead of the GPU.
    """

    def __init__(self, groups: Iterable[Collection[Tensor]], device: torch.device) -> None:
        """Each group holds the mapped tensors that one call may bring."""
        sizes = [{tensor: _room(tensor) for tensor in group} for group in groups]
        self._room = {tensor: size for group in sizes for tensor, size in group.items()}
        largest = max((sum(group.values()) for group in sizes), default=0)
        self._device, self._buffers = device, deque[tuple[Tensor, Any]]()
        for _ in range(STAGING_BUFFERS if largest else 0):
            self._buffers.append((hardware.pinned_zeros((largest,), torch.uint8, device), None))

    def prefetched(self, sources: Sequence[Tensor]) -> BackgroundCopy:
        if not any(source in self._room for source in sources):
            return prefetched(sources, self._device)
        buffer, last_read = self._buffers.popleft()
        if last_read is not None:
            last_read.synchronize()
        staged, free = list(sources), buffer
        for at, source in enumerate(sources):
            if source in self._room:
                staged[at] = free[: source.nbytes].view(source.dtype).copy_(source)
                free = free[self._room[source] :]
        copy = prefetched(staged, self._device)
        self._buffers.append((buffer, copy.ended))
        return copy
