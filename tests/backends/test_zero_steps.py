"""Every optimizer on every ZeRO stage, beside one process, and its state on other backends."""

import gc
import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_trainer
from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.backends.scaling import SCALE
from fsdp_trainer.backends.zero import costs, rows
from fsdp_trainer.check.reference import make_model
from fsdp_trainer.config import capabilities
from fsdp_trainer.contracts import Batch, MicroBatch
from fsdp_trainer.costs import OPTIMIZER, TRAINING, UPDATING, Usage
from fsdp_trainer.storage.checkpoint.format import Checkpoint
from fsdp_trainer.tensors import read_whole
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.loading import load
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import free_port, run_ranks

DS_CONFIGS = Path(__file__).parents[2] / "ds_configs"
WIDTH, STEPS, SAVED = 64, 10, 8
METHODS = {
    "adamw": ["optim.name=adamw", "backend.cpu_adam=false"],
    "sgd": ["optim.name=sgd", "optim.lr=0.2"],
    "adamw8bit": ["optim.name=adamw8bit", "optim.lr=1e-3"],
    "adafactor": ["optim.name=adafactor"],
    "muon": ["optim.name=muon"],
    # SGD shows a gradient that is filtered after clipping, and not before.
    "grokfast": ["optim.name=sgd", "optim.lr=0.2", "optim.grokfast=1.5"],
    "mezo": ["optim.name=sgd", "optim.momentum=0", "optim.lr=1e-3", "gradient.mode=mezo"],
}
# The defaults would keep all of so small a model gathered, in one flat buffer for each group.
SMALL = {"stage3_param_persistence_threshold": 100, "sub_group_size": 5000}
LAYOUTS = {
    "zero1": ["backend.name=zero1"],
    "zero2": ["backend.name=zero2"],
    "zero3": [
        "backend.name=zero3",
        f"backend.deepspeed={json.dumps({'zero_optimization': SMALL})}",
    ],
}
LAYOUTS |= {f"{name}-offload": [*LAYOUTS[name], "backend.offload=optimizer"] for name in LAYOUTS}
LAYOUTS["zero3-all"] = [*LAYOUTS["zero3"], "backend.offload=all"]
QUICK = [
    (3, "adafactor", "zero3"),
    (3, "muon", "zero2"),
    (3, "adamw8bit", "zero1-offload"),
    (3, "grokfast", "zero2-offload"),
    (3, "mezo", "zero3-all"),
]
OFFLOADED = [layout for layout in LAYOUTS if "-" in layout]
# These entries of DeepSpeed's JSON change the order of the weights, or where gradients are left.
SHUFFLED = {"round_robin_gradients": True, "overlap_comm": True, "reduce_bucket_size": 3000}
SCATTERED = {"contiguous_gradients": False, "reduce_scatter": False}
TRANSIENT = {"stage3_param_persistence_threshold": 0, "sub_group_size": 0}
TUNED = {
    "zero1-shuffled": ("zero1", SHUFFLED),
    "zero2-shuffled": ("zero2", SHUFFLED),
    "zero2-offload-shuffled": ("zero2-offload", SHUFFLED),
    "zero1-scattered": ("zero1", SCATTERED),
    "zero2-scattered": ("zero2", SCATTERED),
    "zero3-transient": ("zero3", SCATTERED | TRANSIENT),
}
for name, (base, entries) in TUNED.items():
    tree = {"zero_optimization": entries, "wall_clock_breakdown": True, "steps_per_print": 2}
    kept = [word for word in LAYOUTS[base] if not word.startswith("backend.deepspeed")]
    LAYOUTS[name] = [*kept, f"backend.deepspeed={json.dumps(tree)}"]
STAGES = ("zero1", "zero2", "zero3")
GRID = [
    *product((2, 3), METHODS, STAGES),
    *product([3], METHODS, OFFLOADED),
    *product([3], ["adafactor"], TUNED),
]
NARROW = [
    ("grokfast", "zero2", "fp16"),
    ("muon", "zero3", "fp16"),
    ("adafactor", "zero1-offload", "fp16"),
    ("adafactor", "zero3", "bf16"),
    ("adamw8bit", "zero1", "bf16"),
    ("muon", "zero3-all", "bf16"),
    ("mezo", "zero2", "bf16"),
    ("mezo", "zero3", "fp16"),
]


