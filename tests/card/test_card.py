"""The GPU path, on fake CUDA tensors: devices, host waits, launches and bytes."""

import json
import tempfile
from itertools import cycle, product
from pathlib import Path

import pytest
import torch

from fsdp_trainer import load_recipe
from fsdp_trainer.kernels.norm import rms_norm
from fsdp_trainer.planner.predicting import predict
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.runtime import cards, hardware
from fsdp_trainer.storage.mapping import MappedTensors
from fsdp_trainer.storage.tensor_files import TensorFiles, write_tensors
from fsdp_trainer.tensors import named_parameters
from fsdp_trainer.training.builder import build_model
from tests.card.process import card_process
from tests.card.recipes import BACKENDS, CARDS, CASES, RECORD, RUNS, count, small
from tests.card.simulated import GPU, counting, take_step
from tests.grids import grid
from tests.kernels.forms import head_loss
from tests.runs import SMALL_GPT

pytestmark = pytest.mark.skipif(
    torch.backends.cuda.is_built() or not hardware.has_cxx_compiler(),
    reason="needs torch's CPU build and a C++ compiler",
)
# Each run on one card and backend in turn.
QUICK = [" | ".join((run, *place)) for run, place in zip(RUNS, cycle(product(CARDS, BACKENDS)))]
AGAIN = "If that is meant, run `python -m tests.card` and commit counts.json."


@pytest.fixture(scope="module")
def on_card():
    with card_process() as call:
        yield call


def total(operations, field):
    return sum(getattr(operation, field) for operation in operations)


@pytest.mark.parametrize("case", grid(CASES, QUICK))
def test_a_step_runs_with_no_wait_and_no_more_launches(case, on_card):
    recorded, counted = json.loads(RECORD.read_text()).get(case), on_card(count, case)
    assert recorded, f"This case is new. {AGAIN}"
    assert counted.get("instead") == recorded.get("instead"), AGAIN
    assert counted["waits"] <= recorded["waits"], AGAIN
    assert 0 < counted["launches"] <= recorded["launches"], AGAIN


def test_every_case_is_recorded():
    assert set(CASES) <= set(json.loads(RECORD.read_text())), AGAIN


FAULTS = {
    "item": lambda x: x.sum().item(),
    "copy to the host": lambda x: x.cpu(),
    "copy to the GPU": lambda x: torch.ones(4).to(GPU),
    "synchronize": lambda x: hardware.synchronize(GPU),
    "an event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "no fault": lambda x: x + torch.ones(4).to(GPU, non_blocking=True),
    "torch's operator": lambda x: x + torch.ones(4),
    "our operator": lambda x: rms_norm(x, torch.ones(4), 1e-6),
}


def waits_of(fault):
    with counting("h100") as counter:
        FAULTS[fault](torch.ones(4, device=GPU))
    return total(counter.operations, "waits")


def test_the_card_notices_waits_and_mismatches(on_card):
    assert [on_card(waits_of, fault) for fault in list(FAULTS)[:6]] == [1, 1, 1, 1, 1, 0]
    for fault in list(FAULTS)[6:]:
        with pytest.raises(RuntimeError, match=r"two (different )?devices"):
            on_card(waits_of, fault)


def norm_under_autocast():
    with counting("rtx4080") as counter, torch.autocast("cuda", torch.bfloat16):
        x = torch.empty(2048, 128, device=GPU, dtype=torch.bfloat16)
        out = rms_norm(x, x.new_empty(128), 1e-6)
    return out.dtype, total(counter.operations, "bytes")


def test_autocast_does_not_widen_a_norm(on_card):
    """torch 2.13 would, on CUDA alone, so that a plan made on CPU tensors would miss the copy."""
    assert on_card(norm_under_autocast) == (torch.bfloat16, 2 * 2 * 2048 * 128)


def planned_and_run(config, card, ranks):
    speed = predict(config, Target(ranks, cards.CARDS[card])).speed
    operations = take_step(config, card, ranks)
    return (speed.launches, speed.sent), (total(operations, "launches"), total(operations, "sent"))


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_a_plan_counts_what_the_card_runs(backend, on_card):
    """The plan leaves out the loop's sums, and DDP's own work on each of the 20 gradients."""
    shape = ["model.vocab_size=512", "model.n_layers=2", "train.micro_batch=2", "eval.every=0"]
    config = load_recipe(SMALL_GPT, [*shape, "compile=false", f"backend.name={backend}"])
    planned, run = on_card(planned_and_run, config, "rtx4080", 2)
    assert abs(run[0] - planned[0]) <= 12 * config.accumulation(2) + 4 * 20 * (backend == "ddp")
    assert planned[1] == pytest.approx(run[1], rel=1e-3)


def streamed_step(overrides, ranks):
    with tempfile.TemporaryDirectory() as folder:
        config = small("qwen3-8b-cpt", folder)
        # An embedding of 1 MiB, from which we pin memory ourselves.
        untied = {"tie_word_embeddings": False, "vocab_size": 4096}
        file = Path(config.model.path)  # An override of its size would train the embedding.
        file.write_text(json.dumps(json.loads(file.read_text()) | untied))
        deeper = {"model.config": {"num_hidden_layers": 3}, "model.pretrained": False}
        config = config.changed(deeper | overrides)
        return take_step(config, "rtx4080", ranks)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, {}),
        pytest.param(2, {}, marks=pytest.mark.slow),
        pytest.param(1, {"optim.clip": 0, "train.micro_batch": 4}, marks=pytest.mark.slow),
        (2, {"optim.clip": 0, "train.micro_batch": 2, "optim.name": "adamw8bit"}),
        (1, {"precision": "bf16", "optim.name": "adamw"}),
    ],
)
def test_a_streamed_step_waits_once_after_its_passes(ranks, overrides, on_card):
    operations = on_card(streamed_step, overrides, ranks)
    passes = [operation for operation in operations if operation.part == "micro-batches"]
    assert total(passes, "waits") == 0
    # An update on the host also reads the loss scale.
    assert total(operations, "waits") == 1 + ("precision" in overrides)


