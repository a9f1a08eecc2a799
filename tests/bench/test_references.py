"""A reference must do the same work as ours: equal losses and gradient norms at every step."""

from pathlib import Path

import pytest
import torch.distributed as dist

from benchmarks.references import fractus, plain
from fsdp_trainer.bench import corpus, ours, runners
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.runtime import hardware
from tests.bench.made_up import TINY
from tests.ranks import run_ranks

COMMON = {"device": "cpu", "compile": False, "optim.lr": 0.01, "optim.weight_decay": 0.1}
GPT = TINY | COMMON | {"model.n_kv_heads": 1, "optim.clip": 0.5}
QWEN = COMMON | {
    "model.path": "Qwen/Qwen3-1.7B-Base",
    "model.pretrained": False,
    "model.config": {
        "vocab_size": 64,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    },
    "precision": "fp32",
    "data.seq_len": 12,
    "train.global_batch": 4,
    "train.micro_batch": 2,
}
SGD = GPT | {"optim.name": "sgd", "optim.lr": 0.5, "model.tie_embeddings": False}
TERNARY = GPT | {
    "model.kind": "ternary",
    "optim.name": "muon",
    "optim.grokfast": 1.5,
    "optim.layer_decay": 0.5,
    "recompute": "full",
}
BARE = [("ddp", "none"), ("fsdp2", "none"), ("fsdp2", "all"), ("zero1", "none"), ("zero3", "all")]


def steps(train, folder, settings, **fields):
    folder.mkdir(exist_ok=True)
    case = Case(set=settings, steps=2, corpus_tokens=10, **fields)
    config = case.config(corpus.provide(case, folder) | {"out": str(folder / "run")})
    runners.check(case, config)
    timeline = Timeline(hardware.CPU, split=case.rate_for is not None)
    train(case, config, timeline)
    return timeline.steps


def numbers(found):
    return [step[key] for step in found for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(("settings", "limit"), [(GPT, 1e-4), (SGD, 1e-4), (TERNARY, 2e-2)])
def test_the_plain_loop(settings, limit, tmp_path):
    mine = numbers(steps(ours.train, tmp_path / "a", settings))
    theirs = numbers(steps(plain.train, tmp_path / "b", settings, runner="plain"))
    assert theirs[:2] == pytest.approx(mine[:2], rel=1e-3)
    # Muon's bf16 products differ in their last bit, and a ternary weight may then change its code.
    assert theirs == pytest.approx(mine, rel=limit)


@pytest.mark.parametrize("changes", [{}, {"optim.name": "adafactor", "recompute": "full"}])
def test_hf_trainer(changes, tmp_path):
    from benchmarks.references import hf

    mine = steps(ours.train, tmp_path / "a", QWEN | changes, rate_for=8)
    theirs = steps(hf.train, tmp_path / "b", QWEN | changes, rate_for=8, runner="hf")
    assert numbers(theirs) == pytest.approx(numbers(mine), rel=1e-4)
    for step in mine + theirs:
        assert len(step["micro_seconds"]) == 2
        assert sum(step["micro_seconds"]) < step["seconds"]


def test_the_direct_form_of_fractus(tmp_path):
    settings = TINY | COMMON | {"model.kind": "fractus", "optim.weight_decay": 0}
    settings |= {"optim.name": "sgd", "train.micro_batch": 4}
    mine = numbers(steps(ours.train, tmp_path / "a", settings))
    theirs = numbers(steps(fractus.train, tmp_path / "b", settings, runner="direct"))
    assert theirs == pytest.approx(mine, rel=1e-4)


def test_litgpt(tmp_path):
    pytest.importorskip("litgpt")
    from benchmarks.references import litgpt

    llama = QWEN["model.config"] | {"model_type": "llama", "tie_word_embeddings": True}
    settings = QWEN | {"model.kind": "hf", "model.path": None, "model.config": llama}
    settings |= {"optim.weight_decay": 0}
    mine = numbers(steps(ours.train, tmp_path / "a", settings))
    theirs = numbers(steps(litgpt.train, tmp_path / "b", settings, runner="litgpt"))
    assert theirs == pytest.approx(mine, rel=1e-4)


@pytest.mark.slow
def test_trl_trains_on_the_same_tokens_to_the_same_gradient(tmp_path):
    pytest.importorskip("trl")
    from benchmarks.references import trl

    llama = QWEN["model.config"] | {"vocab_size": 49152}
    settings = QWEN | {"model.path": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.config": llama}
    settings |= {"data.seq_len": 512, "data.holdout": 0}
    settings |= {"train.global_batch": 1, "train.micro_batch": 1}
    case = Case(recipe="smollm2-chat", set=settings, data="chat", steps=1)
    data = corpus.provide(case, tmp_path) | {"data.repeat": False}
    # Few enough for one row to hold them all, so that both trainers pack alike.
    file = Path(data["data.train"])
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:3]))
    first = []
    for name, runner in (("ours", ours), ("trl", trl)):
        timeline = Timeline(hardware.CPU, split=False)
        config = case.config(data | {"out": str(tmp_path / name)})
        runner.train(case, config.changed({"train.steps": 1}), timeline)
        first.append(timeline.steps[0])
    assert first[0]["trained"] == first[1]["trained"] > 0
    assert numbers(first[1:]) == pytest.approx(numbers(first[:1]), rel=1e-4)


def bare_loops(folder):
    found = []
    for name, offload in BARE:
        settings = SGD | {"backend.name": name, "backend.offload": offload}
        own = Path(folder, str(dist.get_rank()))
        found.append(numbers(steps(plain.train, own, settings, runner="plain", ranks=2)))
    return found


@pytest.mark.slow
def test_bare_loops_on_two_ranks_match_one_process(tmp_path):
    expected = numbers(steps(plain.train, tmp_path / "one", SGD, runner="plain"))
    for backend, found in zip(BARE, run_ranks(bare_loops, 2, str(tmp_path))[0], strict=True):
        assert found == pytest.approx(expected, rel=1e-4), backend


def test_a_stream_trains_and_reports_its_wait(tmp_path):
    found = steps(ours.train, tmp_path, GPT | {"model.vocab_size": 300}, data="stream")
    assert found[-1]["loss"] < found[0]["loss"]
    assert all(0 <= step["data_wait"] <= 1 for step in found)