class Block(nn.Module):
    """One of its matrices has a single row, and its stack has fewer experts than three ranks."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, 1)
        self.router = nn.Linear(WIDTH, 2, bias=False)
        self.experts = nn.Parameter(torch.randn(2, WIDTH, 67) / 8)
        self.down = nn.Linear(67, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        each = torch.einsum("btw,ewf->btef", y, self.experts).tanh()
        mixed = (each * self.router(y).softmax(-1).unsqueeze(-1)).sum(-2)
        return x + self.down(mixed) * self.gate(y).sigmoid()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(runs.VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, runs.VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Spoiled(Awkward):
    """Its loss is not finite in the steps whose rows hold a rare token."""

    def forward(self, ids):
        return super().forward(ids) * (torch.inf if (ids == runs.VOCABULARY - 1).any() else 1)


def _train(folder, out, method, *overrides, kind=Awkward, **options):
    """Returns the steps' losses and gradient norms, and how each weight has changed."""
    model, before = kind(), Awkward().state_dict()
    usual = [f"train.steps={STEPS}", f"checkpoint.every={SAVED}", "compile=false"]
    settings = [*usual, *METHODS[method], *overrides]
    runs.train(folder / "tokens.npy", folder / out, *settings, model=model, **options)
    if dist.is_initialized():
        dist.barrier()
    changes = {name: value - before[name] for name, value in model.state_dict().items()}
    return torch.from_numpy(runs.curve(folder / out)), changes


def _saved(folder, out):
    return str(folder / out / "checkpoints" / f"step-{SAVED:08}")


def _legs(folder, cases):
    gc.freeze()  # DeepSpeed collects garbage as it starts, which takes longer than these runs.
    rows.JOINED = 6000  # So that the rows are stepped in several parts.
    found = {}
    for size, method, layout in cases:
        out = f"{size}-{method}-{layout}"
        legs = found[size, method, layout] = {"zero": _train(folder, out, method, *LAYOUTS[layout])}
        moves = {name: ([f"backend.name={name}"], out) for name in ("ddp", "fsdp2")}
        moves["from one process"] = LAYOUTS[layout], method
        for leg, (backend, origin) in moves.items() if layout in STAGES else ():
            resume = _saved(folder, origin)
            legs[leg] = _train(folder, f"{out}-{leg}", method, *backend, resume=resume)
            assert runs.saved_steps(folder / f"{out}-{leg}") == [f"step-{STEPS:08}"]
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    runs.write_tokens(folder / "tokens.npy")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return {method: _train(folder, method, method) for method in METHODS}


@pytest.fixture(scope="module")
def found(request, folder, alone):
    found, cases = {}, chosen(request, "size", "method", "layout")
    for size in {case[0] for case in cases}:
        found |= run_ranks(_legs, size, folder, [case for case in cases if case[0] == size])[0]
    return found


@pytest.mark.parametrize(("size", "method", "layout"), grid(GRID, QUICK))
def test_zero_follows_one_process_and_its_state_moves_both_ways(found, alone, size, method, layout):
    # MeZO's slope is the difference of two fp32 losses, over 0.002, and its rate is 0.001.
    rounding = 1e-3 if method == "mezo" else 0
    expected, expected_changes = alone[method]
    for leg, (curve, changes) in found[size, method, layout].items():
        np.testing.assert_allclose(curve[:, 0], expected[:, 0], 1e-5, err_msg=leg)
        np.testing.assert_allclose(curve[:, 1], expected[:, 1], 1e-4, rounding, err_msg=leg)
        for name, change in expected_changes.items():
            allowed = 2e-3 * change.norm() + rounding * 1e-3 * change.numel() ** 0.5
            assert (changes[name] - change).norm() < allowed, (leg, name)


def _narrow(folder, method, layout, precision):
    # In 16 bits, MeZO needs a step that rounding does not swallow.
    settings = [f"precision={precision}", *["gradient.eps=0.02"] * (method == "mezo")]
    out = f"{method}-{layout}-{precision}"
    curve, _ = _train(folder, out, method, *settings, *LAYOUTS.get(layout, ()), kind=Spoiled)
    state = Checkpoint.open(Path(_saved(folder, out))).optimizer_state()
    return curve, float(read_whole(state, SCALE)) if SCALE in state.shapes else None


def _state_bytes(folder, method, layout):
    """Returns the bytes that a rank holds, and those that `plan` counts."""
    settings = [f"out={folder}/state-{method}", "model.d_model=256", "model.d_ff=512"]
    config = load_recipe(runs.tiny(folder / "tokens.npy"), [*settings, *METHODS[method], layout])
    traced = {TRAINING: Usage(), UPDATING: Usage()}
    planned = costs.memory(config, builder.build_model(config), 2, False, traced)[0]
    with builder.training(config) as run:
        held = sum(shard.data.nbytes for shard in run.backend.optimizer_state())
    return held, planned[TRAINING][OPTIMIZER]


