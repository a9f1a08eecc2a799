"""Every method through the real loop, on each backend that allows it, in one launch of ranks."""

import json
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.config import capabilities
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.contracts import Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.research.ternary import bitlinear
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.builder import build_model
from tests.grids import chosen, grid
from tests.ranks import run_ranks
from tests.weights import materialise

STEPS, SAVED = 6, 3
TOKENS = np.random.default_rng(0).zipf(1.5, 2000).clip(max=60).astype(np.uint16)
# Two ranks get 3 and 2 rows, so one of them pads its second micro-batch.
BASE = {
    "device": "cpu",
    "precision": "fp32",
    "compile": False,
    "model": {"vocab_size": 67, "d_model": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2},
    "data": {"seq_len": 16, "shuffle": False},
    "train": {"steps": STEPS, "global_batch": 5, "micro_batch": 2},
    "optim": {"lr": 3e-3, "weight_decay": 0.05, "schedule": "constant"},
    "checkpoint": {"every": SAVED},
    "eval": {"every": 0},
    "log": {"every": 1},
}
SGD = {"optim.name": "sgd", "optim.lr": 0.05}
STAGED = {
    "model.n_layers": 3,
    "optim.layer_decay": 0.9,
    "optim.unfreeze_stages": 3,
    "train.length_growth": True,
}
TERNARY = {"model.kind": "ternary", "model.vocab_size": 67, "model.d_model": 16, "model.n_heads": 2}
FRACTUS = {
    "model.kind": "fractus",
    "model.vocab_size": 67,
    "model.d_model": 16,
    "model.n_heads": 2,
    "model.n_layers": 1,
    "model.n_experts": 3,
    "model.expert_width": 16,
    "model.expert_rank": 8,
}
MEZO = {"gradient.mode": "mezo", "optim.name": "sgd", "optim.lr": 1e-3}
ZBP = {"gradient.mode": "zbp", "gradient.log_cosine": True, "optim.eps": 1e-4}
CASES = {
    "staged": SGD | STAGED,
    "grokfast": SGD | {"optim.grokfast": 1.5},
    "adamw8bit": {"optim.name": "adamw8bit"},
    "adafactor": {"optim.name": "adafactor"},
    "muon": {"optim.name": "muon"},
    "muon-experts": FRACTUS | {"optim.name": "muon"},
    "muon-bf16_pure": {"optim.name": "muon", "precision": "bf16_pure"},
    "zbp": ZBP,
    "mezo": MEZO,
    "mezo-recurrent": FRACTUS | MEZO,
    "ternary": TERNARY | SGD | STAGED | {"model.loops": [1, 2, 3], "model.mtp_heads": 1},
}
# These round (to 8 bits, bf16 or three values) or divide by 2 eps, which magnifies a last bit.
TOLERANCES = {"adamw8bit": 1e-3, "muon": 1e-3, "ternary": 2e-3}
TOLERANCES |= dict.fromkeys(["mezo", "mezo-recurrent", "muon-experts", "muon-bf16_pure"], 1e-2)
ZBP_VARIANTS = {
    "fsdp2-full": ("fsdp2", {"recompute": "full"}, 1e-4),
    "zero3-full": ("zero3", {"recompute": "full"}, 1e-4),
    "bf16": ("fsdp2", {"precision": "bf16"}, 3e-2),
}
FEATURES = [
    feature
    for feature in capabilities.features()
    if feature.key.startswith(("optim.", "gradient.", "train."))
    and feature.key != "optim.in_backward"
]
PLAIN = load_recipe(BASE)
CONFIGS = {case: load_recipe(BASE, changes) for case, changes in CASES.items()}


def uses(case, feature):
    config = CONFIGS[case]
    if isinstance(feature.value, str):
        return feature.used_by(config)
    return config.at(feature.key) != PLAIN.at(feature.key)


def is_allowed(case, backend):
    return all(capabilities.allows(backend, f, 2) for f in capabilities.features() if uses(case, f))


PAIRS = [(case, backend) for case in CASES for backend in capabilities.BACKENDS]
ALLOWED = [pair for pair in PAIRS if is_allowed(*pair)]
QUICK = [(case, "ddp") for case in ("staged", "grokfast", "muon", "mezo")]
QUICK += [(case, "fsdp2") for case in ("adamw8bit", "adafactor", "muon", "zbp", "mezo", "ternary")]
QUICK += [("staged", "zero2"), ("ternary", "zero3")]