def test_a_single_gpu_fetches_each_block_ahead_and_adapters_alone_are_updated(on_card):
    settings = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.targets": ["q_proj"]}
    settings |= {"train.micro_batch": 4, "optim.name": "sgd", "optim.momentum": 0}
    operations = on_card(streamed_step, settings, 1)
    adapter, inputs = 2 * 2 * 128, 4 * 256 * 128
    block = 128 * (2 * 128 + 2 * 64 + 3 * 256) + 2 * 128 + 2 * 32 + adapter
    # Bytes for three blocks: weights and inputs cross twice. The update adds the gradient's way in.
    expected = {"micro-batches": 2 * 3 * 2 * (block + inputs), "update": 2 * 3 * 3 * adapter}
    assert {p: sum(op.bus for op in operations if op.part == p) for p in expected} == expected


ON_THE_HOST = {"precision": "bf16", "optim.name": "adamw", "optim.grokfast": 1}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("overrides", [{}, ON_THE_HOST, {"optim.clip": 0, "train.micro_batch": 4}])
def test_resident_blocks_are_updated_where_they_lie(ranks, overrides, on_card):
    """The card refuses an operator whose tensors lie on two devices."""
    operations = on_card(streamed_step, overrides | {"backend.resident_blocks": 1}, ranks)
    assert total([op for op in operations if op.part == "micro-batches"], "waits") == 0
    # The host also reads the loss scale, and the resident norm before and after the filter.
    assert total(operations, "waits") == 1 + 3 * (overrides == ON_THE_HOST)


def mapped_step(resident):
    with tempfile.TemporaryDirectory() as folder:
        changes = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.targets": ["q_proj"]}
        changes |= {"model.config": {"num_hidden_layers": 4}, "model.pretrained": False}
        changes |= {"backend.resident_blocks": resident, "recompute": "full"}
        config = small("qwen3-8b-cpt", folder).changed(changes | {"train.micro_batch": 4})
        params = named_parameters(build_model(config.changed({"compile": False}))).items()
        frozen = {n: torch.zeros(p.shape).bfloat16() for n, p in params if not p.requires_grad}
        write_tensors(path := Path(folder, "frozen.safetensors"), frozen)
        file = TensorFiles([path])
        mapped = MappedTensors({name: file.extent(name) for name in frozen}, file.shapes)
        operations = take_step(config, "rtx4080", 1, mapped)
    return [operation for operation in operations if operation.part == "micro-batches"]


@pytest.mark.parametrize("resident", [0, 1, 4])
def test_only_streamed_blocks_cross_the_bus_and_mapped_ones_take_turns(resident, on_card):
    passes, fetches = on_card(mapped_step, resident), 2 * (4 - resident)
    block = 128 * (2 * 128 + 2 * 64 + 3 * 256) + 2 * 128 + 2 * 32 + 2 * 2 * 128
    assert total(passes, "bus") == fetches * 2 * block
    assert total(passes, "waits") == max(0, fetches - 2)  # For one of the two staging buffers.


def loss_of_gpt_1b():
    config = load_recipe("gpt-1b")
    tokens, model = config.train.micro_batch * config.data.seq_len, config.model
    with counting("h100") as counter:
        hidden, weight = (
            torch.empty(rows, model.d_model, device=GPU, dtype=torch.bfloat16, requires_grad=True)
            for rows in (tokens, model.vocab_size)
        )
        head_loss(hidden, weight, torch.empty(tokens, device=GPU, dtype=torch.int64)).backward()
    return counter.operations


def test_the_loss_of_gpt_1b_moves_at_most_5_gb_besides_its_products(on_card):
    operations = on_card(loss_of_gpt_1b)
    assert total(operations, "flops") == 6 * 4096 * 2048 * 128000
    logits = 2 * 4096 * 128000
    assert 2 * logits <= sum(op.bytes for op in operations if not op.flops) <= 5e9


@pytest.mark.slow
def test_adafactor_on_qwen3_takes_at_most_1500_launches_and_40_gb(on_card):
    short = ["train.global_batch=1", "data.seq_len=64", "recompute=none", "eval.every=0"]
    operations = on_card(take_step, load_recipe("qwen3-1.7b-cpt", short), "rtx4080", 1)
    update = [operation for operation in operations if operation.part == "update"]
    assert total(update, "launches") <= 1500
    assert 3 * 2 * 1.72e9 <= total(update, "bytes") <= 40e9


def test_fractus_1b_takes_at_most_3000_launches_and_no_wait(on_card):
    operations = on_card(take_step, load_recipe("fractus-1b", ["eval.every=0"]), "rtx4080", 1)
    assert total(operations, "waits") == 0
    assert 16 * 20 < total(operations, "launches") <= 3000
