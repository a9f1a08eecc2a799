"""`check` holds the parity matrix: every backend and offload mode beside plain PyTorch."""

import io
import re
import subprocess
from contextlib import redirect_stdout
from dataclasses import astuple
from itertools import cycle
from unittest.mock import patch

import pytest
import torch

from fsdp_trainer.backends import native
from fsdp_trainer.check import fractus_direct, reference
from fsdp_trainer.check.compare import (
    BOTH_SPLITS,
    CASES,
    PARTS,
    RECIPES,
    SPLIT,
    SPLIT_LAYOUTS,
    Comparison,
    Variant,
    layouts,
)
from fsdp_trainer.check.summary import summary
from fsdp_trainer.check.table import Tables, run_checks
from fsdp_trainer.config import capabilities
from fsdp_trainer.config.schema import Config
from fsdp_trainer.distributed.world import connect
from tests.grids import grid
from tests.kernels.forms import whole_tensors
from tests.ranks import run_ranks
from tests.runs import PROGRAM

ALLOWED = {"fp32": 1e-4, "bf16": 3e-2, "bf16_pure": 3e-2, "fp16": 5e-3}


def some_cells():
    """Each layout's first case, and every other case on one layout at least."""
    rows = list(layouts(2).values())
    recipes = [{"name": "fsdp2"}, {"name": "fsdp2", "offload": "all"}]
    return [
        *((row, CASES[0]) for row in rows),
        *zip(cycle(rows[::-1]), CASES[1:]),
        *zip(SPLIT_LAYOUTS.values(), cycle(SPLIT)),
        *zip(cycle(recipes), PARTS),
        *(({"name": "ddp"}, case) for case in RECIPES if case.model in ("packed", "nf4")),
    ]


def check_some_cells(compiled=False):
    allows, cells = Comparison.allows, some_cells()

    def is_wanted(self, backend, case):
        return (case.compiled or (backend, case) in cells) and allows(self, backend, case)

    with (
        patch.object(Comparison, "allows", is_wanted),
        patch("fsdp_trainer.check.table.beside_the_plan", lambda *_: {}),
        redirect_stdout(io.StringIO()) as printed,
    ):
        right = run_checks(Config(device="cpu", compile=compiled))
    return right, printed.getvalue()


def table_of(printed):
    return {line[:26].strip(): line[26:].split() for line in printed.splitlines()}


@pytest.fixture(scope="module")
def some():
    right, printed = run_ranks(check_some_cells, 2)[0]
    assert right, printed
    return printed


@pytest.fixture(scope="module")
def printed():
    done = subprocess.run([*PROGRAM, "check", "device=cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def table(printed):
    return table_of(printed)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return Comparison(connect(Config(device="cpu")), tmp_path_factory.mktemp("check"))


@pytest.mark.parametrize("layout", layouts(2))
def test_every_layout_matches_plain_pytorch_on_some_cases(some, layout):
    *errors, verdict = table_of(some)[layout]
    for case, error in zip(CASES, errors, strict=True):
        if (layouts(2)[layout], case) in some_cells():
            assert float(error) <= ALLOWED[case.precision], case
    assert verdict == "ok"


def test_those_cases_leave_out_no_split_and_no_topic(some):
    for layout in SPLIT_LAYOUTS:
        errors = [float(error) for error in table_of(some)[layout][:-1] if error != "-"]
        assert max(errors) <= ALLOWED["fp32"]
    report = some.rpartition("\n\n")[2]
    assert report.count("| ok, within") >= 10 and "not run" not in report


@pytest.mark.slow
@pytest.mark.parametrize("layout", layouts(2))
def test_two_ranks_match_plain_pytorch_in_loss_and_gradient_norm(table, layout):
    *errors, verdict = table[layout]
    for case, error in zip(CASES, errors, strict=True):
        assert float(error) <= ALLOWED[case.precision], case
    assert verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["expert_parallel", "context_parallel", "splits"])
def test_so_does_each_split(table, axis):
    *errors, verdict = table[f"fsdp2, {axis}"]
    assert max(map(float, errors)) <= ALLOWED["fp32"] and verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "streamed", "fsdp2"])
def test_so_does_what_the_recipes_use(table, layout):
    *errors, verdict = table[f"{layout}, recipes"]
    for case, error in zip((*PARTS, *RECIPES), errors, strict=True):
        if error == "-":
            assert layout != "ddp" and case.model == "nf4" and torch.__version__ < "2.13"
        else:
            rounding = 5e-3 if case.optimizer == "adamw8bit" else 0
            assert float(error) <= max(rounding, ALLOWED[case.precision]), case
    assert verdict == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero1", "zero2", "zero3"])
def test_so_do_the_optimizers_that_need_whole_rows_under_zero(table, layout):
    adafactor, eight_bits, verdict = table[f"{layout}, optimizers"]
    assert float(adafactor) <= ALLOWED["fp32"] and float(eight_bits) <= 5e-3 and verdict == "ok"


