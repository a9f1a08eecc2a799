"""Weights, gradients and block inputs in host memory, against plain PyTorch."""

import math
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from fsdp_trainer import load_recipe
from fsdp_trainer.backends.fsdp2 import streaming
from fsdp_trainer.check import reference
from fsdp_trainer.check.compare import TOLERANCES, Comparison, Variant
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Batch
from fsdp_trainer.distributed.world import connect
from fsdp_trainer.kernels import transfer
from fsdp_trainer.optim import base
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop
from fsdp_trainer.transforms import offload
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks
from tests.weights import materialise

STREAMED = {"name": "fsdp2", "offload": "all"}
EARLY = ("optim.clip=0", "optim.in_backward=true", "train.micro_batch=5")
QWEN, GPT = Variant("qwen3", "sgd"), Variant("gpt", "sgd")
# Where the update runs ("cpu" takes a CPU's own branches), the backend, the model and overrides.
CASES = {
    "accumulating": ("gpu", STREAMED, QWEN),
    "one micro-batch": ("gpu", STREAMED, GPT, "train.micro_batch=5"),
    "updating on the host": ("host", STREAMED, QWEN),
    "staying gathered": ("gpu", STREAMED | {"reshard": False}, QWEN),
    "16 bits": ("gpu", STREAMED, Variant("qwen3", "sgd", "bf16_pure")),
    "fp32 masters": ("host", STREAMED, Variant("qwen3", "sgd", "bf16")),
    "in backward": ("gpu", STREAMED, QWEN, *EARLY),
    "in backward, adamw": ("gpu", STREAMED, Variant("gpt", "adamw"), *EARLY),
    "in backward, on a cpu": ("cpu", STREAMED, QWEN, *EARLY),
    "fractus": ("gpu", STREAMED, Variant("fractus", "sgd")),
    "ddp": ("host", {"name": "ddp"}, QWEN),
}
ON_TWO = CASES | {
    "replicas": ("gpu", STREAMED | {"shard_size": 1}, QWEN),
    **{name: ("host", {"name": name}, QWEN) for name in ("fsdp2", "zero1", "zero2", "zero3")},
}
GRID = [*((1, case) for case in CASES), *((2, case) for case in ON_TWO)]
QUICK = [(1, case) for case in ("updating on the host", "16 bits", "in backward, adamw", "fractus")]
QUICK += [(1, "ddp"), (2, "accumulating"), (2, "fp32 masters"), (2, "in backward"), (2, "zero3")]
OFFLOADED = ("backend.offload=all", "recompute=offload")
UNCLIPPED = ("optim.name=adafactor", "optim.clip=0", "train.micro_batch=5")


def start_late(copy, targets, sources, device):
    copy.targets, copy.left = targets, list(zip(targets, sources, strict=True))
    copy.ended = SimpleNamespace(synchronize=partial(finish_late, SimpleNamespace(**vars(copy))))
    for target in targets:
        target.view(torch.uint8).fill_(255)  # NaN in every type.


def finish_late(copy):
    while copy.left:
        torch.Tensor.copy_(*copy.left.pop())
    return copy.targets


@contextmanager
def as_on_a_gpu(update="gpu"):
    """Takes a GPU's branches. A background copy is rubbish until it has been waited for."""
    with (
        patch.multiple(transfer.BackgroundCopy, __init__=start_late, wait=finish_late),
        patch.object(transfer, "update_device", lambda _, d: d if update == "gpu" else None),
        patch.object(streaming, "_has_own_memory", lambda _: True),
        patch.object(streaming, "_PIECE", 1000),
        patch.object(base, "_VISITING", 1000),
    ):
        yield


def with_untied_qwen(family, make=reference.make_model):
    """Its head is then a unit of its own."""
    model = make(family)
    model.config.tie_word_embeddings = family != "qwen3"
    return type(model)(model.config)


@patch.object(reference, "make_model", with_untied_qwen)
def compare(folder, cases):
    world, errors = connect(Config()), {}
    clipped, unclipped = Comparison(world, folder), Comparison(world, folder)
    for name, (update, backend, variant, *overrides) in cases.items():
        comparison = unclipped if "optim.clip=0" in overrides else clipped
        with (
            patch.object(reference, "CLIP", math.inf) if comparison is unclipped else nullcontext(),
        ):
            comparison.expected(variant.model, variant.optimizer)
        with nullcontext() if update == "cpu" else as_on_a_gpu(update):
            errors[name] = comparison.error(backend, variant, ["recompute=offload", *overrides])
    return errors


def on_two(folder, data, cases):
    settings = (*OFFLOADED, *UNCLIPPED, "optim.in_backward=auto", "checkpoint.every=2")
    with as_on_a_gpu():
        runs.train(data, folder / "streamed", *settings)
        runs.train(data, folder / "muon", *OFFLOADED, "optim.name=muon")
    runs.train(data, folder / "muon-plain", "backend.name=fsdp2", "optim.name=muon")
    return compare(folder, cases)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    runs.write_tokens(folder / "tokens.npy")
    return folder


