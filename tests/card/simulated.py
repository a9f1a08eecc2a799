"""Steps of the real trainer on fake CUDA tensors, for the process that process.py starts.

Host tensors stay real, so the loop's own code runs. The planner's counter does the counting.
"""

import logging
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily

from fsdp_trainer.contracts import Batch
from fsdp_trainer.data import needs_positions
from fsdp_trainer.distributed.world import World
from fsdp_trainer.kernels.transfer import transfer
from fsdp_trainer.planner.calls import Watcher, tensors_in
from fsdp_trainer.planner.counter import StepCounter
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.runtime.private.torch import fake_ranks, fake_tensors
from fsdp_trainer.tensors import to_autocast
from fsdp_trainer.training.builder import assemble, build_model, resolve_engine
from fsdp_trainer.training.builder.objective import make_objective
from fsdp_trainer.training.builder.teacher import empty_teacher
from fsdp_trainer.training.loop.batches import Accumulator, own_rows
from fsdp_trainer.training.loop.inference import zero_carry

aten, GPU = torch.ops.aten, torch.device("cuda", 0)


class _Idle:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Idle

    def synchronize(self):
        torch.cuda.synchronize()


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """Chooses as CUDA's torch does, but refuses what would take its quadratic fallback."""
    q, k, v = map(to_autocast, (q, k, v))
    card = hardware.gpu(GPU)
    if card.has_flash_attention and q.itemsize == 2 and attn_mask is None:
        flash = aten._scaled_dot_product_flash_attention
        return flash(q, k, v, dropout_p, is_causal, scale=scale)[0]
    assert q.shape[1] == k.shape[1], "no fused attention takes fewer key heads here"
    assert card.has_bf16 or q.dtype != torch.bfloat16, "no fused attention takes bf16 here"
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def replace_the_driver():
    import peft  # noqa: F401 (these look for a GPU as they are imported, and must find none)
    import torch._dynamo
    import torchao.float8  # noqa: F401

    logging.disable(logging.WARNING)
    torch.autograd.set_multithreading_enabled(False)
    cuda, on_cpu = torch.cuda, F.scaled_dot_product_attention
    cuda.Stream = cuda.Event = cuda.current_stream = torch.Event = _Idle
    cuda.stream = lambda _: nullcontext()
    cuda.set_device = cuda.manual_seed = lambda *_: None
    cuda.current_device, cuda.device_count = lambda: 0, lambda: 1
    cuda.is_bf16_supported = lambda **_: hardware.gpu(GPU).has_bf16
    cuda.get_device_capability = lambda *_: hardware.gpu(GPU).capability
    cuda.amp.common.amp_definitely_not_available = lambda: False
    cuda.synchronize = lambda *_: torch.zeros((), device=GPU).item()  # So that it counts as a wait.
    # With no CUDA kernel registered, torch would take the five operators of its reference form.
    torch.library.impl("aten::silu_backward", "CUDA", lambda grad, _: torch.empty_like(grad))
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    driver = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    cuda.cudart = lambda: driver
    torch.distributed.get_backend_config = lambda: hardware.collective_backend(GPU)
    F.scaled_dot_product_attention = lambda q, *args, **kwargs: (
        _attention if q.is_cuda else on_cpu
    )(q, *args, **kwargs)


class _OnCard(Watcher):
    def run(self, func, args, kwargs):
        tensors = list(tensors_in((*args, *kwargs.values())))
        if not any(map(is_fake, tensors)) and kwargs.get("device") in (None, hardware.CPU):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            return 1
        if func is torch.ops.c10d.allreduce_.default:  # DDP reads its bucket from the future.
            future = torch.futures.Future()
            future.set_result(args[0])
            return args[0], _create_work_from_future(future).boxed()
        # Fake tensors check torch's own operators, which also take 0-d tensors from the host.
        devices = len({tensor.device for tensor in tensors})
        if func is transfer:
            assert devices == 2, "a transfer crosses the bus"
        elif func.namespace == "fsdp_trainer" and devices > 1:
            raise RuntimeError(f"{func} got tensors on two different devices")
        return super().run(func, args, kwargs)


def _install(card):
    hardware._installed = lambda _: CARDS[card]


@contextmanager
def counting(card):
    _install(card)
    counter = StepCounter()

    def count(call):
        if any(tensor.is_cuda for tensor in (*call.inputs, *call.outputs)):
            counter(call)

    with fake_tensors(), _OnCard(count):
        yield counter


def take_step(config, card, ranks, mapped=None):
    """The operations of one step, in the parts `micro-batches` and `update`. It evaluates too."""
    _install(card)
    config = resolve_engine(config.changed({"compile": False}), ranks, GPU)
    model, world = build_model(config), World(GPU, 0, ranks, ranks)
    objective, length = make_objective(config, model), config.data.seq_len
    teacher = config.objective.teacher and empty_teacher(config)
    if config.objective.reads_pairs:  # Fake tokens cannot say how long an answer is.
        objective.examples = lambda rows: objective.largest(len(rows.inputs), length, True)
    model.train(objective.regularised)
    with fake_ranks(ranks), counting(card) as counter:
        objective.teacher = teacher and teacher(world)
        parts = assemble(config, model, world, 1000, objective.regularised, mapped)
        stage = parts.schedule.plan(999)
        model.begin_step(stage)
        ids = torch.zeros(stage.rows, stage.length, dtype=torch.int64)
        batch = Batch(ids, ids, ids if needs_positions(config.data) else None)
        carry = zero_carry(model, len(own_rows(stage.rows, world)), world)
        accumulate = Accumulator(world, batch, stage.micro_rows, carry, 0, objective=objective)

        def counted(work):
            counter.part = "micro-batches"
            totals = accumulate(work)
            counter.part = "update"
            return totals

        counter.part = "update"
        parts.method.step(parts.backend, stage, counted)
        counter.part = ""
        if config.eval.every:
            model.eval()
            Accumulator(world, batch, stage.rows, carry, 0, objective=objective)(
                parts.backend.forward
            )
    return [operation for operation in counter.operations if operation.part]
