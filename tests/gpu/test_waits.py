"""Between two log records, the host never waits for the GPU."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.training import builder, loop
from tests.gpu.running import DEVICE, TOY
from tests.runs import SMALL_GPT

pytestmark = pytest.mark.gpu
QWEN = {"model_type": "qwen3", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
QWEN |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


class NoReads(TorchDispatchMode):
    """A CPU has nothing to wait for, so this refuses the read that would wait on a card."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            raise RuntimeError("called a synchronizing operation")
        return func(*args, **(kwargs or {}))


@contextmanager
def no_waiting():
    if TOY:
        with NoReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def guarded_steps(recipe, overrides, read_the_norm=False):
    """Trains with waits forbidden from step 3's record to the end of step 6's update."""
    lengths = ["train.steps=6", "log.every=3", "eval.every=0", "data.seq_len=32", "compile=false"]
    config = load_recipe(recipe, [f"device={DEVICE}", "kernels=fused", *lengths, *overrides])
    guarded = []
    with builder.training(config) as run, ExitStack() as guard:
        step = run.method.step

        def watched(backend, stage, sweep):
            if stage.step == 4:
                guard.enter_context(no_waiting())
            totals, update = step(backend, stage, sweep)
            if read_the_norm:
                float(update.grad_norm)
            if stage.step >= 4:
                guarded.append(stage.step)
            if stage.step == 6:
                guard.close()
            return totals, update

        run.method.step, run.final_save = watched, False
        loop.train(run)
    return guarded


@pytest.mark.parametrize(
    "run",
    [
        f"{SMALL_GPT} train.micro_batch=8",
        f"{SMALL_GPT} backend.name=fsdp2 recompute=full",
        f"{SMALL_GPT} precision=fp16 train.global_batch=2",
        f"{SMALL_GPT} precision=bf16_pure optim.name=adafactor",
        f"{SMALL_GPT} precision=bf16_pure optim.name=adamw8bit",
        "demo",
        f"{SMALL_GPT} model.kind=hf "
        + " ".join(f"model.config.{key}={value}" for key, value in QWEN.items()),
        "ternary-tiny train.length_growth=false",
        "fractus-tiny",
        f"{SMALL_GPT} compile=true train.micro_batch=8",
    ],
)
def test_no_step_waits_for_the_device_between_records(run, apart, tmp_path):
    recipe, *overrides = run.split()
    assert apart(guarded_steps, recipe, [*overrides, f"out={tmp_path}"]) == [4, 5, 6]


def test_a_wait_would_be_noticed(apart, tmp_path):
    with pytest.raises(RuntimeError, match="synchronizing"):
        apart(guarded_steps, SMALL_GPT, [f"out={tmp_path}"], True)
