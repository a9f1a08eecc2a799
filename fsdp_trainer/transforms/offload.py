"""`recompute=offload`: the input that a checkpointed block keeps waits in host memory.

It leaves while its block runs forward, and returns while the next block runs backward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.kernels.transfer import BackgroundCopy, host_buffer, prefetched
from fsdp_trainer.runtime.private.torch import active_saved_tensors_hooks


class _Input:
    """The storage of a block's input. It lives as long as autograd needs it."""

    def __init__(self, host: Tensor, device: torch.device, below: _Input | None) -> None:
        self._host, self._device = host, device
        self._below = weakref.ref(below) if below else lambda: None
        self._returning: BackgroundCopy | None = None

    def prefetch(self) -> BackgroundCopy:
        self._returning = self._returning or prefetched([self._host], self._device)
        return self._returning

    def restore(self, dtype: torch.dtype, *layout: Any) -> Tensor:
        (storage,) = self.prefetch().wait()
        if below := self._below():
            below.prefetch()
        return storage.view(dtype).as_strided(*layout)


def _saving(stream: Tensor, kept: _Input) -> saved_tensors_hooks:
    # Autograd keeps the hooks as long as what they packed, so they must not refer to the input.
    storage = id(stream.untyped_storage())
    # A compiled block saves its weights too, which a backend may have hooks of its own for.
    pack_other, unpack_other = active_saved_tensors_hooks() or (Tensor.detach, lambda saved: saved)

    def pack(t: Tensor) -> Callable[[], Tensor]:
        if t.layout == torch.strided and id(t.untyped_storage()) == storage:
            return partial(kept.restore, t.dtype, t.shape, t.stride(), t.storage_offset())
        return partial(unpack_other, pack_other(t))

    return saved_tensors_hooks(pack, lambda restore: restore())


class _Offload:
    def __init__(self) -> None:
        # Only one stream ever touches these, so each can be reused at once.
        self._spare: list[Tensor] = []
        self._latest: Callable[[], _Input | None] = lambda: None

    def _send(self, stream: Tensor) -> tuple[_Input, BackgroundCopy]:
        elements = stream.untyped_storage().nbytes() // stream.itemsize
        data = stream.detach().as_strided((elements,), (1,), 0).view(torch.uint8)
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < len(data):
            buffer = host_buffer(data)
        host = buffer[: len(data)]
        kept = _Input(host, data.device, self._latest())
        weakref.finalize(kept, self._spare.append, buffer)
        self._latest = weakref.ref(kept)
        return kept, BackgroundCopy([host], [data], data.device)

    def run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and args and isinstance(args[0], Tensor)):
            return forward(*args, **kwargs)
        if not any(tensor.requires_grad for tensor in (args[0], *block.parameters())):
            return forward(*args, **kwargs)  # No gradient comes down this far.
        kept, leaving = self._send(args[0])
        with _saving(args[0], kept):
            output = forward(*args, **kwargs)
        leaving.wait()
        return output


def offload_block_inputs(model: LanguageModel, config: Config) -> None:
    if config.recompute == "offload":
        offload = _Offload()
        for block in model.blocks():
            block.forward = partial(offload.run, block, block.forward)