def _logits(run, *overrides):
    backend = load(str(run), overrides).backend
    return backend.forward(MicroBatch(Batch(torch.arange(9).view(1, 9), None))).logits


def _others(folder):
    gc.freeze()
    found = {case: _narrow(folder, *case) for case in NARROW}
    found["state"] = {m: _state_bytes(folder, m, "backend.name=zero2") for m in METHODS}
    runs.train(folder / "tokens.npy", folder / "gpt")
    found["logits"] = [
        _logits(folder / "gpt", *LAYOUTS[n]) for n in ("zero2", "zero3", "zero3-all")
    ]
    return found


@pytest.fixture(scope="module")
def others(folder):
    return run_ranks(_others, 2, folder)


@pytest.mark.slow
@pytest.mark.parametrize("case", NARROW, ids=str)
def test_16_bits_skip_the_steps_that_one_process_skips(others, folder, case):
    method, _, precision = case
    curve, scale = others[0][case]
    expected, expected_scale = _narrow(folder, method, f"alone-{case[1]}", precision)
    skipped = expected[:, 1].isnan()
    assert skipped[: SAVED - 1].any() and not skipped.all()
    assert curve[:, 1].isnan().tolist() == skipped.tolist()
    rounding = 0.1 if method == "mezo" else 0
    tolerance = {"bf16": 3e-2, "fp16": 5e-3}[precision]
    np.testing.assert_allclose(curve[~skipped], expected[~skipped], tolerance, rounding)
    assert scale == expected_scale or method == "mezo"


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_plan_counts_the_state_that_ranks_hold(others, method):
    held, planned = zip(*(rank["state"][method] for rank in others), strict=True)
    assert sum(planned) == pytest.approx(sum(held), rel=0.05)


@pytest.mark.slow
def test_zero_runs_a_model_that_it_does_not_train(others, folder):
    for logits in others[1]["logits"]:
        torch.testing.assert_close(logits, _logits(folder / "gpt"))


def test_a_packaged_recipe_takes_master_weights_under_zero_unless_told_not_to():
    def resolved(*overrides):
        return load_recipe("qwen3-1.7b-cpt", overrides, deepspeed=DS_CONFIGS / "zero2.json")

    assert (resolved().precision, resolved().optim.name) == ("bf16", "adafactor")
    assert load_recipe("qwen3-1.7b-cpt", ["backend.name=zero3"]).precision == "bf16"
    assert load_recipe("qwen3-1.7b-cpt", ["backend.name=fsdp2"]).precision == "bf16_pure"
    capabilities.check(resolved(), 2)
    with pytest.raises(UserError, match="master copy"):
        capabilities.check(resolved("precision=bf16_pure"), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "file", "tolerance"),
    [("qwen3-1.7b-cpt", "zero3_offload", 3e-2), ("ternary-227m", "zero2", 2e-3)],
)
def test_the_recipes_run_under_the_deepspeed_launcher(folder, recipe, file, tolerance):
    cut = [f"data.train={folder}/tokens.npy", "data.seq_len=16", "train.steps=8", "log.every=1"]
    cut += ["train.global_batch=4", "eval.every=0", "compile=false", "device=cpu"]
    if recipe == "ternary-227m":
        cut += [f"model.vocab_size={runs.VOCABULARY}", "model.d_model=40", "model.n_layers=4"]
        cut += ["model.d_ff=56", "train.micro_batch=1", "optim.warmup=2", "precision=fp32"]
    else:
        make_model("qwen3").save_pretrained(folder / "qwen3")
        # At a rate of 1e-2, bf16's rounding moves one step's norm by 5%, under DDP too.
        cut += [f"model.path={folder}/qwen3", "data.tokenizer=bytes", "optim.lr=1e-3"]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={free_port()}", "--module"]
    words = ["train", recipe, *cut, f"out={folder / recipe}", "--deepspeed"]
    command = [*launcher, "fsdp_trainer", *words, DS_CONFIGS / f"{file}.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load_recipe(folder / recipe).backend.name == file[:5]
    fsdp_trainer.train(recipe, [*cut, "precision=fp32", f"out={folder / recipe}-alone"])
    expected = runs.curve(f"{folder / recipe}-alone")
    np.testing.assert_allclose(runs.curve(folder / recipe), expected, tolerance)
