"""What backends must do besides agreeing: skip bad steps, refuse wrong gradients, save memory."""

import json
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.multiprocessing.reductions import StorageWeakRef

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.contracts import Batch, MicroBatch
from fsdp_trainer.data.ending import Ending
from fsdp_trainer.tensors import named_parameters
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.builder import build_model
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks
from tests.weights import materialise

LAYOUTS = {name: [f"backend.name={name}"] for name in runs.BACKENDS}
LAYOUTS["zero2 offload"] = ["backend.name=zero2", "backend.offload=optimizer"]
LAYOUTS["zero3 offload"] = ["backend.name=zero3", "backend.offload=all"]
SPOILED = [(layout, precision) for layout in LAYOUTS for precision in ("fp32", "bf16")]
PLAIN = ("ddp", "fp32")
QUICK = [PLAIN, ("fsdp2", "bf16"), ("zero1", "bf16"), ("zero2 offload", "bf16"), ("zero3", "fp32")]


class Own(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(runs.VOCABULARY, 9)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(9, 9), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(9, runs.VOCABULARY)
        self.spare = nn.Linear(3, 3) if spare else None

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


OWN = ("data.shuffle=false", "optim.name=sgd", "optim.schedule=constant", "optim.warmup=0")


def _training(data, out, *overrides):
    return builder.training(load_recipe(runs.tiny(data), [f"out={out}", *overrides]))


def _spoil(data, out, overrides):
    """Rank 1's loss is infinite in step 2's first micro-batch, with a finite gradient."""
    with _training(data, out, *overrides) as run:
        calls, states = [], []

        def spoil(module, args, loss):
            calls.append(None)
            return loss + torch.inf if len(calls) == 3 and dist.get_rank() == 1 else loss

        def update(stage, update=run.backend.update):
            result = update(stage)
            held = [*run.backend.weights(), *run.backend.optimizer_state()]
            states.append(torch.cat([shard.data.flatten().float() for shard in held]))
            return result

        run.backend.model.lm_head.register_forward_hook(spoil)
        run.backend.update, run.final_save = update, False
        loop.train(run)
    return [torch.equal(a, b) for a, b in zip(states, states[1:], strict=False)]


def _ddp_reductions(data, out):
    with _training(data, out, "train.micro_batch=1") as run:
        buckets = []

        def count(state, bucket):
            buckets.append(bucket.buffer().untyped_storage().data_ptr())
            return allreduce_hook(state, bucket)

        run.backend._replicated.register_comm_hook(None, count)
        loop.train(run)
        grads = {p.grad.untyped_storage().data_ptr() for p in run.backend.model.parameters()}
        return len(buckets), grads <= set(buckets)


def _gathered_weights_alive(data, out):
    # The defaults would keep or prefetch all of so small a model.
    limits = {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
    tuned = json.dumps({"zero_optimization": limits})
    with _training(data, out, "backend.name=zero3", f"backend.deepspeed={tuned}") as run:
        model, gathered, alive = run.backend.model, [], []
        model.blocks()[0].mlp.up_proj.register_forward_hook(
            lambda layer, *_: gathered.append(StorageWeakRef(layer.weight.untyped_storage()))
        )
        model.lm_head.register_forward_hook(lambda *_: alive.append(not gathered[-1].expired()))
        run.final_save = False
        loop.train(run)
    return alive


def _on_two(folder, data, spoiled, backends):
    found = {
        case: _spoil(data, folder / "-".join(case), [*LAYOUTS[case[0]], f"precision={case[1]}"])
        for case in dict.fromkeys([PLAIN, *spoiled])
    }
    for backend in backends:
        model = Own()
        runs.train(data, folder / f"own-{backend}", *LAYOUTS[backend], *OWN, model=model)
        found["own", backend] = model.state_dict()
        with pytest.raises(UserError) as refusal:
            runs.train(data, folder / f"spare-{backend}", *LAYOUTS[backend], model=Own(spare=True))
        found["spare", backend] = str(refusal.value)
    found["reductions"] = _ddp_reductions(data, folder / "reductions")
    found["alive"] = _gathered_weights_alive(data, folder / "alive")
    return found


@pytest.fixture(scope="module")
def two(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    data = runs.write_tokens(folder / "tokens.npy")
    cases = chosen(request, "layout", "precision"), chosen(request, "backend")
    return folder, data, run_ranks(_on_two, 2, folder, data, *cases)


@pytest.mark.parametrize(("layout", "precision"), grid(SPOILED, QUICK))
def test_one_ranks_infinite_loss_makes_all_skip_that_step_alone(two, layout, precision):
    folder, _, ranks = two
    case = layout, precision
    assert [rank[case] for rank in ranks] == [[True, False, False]] * 2
    steps = runs.records(folder / "-".join(case))
    assert [step["skipped"] for step in steps] == [0, 1, 1, 1]
    assert steps[1]["loss"] is None
    expected = runs.curve(folder / "ddp-fp32")[2:]
    tolerance = 1e-4 if precision == "fp32" else 5e-2
    np.testing.assert_allclose(runs.curve(folder / "-".join(case))[2:], expected, tolerance)


@pytest.mark.parametrize("backend", runs.BACKENDS)
def test_a_users_module_is_trained_as_plain_pytorch_would(two, backend):
    folder, data, ranks = two
    model, tokens = Own(), torch.from_numpy(np.load(data).astype(np.int64))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, expected = torch.optim.SGD(groups, 1e-2, 0.9), []
    for rows in tokens.unfold(0, 17, 16).split(5)[:4]:
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        expected.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_allclose(runs.curve(folder / f"own-{backend}"), expected, 1e-4)
    for rank in ranks:
        torch.testing.assert_close(rank["own", backend], model.state_dict())


@pytest.mark.parametrize("backend", runs.BACKENDS)
def test_a_parameter_that_takes_no_part_is_refused(two, backend):
    assert "2 trainable parameters took no part" in two[2][0]["spare", backend]


def test_ddp_reduces_once_a_step_and_keeps_one_copy_of_the_gradients(two):
    assert two[2][0]["reductions"] == (4, True)


def test_zero3_frees_a_blocks_weights_after_its_forward_pass(two):
    assert two[2][0]["alive"] == [False] * 8


def test_bf16_pure_accumulates_64_micro_batches_within_three_percent(tmp_path):
    data = runs.write_tokens(tmp_path / "tokens.npy")
    with _training(data, tmp_path / "run", "precision=bf16_pure") as run:
        single = build_model(run.config)
        materialise(single, single.initial_weights(0))
        single.bfloat16()
        sums = {name: torch.zeros(p.shape) for name, p in named_parameters(single).items()}
        for _ in range(64):
            micro = MicroBatch(Batch(*run.data.read(1, 16)[:2]), loss_weight=1 / 1024)
            run.backend.backward(micro, run.schedule.plan(1))
            grads = torch.autograd.grad(single(micro.batch).loss / 1024, list(single.parameters()))
            for total, grad in zip(sums.values(), grads, strict=True):
                total += grad
        ours = torch.cat([p.grad.flatten() for p in run.backend.model.parameters()])
    exact = torch.cat([total.flatten() for total in sums.values()])
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).norm() / exact.norm() < 0.03


def _stop_while_rank_1_waits(data, folder):
    """Rank 1's third read hangs, whether it would have given a batch or the end of the data."""
    os.environ["GROUP_RANK"] = os.environ["RANK"]  # Two nodes, so that both ranks read.
    Ending.require = lambda *_: None  # As for a stream, whose end nobody knows.
    steps = []
    for name, source in (("batch", data), ("end", f"{folder}/short.npy")):
        config = load_recipe(runs.tiny(source), [f"out={folder}/{name}", "data.repeat=false"])
        with builder.training(config) as run:
            if dist.get_rank() == 1:
                runs.signal_during_third_read(run)
            steps.append(loop.train(run).step)
    return steps


def test_a_rank_that_stops_while_waiting_for_data_takes_the_others_along(tmp_path):
    runs.write_tokens(tmp_path / "short.npy", 2 * 80 + 20)
    data = runs.write_tokens(tmp_path / "tokens.npy")
    assert run_ranks(_stop_while_rank_1_waits, 2, data, str(tmp_path), timeout=200) == [[2, 2]] * 2
    assert runs.saved_steps(tmp_path / "batch") == ["step-00000002"]
    assert runs.saved_steps(tmp_path / "end") == ["step-00000002"]
