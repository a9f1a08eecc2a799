"""Counts the kernels, bytes and host waits of a traced step, fusing what the compiler would."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from fsdp_trainer.costs import ring
from fsdp_trainer.planner.calls import Call, distinct_bytes, storage_id
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.private.torch import autograd_node

_NEVER_FUSED = ("_foreach", "_fused_adam", "_fused_sgd", "sort", "topk", "histc")
# These give the host a value, or a shape that depends on values.
_WAITING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


@dataclass(eq=False)
class Operation:
    """Stands for one operator, or a run of elementwise ones in a compiled block."""

    part: str
    name: str
    launches: int = 0
    bytes: int = 0
    """This counts both reads and writes."""
    flops: float = 0
    dtype: torch.dtype = torch.float32
    """This is the type of the matrix products' operands."""
    is_attention: bool = False
    sides: tuple[int, ...] = ()
    """These are the last sizes of its first operand and of its result."""
    waits: int = 0
    sent: float = 0
    blocks: bool = False
    """Says whether the GPU has nothing else to do until that is sent."""
    bus: int = 0
    pinned: int = 0
    written: set[int] = field(default_factory=set)
    """These are the sizes of a fused run's outputs."""


def _sent(call: Call) -> float:
    group = call.named.get("process_group")
    ranks = dist.get_world_size() if group is None else dist.ProcessGroup.unbox(group).size()
    sizes = [tensor.nbytes for tensor in call.inputs]
    return ring(2 * sum(sizes) if "allreduce" in call.name else max(sizes, default=0), ranks)


def _waits(call: Call) -> bool:
    if call.name in ("copy_", "_to_copy"):
        crosses = call.inputs[-1].device != call.outputs[0].device
        return crosses and not call.named.get("non_blocking")
    if call.name in ("index", "index_put_"):
        return any(
            index.dtype == torch.bool for index in call.named["indices"] if index is not None
        )
    return bool(call.loops) or not call.tags.isdisjoint(_WAITING)


class StepCounter:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.part = ""
        """The calls that follow belong to this part of the step."""
        self._fusing = False
        self._fusion: Operation | None = None
        self._in_registers: set[int] = set()
        self._unwritten: dict[int, tuple[Operation, int]] = {}

    def fuse(self, on: bool) -> None:
        """Sets whether the calls that follow are a compiled block's."""
        self._fusing, self._fusion = on, None

    def __call__(self, call: Call) -> None:
        on_gpu = any(hardware.gpu(t.device) for t in (*call.inputs[:2], *call.outputs[:1]))
        waits = call.cost.waits + (on_gpu and _waits(call))
        if call.is_collective:
            blocks = on_gpu and "alltoall" in call.name
            # Integers that are exchanged are the sizes of the next exchange, which the host reads.
            waits = int(blocks and not call.inputs[0].is_floating_point())
            self.operations.append(
                Operation(self.part, call.name, 1, waits=waits, sent=_sent(call), blocks=blocks)
            )
        elif call.cost.launches and not waits and self._is_fused(call):
            self._add_fused(call)
            return
        elif call.cost.launches or waits or call.cost.pinned:
            self._add(call, waits)
        for tensor in call.fresh:  # Its storage's id may have been a dead one's.
            self._unwritten.pop(storage_id(tensor), None)

    def _add(self, call: Call, waits: int) -> None:
        self._fusion, cost = None, call.cost
        self._write_inputs(call)
        dtype = next((t.dtype for t in call.inputs if t.is_floating_point()), torch.float32)
        operation = Operation(self.part, call.name, cost.launches, cost.bytes, cost.flops, dtype)
        operation.is_attention, operation.waits = "attention" in call.name, waits
        operation.bus, operation.pinned = cost.bus, cost.pinned
        if cost.flops:
            operand = call.named.get("query", call.named.get("mat1", call.inputs[0]))
            operation.sides = (*operand.shape[-2:], *call.writes[0].shape[-1:])
        self.operations.append(operation)

    def _is_fused(self, call: Call) -> bool:
        if not self._fusing or call.cost.flops or call.name.startswith(_NEVER_FUSED):
            return False
        return call.func.namespace == "aten" and autograd_node() != "AccumulateGrad"

    def _add_fused(self, call: Call) -> None:
        if self._fusion is None:
            self._fusion, self._in_registers = Operation(self.part, "fused"), set()
            self.operations.append(self._fusion)
        self._write_inputs(call)
        for tensor in call.reads:
            if storage_id(tensor) not in self._in_registers:
                self._fusion.bytes += distinct_bytes(tensor)
                # A slice leaves the rest of its storage to be read.
                if distinct_bytes(tensor) == tensor.untyped_storage().nbytes():
                    self._in_registers.add(storage_id(tensor))
        for tensor in call.writes:
            self._in_registers.add(storage_id(tensor))
            self._unwritten[storage_id(tensor)] = self._fusion, distinct_bytes(tensor)

    def _write_inputs(self, call: Call) -> None:
        """A fusion writes only what is read from outside it, with one kernel for each size."""
        for key in {storage_id(tensor) for tensor in call.inputs} & self._unwritten.keys():
            fusion, size = self._unwritten[key]
            if fusion is not self._fusion:
                del self._unwritten[key]
                fusion.bytes += size
                fusion.written.add(size)
                fusion.launches = len(fusion.written)
