"""Our own Triton programs, without a GPU: interpreted, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.grids import grid

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from fsdp_trainer.kernels import grouped  # noqa: E402
from fsdp_trainer.research.fractus import fused  # noqa: E402

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
POINTERS = {BF16: "*bf16", FP16: "*fp16", FP32: "*fp32", torch.int32: "*i32"}
# The shared memory that one program may use, in KiB, from the vendors' programming guides.
TARGETS = {
    "sm75": (GPUTarget("cuda", 75, 32), 64),
    "sm89": (GPUTarget("cuda", 89, 32), 99),
    "sm90": (GPUTarget("cuda", 90, 32), 227),
    "sm120": (GPUTarget("cuda", 120, 32), 99),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64),
}


def test_values_and_gradients_under_the_interpreter():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(params=grid(TARGETS, ["sm89", "gfx1100"]))
def compiled(request, monkeypatch, tmp_path):
    """Makes each launch compile for the target instead, and collects the results."""
    (target, kib), programs = TARGETS[request.param], []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(program, *values, grid, warmup, **options):
        signature, constants, hints = {}, {}, {}
        for index, (parameter, value) in enumerate(zip(program.params, values, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, int):
                signature[parameter.name] = "i32"
            else:
                signature[parameter.name] = POINTERS[value.dtype]
                hints[index,] = [["tt.divisibility", 16]]
        source = ASTSource(program, signature, constants, hints)
        programs.append(triton.compile(source, target, options))
        assert programs[-1].metadata.shared <= kib * 1024

    monkeypatch.setattr(triton.JITFunction, "run", run)
    return request.param, programs


def multiply(rows, types, transposed, shape=(128, 1280, 64)):
    x, stack = torch.empty(rows, shape[1], dtype=types[0]), torch.empty(shape, dtype=types[1])
    narrow, ends = x.new_empty(rows, shape[2]), torch.empty(shape[0], dtype=torch.int32)
    grouped.triton_product(narrow if transposed else x, stack, ends, transposed)
    if not transposed:
        grouped.triton_outer(x, narrow, ends, types[1])


def oscillate(oscillators):
    shapes = ((256, 2), (256, oscillators), (oscillators,), (oscillators, oscillators))
    grad, *inputs = map(torch.empty, shapes)
    fused.FORWARD.fused(*inputs)
    fused.BACKWARD.fused(grad, *inputs)


@pytest.mark.slow
def test_what_fractus_1b_runs_compiles(compiled):
    name, programs = compiled
    for transposed in (False, True):
        multiply(512, (FP16 if name == "sm75" else BF16, FP32), transposed)
    oscillate(16)
    assert len(programs) == 5
    if name != "sm75":
        for program in programs[:3]:
            assert "mma" in (program.asm.get("ptx") or program.asm["amdgcn"]), "no tensor cores"


@pytest.mark.slow
def test_the_largest_tiles_and_thinnest_stacks_compile(compiled):
    name, programs = compiled
    half = FP16 if name == "sm75" else BF16
    for types in ((FP32, FP32), (half, half)):
        for transposed in (False, True):
            multiply(1024, types, transposed, (1, 1280, 64))
    for biases_or_scales in ((7, 1, 1280), (7, 1, 1)):
        multiply(16, (half, FP32), False, biases_or_scales)
    oscillate(fused.MAX_OSCILLATORS)
    assert len(programs) == 12
