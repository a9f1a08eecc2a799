"""Each block's norms, against plain PyTorch, and where the time goes."""

import json
import time
from itertools import count

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fsdp_trainer import load_recipe
from fsdp_trainer.distributed.world import World
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.loop.timing import Laps
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks

SGD = ("data.shuffle=false", "optim.name=sgd", "optim.schedule=constant", "optim.warmup=0")
SGD += ("optim.weight_decay=0", "optim.lr=0.1", "optim.clip=0.1", "train.steps=2")
LAYOUTS = {name: [f"backend.name={name}"] for name in runs.BACKENDS}
LAYOUTS["hybrid"] = ["backend.name=fsdp2", "backend.shard_size=1"]
LAYOUTS["zero2 offload"] = ["backend.name=zero2", "backend.offload=optimizer"]
LAYOUTS["zero3 offload"] = ["backend.name=zero3", "backend.offload=all"]
# As axolotl has it, under DeepSpeed's own field names: a flat buffer for each weight.
FIELDS = {"sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0}
FIELDS |= dict.fromkeys(("prefetch_bucket_size", "param_persistence_threshold"), "auto")
TUNED = json.dumps({"zero_optimization": FIELDS | {"gather_16bit_weights_on_model_save": True}})
LAYOUTS["zero3 tuned"] = ["backend.name=zero3", f"backend.deepspeed={TUNED}"]
NAP = 0.1


class Net(nn.Module):
    """At a width of 9 every element is in the sample, and at 200 a fifth."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(runs.VOCABULARY, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.other = nn.Linear(width, runs.VOCABULARY)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.other(x)


def expected_norms(data, width, clip=0.1):
    model, found = Net(width), []
    parts = {"embedding": model.embedding, "other": model.other}
    parts |= {f"block_{index}": layer for index, layer in enumerate(model.layers)}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    flat = torch.nn.utils.parameters_to_vector
    for rows in torch.from_numpy(np.load(data).astype(np.int64)).unfold(0, 17, 16)[:10].split(5):
        optimizer.zero_grad()
        F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        norms = {f"grad_norm/{n}": flat(p.grad for p in m.parameters()) for n, m in parts.items()}
        before = {name: flat(part.parameters()) for name, part in parts.items()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        norms |= {f"update_norm/{n}": flat(m.parameters()) - before[n] for n, m in parts.items()}
        found.append({key: value.norm().item() for key, value in norms.items()})
    return found


def logged_norms(out):
    return [{k: v for k, v in record.items() if "_norm/" in k} for record in runs.records(out)]


def assert_close(found, expected, tolerance):
    assert len(found) == len(expected) == 2
    for one, other in zip(found, expected, strict=True):
        assert one == pytest.approx(other, rel=tolerance)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")


def test_norms_are_plain_pytorchs(data, tmp_path):
    runs.train(data, tmp_path, *SGD, model=Net(9))
    assert_close(logged_norms(tmp_path), expected_norms(data, 9), 1e-4)


def test_norms_hold_with_updates_in_the_backward_pass_and_with_a_loss_scale(data, tmp_path):
    early = ("backend.name=fsdp2", "optim.in_backward=true", "optim.clip=0", "train.micro_batch=5")
    runs.train(data, tmp_path / "early", *SGD, *early, model=Net(9))
    assert_close(logged_norms(tmp_path / "early"), expected_norms(data, 9, clip=1e9), 1e-4)
    runs.train(data, tmp_path / "fp16", *SGD, "precision=fp16", model=Net(9))
    assert_close(logged_norms(tmp_path / "fp16"), expected_norms(data, 9), 1e-2)


def test_mezo_has_no_gradient_to_measure(data, tmp_path):
    runs.train(data, tmp_path, *SGD, "gradient.mode=mezo", "optim.clip=0", "optim.lr=1e-3")
    assert {key.partition("/")[0] for key in logged_norms(tmp_path)[0]} == {"update_norm"}


def test_only_logged_steps_are_measured_and_measuring_changes_no_number(data, tmp_path):
    config = load_recipe(runs.tiny(data), ["train.steps=7", "log.every=3", f"out={tmp_path}/on"])
    measured = []
    with builder.training(config) as run:
        update = run.backend.update

        def watched(stage):
            result = update(stage)
            measured.extend([stage.step] * bool(result.grad_norms))
            return result

        run.backend.update = watched
        loop.train(run)
    assert measured == [1, 3, 6, 7]
    runs.train(data, tmp_path / "off", "train.steps=7", "log.every=3", "log.block_norms=false")
    assert logged_norms(tmp_path / "off") == [{}] * 4
    np.testing.assert_array_equal(runs.curve(tmp_path / "on"), runs.curve(tmp_path / "off"))


def _napping(function):
    return lambda *args, **options: (time.sleep(NAP), function(*args, **options))[1]


def _on_two(folder, data, layouts):
    for name in layouts:
        runs.train(data, folder / name, *SGD, *LAYOUTS[name], model=Net(200))
    config = load_recipe(runs.tiny(data), [f"out={folder / 'slow'}", "train.micro_batch=3"])
    with builder.training(config) as run:
        if dist.get_rank():
            run.backend.backward = _napping(run.backend.backward)
        loop.train(run)


@pytest.fixture(scope="module")
def two(request, tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("norms")
    runs.train(data, folder / "one", *SGD, model=Net(200))
    run_ranks(_on_two, 2, folder, data, chosen(request, "layout"))
    return folder


@pytest.mark.parametrize("layout", grid(LAYOUTS, ["ddp", "fsdp2", "zero2", "zero3 tuned"]))
def test_norms_are_the_same_on_every_backend(two, layout):
    assert_close(logged_norms(two / layout), logged_norms(two / "one"), 1e-3)


def test_a_sample_estimates_the_update_of_a_large_weight(two, data):
    assert_close(logged_norms(two / "one"), expected_norms(data, 200), 0.05)


def test_waiting_for_a_slow_rank_is_communication(two):
    assert all(record["time/communication"] > NAP / 2 for record in runs.records(two / "slow")[1:])


def test_each_delay_is_put_down_to_its_part_and_the_parts_fill_the_time(data, tmp_path):
    overrides = [f"out={tmp_path}", "train.steps=3", "checkpoint.every=1", "eval.every=1"]
    val = runs.write_tokens(tmp_path / "val.npy", 200, seed=1)
    overrides += [f"data.val={val}", "eval.tokens=16"]
    with builder.training(load_recipe(runs.tiny(data), overrides)) as run:
        run.backend.backward = _napping(run.backend.backward)
        run.backend.update = _napping(run.backend.update)
        run.saver.save = _napping(run.saver.save)
        loop.train(run)
    _, before, last = runs.records(tmp_path)
    assert last["time/compute"] > 3 * NAP and "time/communication" not in last
    assert last["time/optimizer"] > NAP and last["time/saving"] > NAP
    assert last["time/evaluation"] > 0
    total = sum(value for key, value in last.items() if key.startswith("time/"))
    assert total == pytest.approx(last["elapsed_s"] - before["elapsed_s"], rel=0.25)


def test_a_gpus_laps_are_read_only_once_it_has_passed_them(monkeypatch):
    """Its events are a second apart, and it lags 5 behind the host."""
    made, passed = count(), [0]

    class Event:
        def __init__(self, enable_timing):
            self.at = next(made)

        def record(self):
            passed[0] = self.at - 5

        def query(self):
            return self.at <= passed[0]

        def elapsed_time(self, end):
            assert end.query()
            return 1000.0 * (end.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(hardware, "synchronize", None)
    laps = Laps(World(torch.device("cuda", 0), size=2))
    for _ in range(1000):
        for name in ("data", "compute", "compute", "optimizer"):
            laps.lap(name)
    passed[0] += 5
    found = {key: value for key, value in laps.take(1000).items() if value}
    assert found == {"time/data": 1, "time/compute": 2, "time/optimizer": 1}
