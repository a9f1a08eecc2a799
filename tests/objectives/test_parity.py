"""Both objectives against textbook loops, on every backend and layout."""

import math

import pytest

from tests import runs
from tests.objectives import textbook
from tests.objectives.textbook import LESSONS, PREFERENCES, assert_follows
from tests.ranks import run_ranks

KEYS = {"dpo": PREFERENCES, "distill": LESSONS}
SOFTENED = ("objective.temperature=2", "objective.label_weight=0.25")
LAYOUTS = {
    **{name: [f"backend.name={name}"] for name in runs.BACKENDS},
    "streamed": ["backend.name=fsdp2", "backend.offload=all", "recompute=full"],
    "zero3, offloaded": ["backend.name=zero3", "backend.offload=all", "backend.cpu_adam=false"],
}


@pytest.fixture(scope="module")
def expected(given):
    return {
        "dpo": textbook.dpo(given.student, given.pairs),
        "distill": textbook.distill(given.student, given.teacher, given.tokens, 2, 0.25),
    }


def _train(home, kind, out, *overrides, **options):
    own = SOFTENED if kind == "distill" else ()
    textbook.train(home, kind, out, *own, *overrides, **options)


def _every_layout(home, folder, names, shared):
    """Each run stops half-way and goes on under the next layout, with another micro-batch."""
    for kind in KEYS:
        for at, name in enumerate(names):
            out, following = folder / f"{kind}-{name}", LAYOUTS[names[at - 1]]
            first = [*LAYOUTS[name], "train.stop_after=2", f"train.micro_batch={1 + at % 3}"]
            _train(home, kind, out, *first, *shared)
            _train(home, kind, out, *following, *shared, resume=True)


SLOW, FUSED = pytest.mark.slow, ("kernels=fused",)


@pytest.mark.parametrize(
    ("ranks", "names", "shared"),
    [
        (2, ["ddp", "fsdp2", "zero2", "zero3"], ()),
        *(pytest.param(ranks, list(LAYOUTS), (), marks=SLOW) for ranks in (1, 2, 3)),
        pytest.param(2, runs.BACKENDS, FUSED, marks=SLOW),
    ],
)
def test_every_backend_follows_the_textbook_across_a_resume(
    given, expected, tmp_path, ranks, names, shared
):
    run_ranks(_every_layout, ranks, given.home, tmp_path, names, shared)
    for kind, keys in KEYS.items():
        for name in names:
            assert_follows(textbook.curve(tmp_path / f"{kind}-{name}", keys), expected[kind])


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize(
    "setting",
    [
        "train.micro_batch=1",
        "train.micro_batch=5",
        "model.fused_loss=false",
        "recompute=selective",
        pytest.param("kernels=fused", marks=SLOW),
        pytest.param("compile=true", marks=SLOW),
    ],
)
def test_one_process_follows_the_textbook(given, expected, tmp_path, kind, setting):
    _train(given.home, kind, tmp_path, setting)
    got = textbook.curve(tmp_path, KEYS[kind])
    assert kind != "dpo" or got[0, 0] == pytest.approx(math.log(2), abs=1e-6)
    assert_follows(got, expected[kind])
