"""Wraps the private names of torch that we rely on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# What `torch.nn.attention.varlen.varlen_attn` calls.
VARLEN_ATTENTION = torch.ops.aten._flash_attention_forward.default
VARLEN_ATTENTION_BACKWARD = torch.ops.aten._flash_attention_backward.default
GROUPED_MM = torch.ops.aten._grouped_mm.default
GPU_RMS_NORM = torch.ops.aten._fused_rms_norm.default
GPU_RMS_NORM_BACKWARD = torch.ops.aten._fused_rms_norm_backward.default

# One call for a list of tensors, as torch's own optimizers make it.
fused_adamw_, fused_sgd_ = torch._fused_adamw_, torch._fused_sgd_
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_clamp_min_, foreach_sqrt_ = torch._foreach_clamp_min_, torch._foreach_sqrt_
foreach_norm = torch._foreach_norm

assume = torch._check
"""Asserts something about sizes, which the compiler may rely on."""

scoped_library = torch.library._scoped_library
"""Makes a `torch.library.Library` whose registrations end with its `with` block."""


def real_tensors() -> AbstractContextManager[Any]:
    """Lets code use real values even while a run is traced on fake tensors."""
    return _disable_current_modes()


def local_tensor(tensor: Any) -> Tensor:
    """Returns a DTensor's part on this rank. Unlike `to_local`, it is the stored tensor itself."""
    local: Tensor = tensor._local_tensor
    return local


def initialise_fsdp(root: Any) -> None:
    """Does what FSDP2 does in its first forward pass, which may move the shards' storage."""
    root._get_fsdp_state()._lazy_init()


def set_parameter(module: nn.Module, name: str, value: Any) -> None:
    """`setattr` takes only a Parameter, which cannot be the result of a computation."""
    module._parameters[name] = value


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's own buffers that belong in a checkpoint."""
    own = module.named_buffers(recurse=False)
    return {key: value for key, value in own if key not in module._non_persistent_buffers_set}


def configure_compiler(shapes: int) -> None:
    """Allows this many compiled forms of a function, and does not split graphs for DDP."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, shapes)
    config.optimize_ddp = False


def capturing_sizes(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a compiled function read sizes from a tensor, and stay one graph for all of them."""
    from torch._dynamo import config

    patched: Callable[..., Any] = config.patch(capture_scalar_outputs=True)(compiled)
    return patched


def side_effects_in_checkpoints() -> AbstractContextManager[Any]:
    """Lets hooks inside a compiled, recomputed block act in its first pass, in one graph."""
    from torch._dynamo import config

    context: AbstractContextManager[Any] = config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True
    )
    return context


def compile_time_constant(function: Function) -> Function:
    """Acts as `torch.compiler.assume_constant_result`, without the slow import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_faking() -> bool:
    """Returns whether new tensors are fake, as when a run is traced."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_tensors() -> FakeTensorMode:
    """New tensors have shapes but no values."""
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def fake_ranks(size: int) -> Iterator[None]:
    """This process is rank 0 of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.__version__ < "2.13":
        import_module("torch.distributed._tools.fake_collectives")  # Registers their fake forms.
    if torch.distributed.is_initialized():
        raise RuntimeError("A trace needs a process with no process group: see planner/worker.py.")
    hook = sys.excepthook
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
        sys.excepthook = hook


def schema(operator: Any) -> Any:
    """Returns an operator's full name and its arguments."""
    return operator._schema


def autograd_node() -> str | None:
    """Returns the kind of node that the backward pass is running, if it is."""
    node = torch._C._current_autograd_node()
    return None if node is None else type(node).__name__


def process_groups() -> list[ProcessGroup]:
    """Returns all that this rank belongs to, whichever library made them."""
    return list(distributed_c10d._world.pg_map)


def collectives_begun(group: ProcessGroup) -> int:
    """Counts those that this rank has begun, whether or not they have ended."""
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


def active_saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Returns the innermost pack and unpack hooks, which a newer pair would hide."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