@pytest.fixture(scope="module")
def errors(request, folder):
    wanted = chosen(request, "ranks", "case")
    one, two = ({case: ON_TWO[case] for ranks, case in wanted if ranks == n} for n in (1, 2))
    return {2: run_ranks(on_two, 2, folder, folder / "tokens.npy", two)[0], 1: compare(folder, one)}


@pytest.mark.parametrize(("ranks", "case"), grid(GRID, QUICK))
def test_it_matches_plain_pytorch(errors, ranks, case):
    assert errors[ranks][case] < TOLERANCES[ON_TWO[case][2].precision[:4]]


def assert_same_curves(folder, *names):
    np.testing.assert_allclose(*(runs.curve(folder / name) for name in names), 1e-4)


def test_a_streamed_run_resumes_on_another_backend(folder, errors):
    assert load_recipe(folder / "streamed").optim.in_backward is True
    data, saved = folder / "tokens.npy", folder / "streamed/checkpoints/step-00000002"
    runs.train(data, folder / "resumed", *UNCLIPPED, "backend.name=ddp", resume=saved)
    runs.train(data, folder / "plain", *UNCLIPPED)
    assert_same_curves(folder, "streamed", "plain")
    assert_same_curves(folder, "resumed", "plain")


def test_muon_shares_out_the_matrices_of_each_visit(folder, errors):
    assert_same_curves(folder, "muon", "muon-plain")


def final_state(folder, out, *overrides):
    wide = ("model.d_model=64", "train.steps=2", "optim.clip=0", "precision=bf16_pure")
    config = load_recipe(runs.tiny(folder / "tokens.npy"), [f"out={out}", *wide, *overrides])
    with builder.training(config) as run:
        run.final_save = False
        loop.train(run)
        return {s.name: s.data for s in (*run.backend.weights(), *run.backend.optimizer_state())}


@pytest.mark.parametrize(
    "settings",
    [
        "optim.name=adamw optim.unfreeze_stages=2",
        "optim.name=adamw8bit",
        "optim.name=adafactor",
        "optim.name=muon optim.grokfast=1 optim.in_backward=true train.micro_batch=5",
    ],
)
def test_an_update_on_the_gpu_brings_back_every_bit(settings, folder, tmp_path):
    expected = final_state(folder, tmp_path / "plain", "backend.name=fsdp2", *settings.split())
    with as_on_a_gpu(), patch.object(base, "fetched", wraps=base.fetched) as fetched:
        found = final_state(folder, tmp_path / "streamed", *OFFLOADED, *settings.split())
    assert fetched.called
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_adapters_train_as_without_offload(folder):
    data, lora = folder / "tokens.npy", ("adapter.kind=lora", "adapter.rank=2")
    with as_on_a_gpu():
        runs.train(data, folder / "lora", *lora, *OFFLOADED)
    runs.train(data, folder / "lora-plain", *lora)
    assert_same_curves(folder, "lora", "lora-plain")


def two_passes(*overrides, frozen=0):
    """How many block inputs outlive the forward pass, and the gradients."""
    model, inputs = builder.build_model(load_recipe(runs.tiny(""), overrides)), []
    materialise(model, model.initial_weights(0))
    for part in (model.model.embed_tokens, *model.blocks())[:frozen]:
        part.requires_grad_(False)
    for block in model.blocks():
        block.register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
    losses = []
    for ids in torch.arange(64).view(2, 2, 16):
        losses.append(model(Batch(ids, ids + 1)).loss)
        kept = sum(storage() is not None for storage in inputs)
        losses[-1].backward()
    return kept, [param.grad for param in model.parameters()]


@pytest.mark.parametrize(
    ("compiler", "frozen", "blocks"),
    [
        (None, 0, 2),
        (None, 2, 1),
        ("aot_eager", 0, 2),
        pytest.param("inductor", 0, 2, marks=pytest.mark.slow),
    ],
)
def test_a_block_keeps_only_the_copy_of_its_input(compiler, frozen, blocks, monkeypatch):
    """One buffer serves it in every pass, and a frozen block at the bottom has none."""
    kept, expected = two_passes("recompute=full", frozen=frozen)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    made = []
    monkeypatch.setattr(offload, "host_buffer", lambda like: made.append(1) or like.clone())
    with as_on_a_gpu():
        left, found = two_passes("recompute=offload", f"compile={bool(compiler)}", frozen=frozen)
    assert (kept, left, len(made)) == (blocks, 0, blocks)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "ranks", "expected"),
    [
        ("", 1, False),
        ("optim.clip=0", 1, True),
        ("optim.clip=0 train.micro_batch=8", 1, False),
        ("optim.clip=0 train.micro_batch=8", 2, True),
        ("optim.clip=0 precision=fp16", 1, False),
    ],
)
def test_auto_updates_in_the_backward_pass_where_that_is_allowed(overrides, ranks, expected):
    config = load_recipe("qwen3-8b-cpt", overrides.split())
    assert builder.resolve_engine(config, ranks, hardware.CPU).optim.in_backward is expected
