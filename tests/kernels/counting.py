"""Independent counts of what a kernel's forms launch, move and allocate."""

import re
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdp_trainer.kernels.compiled import Compiled

_FREE = ("_unsafe_view", "_local_scalar_dense", "resize_")


@dataclass
class Counts:
    launches: int = 0
    bytes: int = 0
    scratch: int = 0


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Dispatches(TorchDispatchMode):
    """Counts torch's operators, also those inside ours. Each reads and writes its tensors once."""

    def __init__(self):
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "fsdp_trainer":
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        out, name = func(*args, **kwargs), func.overloadpacket.__name__
        converts = name == "to" and out is not args[0]
        if (func.is_view and not converts) or "empty" in name or name in _FREE:
            return out
        read = _tensors((args, [value for key, value in kwargs.items() if key != "out"]))
        written = _tensors(out)
        if name in ("copy_", "dot") or name.startswith("new_") or name.endswith("_like"):
            read = read[1:]
        elif name in ("gather", "scatter_"):  # They touch only the places that they name.
            read = written = [args[2]]
        elif name == "index_select":
            read = [args[2]]
        elif name.startswith("_fused_"):
            rewrites = kwargs.get("grad_scale") is not None
            written = _tensors((args[0], args[1] if rewrites else [], args[2:4]))
        self.counts.launches += 1
        self.counts.bytes += sum(tensor.nbytes for tensor in read + written)
        return out


def count_plain(function, arguments):
    """Scratch is the real allocator's peak, so it includes what torch's CPU kernels take."""
    with Dispatches() as mode:
        function(*arguments)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = function(*arguments)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([0] + [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    mode.counts.scratch = int(held.cumsum(0).max()) - sum(t.nbytes for t in _tensors(out))
    return mode.counts


def count_fused(source, arguments):
    """From the Triton code that Inductor writes, and the conditions under which it reuses it."""
    from torch._inductor import config, ir
    from torch._inductor.graph import GraphLowering

    found = []

    def count(graph):
        code, hint = graph.codegen()[0].value, graph.sizevars.optimization_hint
        allocated = map(graph.get_buffer, re.findall(r"(buf\d+) = empty_strided", code))
        size = sum(hint(each.get_numel()) * each.get_dtype().itemsize for each in allocated)
        kept = sum(hint(o.get_numel()) * o.get_dtype().itemsize for o in graph.graph_outputs)
        counts = Counts(code.count(".run("), graph.count_bytes()[0], size - kept)
        found.append((counts, [guard.expr for guard in graph.sizevars.shape_env.guards]))
        raise InterruptedError

    torch.compiler.reset()
    with (
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        patch.object(ir, "is_cpu", lambda _: False),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "no driver"),
        patch.object(GraphLowering, "compile_to_module", count),
        pytest.raises(Exception, match="InterruptedError"),
    ):
        Compiled(source)(*arguments)
    return found[0]
