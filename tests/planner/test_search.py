"""What `--fit` traces, what it may skip, and what it tells the user meanwhile."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest
import torch

from fsdp_trainer import load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.planner import depth, fitting, predicting, tracing
from fsdp_trainer.planner.calls import Watcher
from fsdp_trainer.planner.estimates import Estimator
from fsdp_trainer.planner.usage import Target, gib
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.cards import CARDS
from fsdp_trainer.runtime.private import fakes
from fsdp_trainer.runtime.private.torch import fake_tensors
from tests.planner.test_plan import TWO_BLOCKS, planned
from tests.runs import SMALL_GPT

RTX = CARDS["rtx4080"]
DEEP = "gpt-1b model.n_layers=80 precision=bf16_pure optim.name=adafactor train.global_batch=16"


def watched(line):
    """What was printed on each stream, and the config of every trace."""
    printed, errors = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(printed),
        redirect_stderr(errors),
        patch.object(hardware, "count_gpus", lambda: 0),
        patch.dict(depth._traces, clear=True),
        patch.object(depth, "trace", wraps=depth.trace) as trace,
    ):
        assert main(["plan", *line.split(), "--json"]) == 0
    return printed.getvalue(), errors.getvalue(), [call.args[0] for call in trace.call_args_list]


@pytest.fixture(scope="module")
def search(apart):
    return apart(watched, f"{DEEP} --fit 16GB")


@pytest.mark.slow
def test_sixty_candidates_of_eighty_blocks_take_a_few_shallow_traces(search):
    printed, _, traced = search
    assert json.loads(printed.splitlines()[-1])["fits"]
    assert max(config.model.n_layers for config in traced) <= 4
    assert len({config.model_dump_json() for config in traced}) == len(traced)
    # Two for the model and one for each other recomputation; two for each of two finalists.
    assert len(traced) <= 2 + 3 + 2 * 2


def test_progress_goes_to_stderr_alone(search):
    printed, errors, _ = search
    first, *steps = errors.splitlines()
    assert "16GB" in first and steps and all("tracing train.micro_batch=" in s for s in steps)
    assert first not in printed and "tracing" not in printed


@pytest.mark.slow
def test_the_8b_recipe_is_fitted_with_one_prediction(apart):
    printed, _, traced = apart(watched, "qwen3-8b-cpt --fit 16GB")
    backend, kept = json.loads(printed.splitlines()[-1])["overrides"]
    assert (backend, kept.partition("=")[0]) == ("backend.name=fsdp2", fitting.RESIDENT)
    assert [config.backend.name for config in traced].count("fsdp2") == 2 and len(traced) == 7


def floors_and_peaks(run, ranks, card, recomputes):
    recipe, *overrides = run.split()
    target, config = Target(ranks, card), load_recipe(recipe, ["eval.every=0", *overrides])
    families = fitting.families(predicting.with_model(config), target, ())
    estimate, found = Estimator(families[0][0], "ddp", target), []
    for run in (family[-1] for family in families if family[0].recompute in recomputes):
        floor, plan = estimate.floor(run), predicting.predict(run, target)
        found.append((floor.device_peak / plan.device_peak, floor.host_peak <= plan.host_peak))
    return found


LONG = (
    f"{SMALL_GPT} model.vocab_size=256 model.n_layers=32 data.seq_len=1024 train.global_batch=128"
)
SHORT = "data.seq_len=512 train.global_batch=32"


@pytest.mark.parametrize(
    ("run", "ranks", "card", "recomputes"),
    [
        (f"{LONG} precision=bf16", 1, RTX, ["full"]),
        *(
            pytest.param(run, ranks, card, fitting.RECOMPUTES, marks=pytest.mark.slow)
            for run, ranks, card in (
                (f"{LONG} precision=bf16", 2, RTX),
                (f"{LONG} precision=fp16", 2, CARDS["t4"]),
                (f"{LONG} precision=fp32", 2, None),
                (f"qwen3-1.7b-dora {SHORT}", 1, RTX),
                (f"qwen3-8b-qlora {SHORT}", 1, RTX),
                (f"moe-1b {SHORT}", 1, RTX),
                (f"ternary-227m {SHORT}", 1, RTX),
                ("fractus-1b train.global_batch=32", 1, RTX),
            )
        ),
    ],
)
def test_settings_are_skipped_only_for_memory_that_they_need(run, ranks, card, recomputes, apart):
    shares, hosts = zip(*apart(floors_and_peaks, run, ranks, card, recomputes), strict=True)
    assert min(shares) > 0.3 and max(shares) <= 1 and all(hosts), shares


@pytest.mark.slow
def test_a_remedy_names_the_settings_that_fit_would_choose(apart):
    line = f"{TWO_BLOCKS} model.n_layers=3 optim.name=adafactor --fit 1.25GB"
    remedy = apart(planned, f"{line} backend.offload=none")["remedies"][0]
    chosen = apart(planned, line)
    peak, settings = gib(chosen["device_peak_bytes"]), " ".join(chosen["overrides"])
    assert chosen["fits"] and "backend.offload=optimizer" in settings
    assert remedy == f"leaving backend.offload to --fit ({peak}, with {settings})"


def replayed_and_worked_out():
    overrides = ["model.vocab_size=256", "model.n_layers=2", "precision=bf16", "compile=true"]
    overrides += ["recompute=selective", "train.micro_batch=4", "backend.name=fsdp2"]
    target = Target(2, RTX)
    config = predicting.resolved(load_recipe(SMALL_GPT, overrides), target)

    def uncached():
        mode = fake_tensors()
        mode.cache_enabled = False
        return mode

    replayed = tracing.trace(config, target)
    with (
        patch.object(fakes, "call", lambda func, args, kwargs: func(*args, **kwargs)),
        patch.object(tracing, "fake_tensors", uncached),
    ):
        return replayed, tracing.trace(config, target)


def test_remembered_operators_give_the_trace_that_torch_gives(apart):
    replayed, worked_out = apart(replayed_and_worked_out)
    assert replayed == worked_out


def test_a_remembered_operator_keeps_types_views_and_changes_of_shape():
    with fake_tensors(), Watcher():
        for start in (0, 8, 8):
            whole = torch.empty(32, dtype=torch.int32)
            part = whole[start : start + 8].view(2, 4).t()
            assert (part.storage_offset(), part.stride()) == (start, (1, 4))
            assert part.untyped_storage() is whole.untyped_storage()
            assert ((part + 1).dtype, (part + 1.0).dtype) == (torch.int32, torch.float32)
            assert part.add_(1) is part and part.t_().shape == (2, 4)
            assert torch.add(part, part, out=part.new_empty(0)).shape == (2, 4)
            assert torch.tensor(start).add(1).item() == start + 1
