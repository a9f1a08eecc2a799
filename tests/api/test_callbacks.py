"""`callbacks=`, in one process and on ranks that disagree."""

from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from fsdp_trainer import UserError
from tests import runs
from tests.ranks import run_ranks

TEXTS = [f"{n} squared is {n * n}." for n in range(300)]
OPTIONS = ("data.tokenizer=bytes", "model.vocab_size=256", "optim.name=sgd", "data.holdout=0.1")
OPTIONS += ("eval.every=2",)


def train(out, *callbacks, dataset=TEXTS, backend="ddp", **options):
    overrides = (*OPTIONS, f"backend.name={backend}")
    return runs.train("unused", out, *overrides, dataset=dataset, callbacks=callbacks, **options)


def at(kind, step, answer):
    return lambda record: (record.kind, record.step) == (kind, step) and answer


def failing(record):
    if record.step == 3:
        raise KeyError("the real cause")


def saved(out):
    return [int(name.removeprefix("step-")) for name in runs.saved_steps(out)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out, seen = tmp_path_factory.mktemp("whole"), []
    train(out, seen.append, at("train", 1, "save"), at("train", 4, "stop"))
    return out, seen


def test_a_callback_gets_every_record_and_a_last_stop_costs_no_evaluation(whole):
    out, seen = whole
    for kind, steps in (("train", [1, 2, 3, 4]), ("eval", [2, 4])):
        got = [{"kind": kind, "step": r.step, **r.values} for r in seen if r.kind == kind]
        assert got == runs.records(out, kind)
        assert [record["step"] for record in got] == steps
    assert saved(out) == [1, 4]


def test_stop_saves_that_step_and_a_resume_carries_on(whole, tmp_path):
    assert train(tmp_path, at("eval", 2, "stop")).step == 2
    assert saved(tmp_path) == [2]
    train(tmp_path, resume=True)
    np.testing.assert_array_equal(runs.curve(tmp_path), runs.curve(whole[0]))


@pytest.mark.parametrize(
    ("callback", "error", "said"),
    [(failing, KeyError, "the real cause"), (at("train", 3, "Stop"), UserError, "'Stop'")],
)
def test_a_callbacks_mistake_costs_no_step(callback, error, said, tmp_path):
    with pytest.raises(error, match=said):
        train(tmp_path, callback)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize("callbacks", [print, ["stop"]])
def test_what_is_no_list_of_functions_is_refused(callbacks, tmp_path):
    with pytest.raises(UserError, match="callbacks: must be a list"):
        runs.train("unused", tmp_path, callbacks=callbacks)


def _disagreeing(folder):
    rank, found = dist.get_rank(), {}
    # Rank 0 has no callback at all.
    own = [at("train", 1, "save"), at("eval", 2, "stop")] if rank else []
    for backend in ("ddp", "fsdp2"):
        found[backend] = train(Path(folder, backend), *own, backend=backend).step
        train(Path(folder, backend), backend=backend, resume=True)
    attempts = {
        "raises": lambda out: train(out, *[failing] * rank),
        "shards": lambda out: train(out, dataset=TEXTS[rank::2]),
    }
    for name, attempt in attempts.items():
        try:
            attempt(Path(folder, name))
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_ranks(_disagreeing, 2, str(folder))


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_one_ranks_request_holds_for_all(backend, on_ranks, whole):
    folder, found = on_ranks
    assert [each[backend] for each in found] == [2, 2]
    assert saved(folder / backend) == [1, 2, 4]
    np.testing.assert_allclose(runs.curve(folder / backend), runs.curve(whole[0]), 1e-5)


def test_one_ranks_error_is_raised_on_all_after_a_save(on_ranks):
    folder, (first, second) = on_ranks
    assert "failed on rank 1" in first["raises"] and "the real cause" in first["raises"]
    assert second["raises"].startswith("KeyError")
    assert saved(folder / "raises") == [3]


def test_a_dataset_that_was_split_by_rank_is_refused(on_ranks):
    assert all("differs between the ranks" in each["shards"] for each in on_ranks[1])