def each(pairs):
    quick = [pair for pair in pairs if pair in QUICK]
    return pytest.mark.parametrize(("case", "backend"), grid(pairs, quick))


def on(cases, backends):
    return each(list(product(cases, backends)))


def settings(folder, case, name, backend="ddp", **more):
    paths = {"out": f"{folder}/{case}-{name}", "data.train": f"{folder}/tokens.npy"}
    return CASES[case] | paths | {"backend.name": backend} | more


def halfway(folder, case, name):
    return f"{folder}/{case}-{name}/checkpoints/step-{SAVED:08d}"


def records(folder, case, name):
    lines = Path(folder, f"{case}-{name}", "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == "train"]


def launched(request):
    return [pair for pair in chosen(request, "case", "backend") if pair in ALLOWED]


def on_each_rank(folder, pairs, variants):
    results = {}
    for case, backend in pairs:
        with (
            patch.object(bitlinear, "ternarise", wraps=bitlinear.ternarise) as ternarise,
            builder.training(load_recipe(BASE, settings(folder, case, backend, backend))) as run,
        ):
            loop.train(run)
            results[case, backend] = {
                "weights": {shard.name: shard.data.clone() for shard in run.backend.weights()},
                "state": len(run.backend.optimizer_state()),
                "grads": sum(p.grad is not None for p in run.backend.model.parameters()),
                "quantised": ternarise.call_count,
            }
        if case == "ternary" and backend in ("fsdp2", "zero3"):
            resumed = settings(folder, case, f"{backend}-resumed", backend, recompute="full")
            fsdp_trainer.train(BASE, resumed, resume=halfway(folder, case, backend))
    for name in variants:
        backend, changes, _ = ZBP_VARIANTS[name]
        fsdp_trainer.train(BASE, settings(folder, "zbp", name, backend, **changes))
    return results


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """With each case that two ranks will run, run in one process and one micro-batch."""
    folder = tmp_path_factory.mktemp("methods")
    np.save(folder / "tokens.npy", TOKENS)
    for case in {"zbp", *(case for case, _ in launched(request))}:
        fsdp_trainer.train(BASE, settings(folder, case, "alone", **{"train.micro_batch": 5}))
    return folder


@pytest.fixture(scope="module")
def ranks(request, folder):
    return run_ranks(on_each_rank, 2, folder, launched(request), chosen(request, "variant"))


def assert_same_run(folder, case, name, other="alone", tolerance=None):
    if tolerance is None:
        tolerance = TOLERANCES.get(case, 1e-4)
    got, expected = records(folder, case, name), records(folder, case, other)
    assert [record["step"] for record in got] == list(range(1, STEPS + 1))
    for ours, theirs in zip(got, expected, strict=True):
        for key in theirs:
            if key.startswith(("loss", "aux_loss", "grad_norm", "cosine", "seq_len")):
                floor = tolerance if key.startswith("cosine") or case.startswith("mezo") else 0
                close = pytest.approx(theirs[key], rel=tolerance, abs=floor)
                assert ours[key] == close, (ours["step"], key)


def test_the_cases_cover_all_that_is_allowed():
    for feature in FEATURES:
        tested = {backend for case, backend in ALLOWED if uses(case, feature)}
        assert tested == {b for b in capabilities.BACKENDS if capabilities.allows(b, feature, 2)}, (
            feature
        )


@each(ALLOWED)
def test_two_ranks_match_one_process(folder, ranks, case, backend):
    assert_same_run(folder, case, backend)


@pytest.mark.parametrize(("case", "backend"), [pair for pair in PAIRS if pair not in ALLOWED])
def test_the_rest_is_refused_before_launch(tmp_path, case, backend):
    with pytest.raises(UserError, match=f"does not work with backend.name={backend}.*Use "):
        fsdp_trainer.train(BASE, settings(tmp_path, case, backend, backend))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (TERNARY | ZBP, "model.kind=gpt only"),
        (ZBP | {"compile": True}, "compile=false"),
        ({"gradient.mode": "mezo"}, "optim.name=sgd"),
        (MEZO | {"optim.momentum": 0.9}, "no optim.momentum"),
        (MEZO | {"precision": "bf16_pure"}, "precision=bf16"),
    ],
)
def test_a_method_refuses_what_it_cannot_do(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fsdp_trainer.train(BASE, changes | {"out": str(tmp_path / "run"), "data.train": "pydoc"})


@on(CASES, ["ddp"])
def test_replicas_stay_identical(ranks, case, backend):
    torch.testing.assert_close(*(rank[case, backend]["weights"] for rank in ranks), rtol=0, atol=0)


@on(CASES, ["fsdp2"])
def test_two_ranks_resume_as_one(folder, ranks, case, backend):
    resume = halfway(folder, case, backend)
    fsdp_trainer.train(BASE, settings(folder, case, "resumed"), resume=resume)
    assert_same_run(folder, case, "resumed", backend)


@on(["ternary"], ["fsdp2", "zero3"])
def test_a_resume_across_every_kind_of_stage_is_exact(folder, ranks, case, backend):
    """After step 3 the length doubles. After step 4 a block thaws and a loop is added."""
    assert_same_run(folder, case, f"{backend}-resumed", backend, tolerance=0)
    lengths = [record["seq_len"] for record in records(folder, case, backend)]
    assert lengths == [2, 2, 4, 8, 8, 16]


@on(["ternary"], capabilities.BACKENDS)
def test_weights_are_quantised_once_a_step(ranks, case, backend):
    """And once more, when the last weights are tried before they are saved."""
    assert ranks[0][case, backend]["quantised"] == (STEPS + 1) * 3 * 7


@on(["mezo"], ["ddp", "fsdp2"])
def test_mezo_keeps_no_gradients_or_state(ranks, case, backend):
    result = ranks[0][case, backend]
    assert (result["state"], result["grads"]) == (0, 0)


@pytest.mark.parametrize("variant", grid(ZBP_VARIANTS, ["zero3-full"]))
def test_zbp_survives_recomputation_and_bf16(folder, ranks, variant):
    assert_same_run(folder, "zbp", variant, tolerance=ZBP_VARIANTS[variant][2])
    assert 0.15 < records(folder, "zbp", variant)[0]["cosine_mlp_1"] < 0.35


def plain_loop(case):
    """SGD with Grokfast, or with layer decay, three unfreezing stages and length growth."""
    model = build_model(load_recipe(BASE, CASES[case]))
    materialise(model, model.initial_weights(0))
    params, means = dict(model.named_parameters()), {}
    groups = [{"params": [p], "weight_decay": 0.05 * (p.ndim == 2)} for p in params.values()]
    optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9)
    for step, length in enumerate([2, 2, 4, 8, 8, 16] if case == "staged" else [16] * STEPS):
        ids = torch.tensor(TOKENS[step * 80 : step * 80 + 81].astype(np.int64))
        loss = model(Batch(ids[:-1].view(-1, length), ids[1:].view(-1, length))).loss / 80
        loss.backward()
        for (name, p), group in zip(params.items(), optimizer.param_groups, strict=True):
            if case == "grokfast":
                means[name] = 0.95 * means.get(name, p.grad) + 0.05 * p.grad
                p.grad += 1.5 * means[name]
            elif "layers" in name:
                from_top = 2 - int(name.split(".")[2])
                group["lr"] = 0.05 * 0.9**from_top * (from_top <= step // 2)
            elif "embed" in name:
                group["lr"] = 0.05 * 0.9**3
        norm = torch.nn.utils.clip_grad_norm_(params.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return float(loss.detach()), float(norm), {name: p.detach() for name, p in params.items()}


@on(["staged", "grokfast"], ["ddp"])
def test_schedules_and_grokfast_match_plain_pytorch(folder, ranks, case, backend):
    loss, norm, weights = plain_loop(case)
    last = records(folder, case, backend)[-1]
    assert (last["loss"], last["grad_norm"]) == pytest.approx((loss, norm), rel=1e-5)
    torch.testing.assert_close(ranks[0][case, backend]["weights"], weights, rtol=1e-5, atol=1e-6)


def test_ternary_tiny_learns_and_eval_reads_its_packed_export(tmp_path, capsys):
    run, packed, text = tmp_path / "run", tmp_path / "packed", tmp_path / "text.txt"
    changes = {"train.steps": 20, "optim.warmup": 2, "model.d_model": 32, "data.seq_len": 32}
    changes |= {"out": str(run), "eval.every": 0, "precision": "fp32", "model.loops": [1, 2]}
    fsdp_trainer.train("ternary-tiny", changes)
    text.write_text("The statement binds a name to the value of an expression. " * 20)

    def loss_of(model):
        main(["eval", str(model), f"data.val={text}", "--json"])
        return json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]

    main(["export", str(run), "--out", str(packed), "--packed"])
    assert loss_of(packed) == pytest.approx(loss_of(run), rel=1e-4)
    assert loss_of(packed) < 4
    assert (packed / "model.safetensors").stat().st_size < 70_000