@pytest.mark.slow
def test_it_ends_with_a_table_for_a_bug_report(printed):
    lines = printed.rpartition("\n\n")[2].splitlines()
    rows = dict(line.strip("| ").split(" | ") for line in lines)
    assert len(rows) < 24 and f"torch {torch.__version__}" in rows["Libraries"]
    assert rows["Device"].startswith("2 x ")
    topics = ("bf16_pure", "Adafactor", "8-bit AdamW", "NF4", "Packed conversations", "Experts")
    for topic in topics:
        assert rows[topic].startswith("ok, within")
    memory = re.fullmatch(r"([\d.]+) GiB measured, ([\d.]+) GiB planned", rows["Memory"])
    state = 16 * 17.3e6 / 2**30  # Weights, gradients and two moments, in fp32.
    assert all(state < float(size) < 2.5 * state for size in memory.groups())
    assert re.fullmatch(r"[\d.,k]+ measured, [\d.,k]+ planned", rows["Tokens a second"])


def test_on_one_rank_a_run_that_fails_is_reported_and_the_rest_go_on(tmp_path, monkeypatch):
    def error(self, backend, case, overrides):
        if case.model == "nf4":
            raise RuntimeError("no kernel image")
        return 1e-6

    monkeypatch.setattr(Comparison, "error", error)
    tables = Tables(connect(Config(device="cpu")), tmp_path, ())
    tables.add(PARTS, {"ddp": {"name": "ddp"}})
    text = summary({}, tables.results, tables.notes)
    assert "| NF4 | WRONG on ddp |" in text and "| Experts | ok, within 1e-06 |" in text
    assert "no kernel image" in text and "| bf16 | not run |" in text


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (Variant("nf4", "sgd"), "adapter.base=full"),
        (Variant("wide", "adafactor"), "optim.lr=1.01e-3"),
        (Variant("wide", "adamw8bit"), "optim.lr=1.2e-3"),
    ],
)
def test_a_run_that_departs_from_its_recipe_is_caught(comparison, case, fault):
    assert comparison.error({"name": "ddp"}, case, [fault]) > case.tolerance


def test_attention_that_crosses_conversations_is_caught(comparison, monkeypatch):
    case = Variant("packed", "sgd")
    comparison.expected(case.model, case.optimizer)
    joined = [batch._replace(positions=None) for batch in reference.make_conversations(5)]
    monkeypatch.setattr(reference, "make_conversations", lambda rows: joined)
    assert comparison.error({"name": "ddp"}, case) > 10 * case.tolerance


@pytest.mark.parametrize(
    "case", grid([*PARTS, *RECIPES], PARTS), ids=lambda c: "-".join(astuple(c)[:3])
)
def test_a_gpu_s_path_matches_plain_pytorch_before_it_is_compiled(comparison, case):
    with whole_tensors():
        assert comparison.error({"name": "ddp"}, case, ["kernels=fused"]) <= case.tolerance


@pytest.mark.slow
def test_every_backend_matches_plain_pytorch_on_the_fused_kernels():
    command = [*PROGRAM, "check", "device=cpu", "kernels=fused"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = table_of(done.stdout)
    for layout in layouts(2):
        for case, error in zip(CASES, table[layout][:-1], strict=True):
            assert float(error) <= ALLOWED[case.precision], (layout, case)


def test_the_matrix_has_every_offload_mode_that_is_allowed():
    covered = {(layout["name"], layout.get("offload", "none")) for layout in layouts(2).values()}
    modes = [feature for feature in capabilities.features() if feature.key == "backend.offload"]
    allowed = {
        (b, f.value) for b in capabilities.BACKENDS for f in modes if capabilities.allows(b, f, 2)
    }
    assert covered == allowed | {(backend, "none") for backend in capabilities.BACKENDS}


def test_the_reference_clips_and_has_unequal_targets():
    batches = reference.make_batches(9)
    curve = reference.plain_loop(reference.make_model("llama"), batches, "sgd")
    assert all(norm > reference.CLIP for _, norm in curve)
    assert len(set((batches[0][1] != -100).sum(1).tolist())) > 3


def test_a_gradient_that_is_one_percent_off_is_caught(comparison, monkeypatch):
    assert comparison.error({"name": "ddp"}, Variant("gpt", "adamw")) < 1e-4
    right = native.objective
    monkeypatch.setattr(native, "objective", lambda *args: right(*args) * 1.01)
    assert comparison.error({"name": "ddp"}, Variant("gpt", "adamw")) == pytest.approx(
        0.01, rel=0.05
    )


def test_a_fault_in_the_gradient_of_fractuss_experts_is_caught(comparison, monkeypatch):
    right = fractus_direct.experts

    def five_percent_off(*args):
        out = right(*args)
        return out.detach() + 1.05 * (out - out.detach())

    monkeypatch.setattr(fractus_direct, "experts", five_percent_off)
    assert comparison.error({"name": "ddp"}, Variant("fractus", "sgd")) > 10 * ALLOWED["fp32"]


@pytest.mark.slow
def test_compiled_runs_match_plain_pytorch():
    right, printed = run_ranks(check_some_cells, 2, True, timeout=3600)[0]
    assert right, printed
    backends = {row["name"] for row in layouts(2).values()}
    assert printed.count(", compiled") == len(backends) + len(BOTH_SPLITS)
    assert re.search(r"\| NF4 \| ok.*Compiled: ok", printed)
