import re
from pathlib import Path

import pytest

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.config import capabilities
from fsdp_trainer.runtime.cards import CARDS
from tests import runs

REFUSED = [
    (backend, feature)
    for backend in capabilities.BACKENDS
    for feature in capabilities.features()
    if not capabilities.allows(backend, feature, 2)
]


@pytest.mark.parametrize(
    ("backend", "feature"), REFUSED, ids=[f"{b}-{f.setting}" for b, f in REFUSED]
)
def test_a_refusal_names_the_setting_and_a_backend_that_takes_it(backend, feature):
    config = load_recipe(runs.tiny("x"), [f"backend.name={backend}", feature.setting])
    with pytest.raises(UserError, match=re.escape(feature.setting)) as refusal:
        capabilities.check(config, 2)
    offered = re.findall(r"backend.name=(\w+)", str(refusal.value).splitlines()[0])
    assert offered[0] == backend
    assert offered[1:] and all(capabilities.allows(other, feature, 2) for other in offered[1:])


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("backend.name=zero3 precision=bf16_pure", "master copy.*precision=bf16"),
        ("gradient.mode=zbp compile=true", "compile=false"),
        ("gradient.mode=zbp model.kind=ternary", "model.kind=gpt"),
        ("gradient.mode=mezo", "optim.name=sgd"),
        ("gradient.mode=mezo optim.name=sgd precision=bf16_pure", "precision=bf16"),
        ("optim.in_backward=true train.micro_batch=5", "optim.clip=0"),
        ("optim.in_backward=true optim.clip=0", "train.micro_batch=5"),
        ("train.length_growth=true data.seq_len=20", "multiple of 8"),
        ("train.length_growth=true model.kind=fractus", "lane"),
        ("backend.shard_size=2", "must divide"),
    ],
)
def test_a_run_is_refused_before_anything_is_written(tmp_path, overrides, named):
    with pytest.raises(UserError, match=named):
        runs.train("absent.npy", tmp_path / "run", *overrides.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "ranks", "gpu", "chosen"),
    [
        ([], 1, True, "ddp"),
        ([], 2, True, "fsdp2"),
        ([], 2, False, "ddp"),
        (["backend.offload=all"], 1, True, "fsdp2"),
        (["backend.offload=optimizer"], 2, True, "zero2"),
    ],
)
def test_auto_backend(overrides, ranks, gpu, chosen):
    assert capabilities.automatic_backends(load_recipe({}, overrides), ranks, gpu)[0] == chosen


def test_the_docs_table_is_the_declared_one():
    assert capabilities.table() in (Path(__file__).parents[2] / "docs/backends.md").read_text()


@pytest.mark.parametrize(
    ("card", "precision", "instead"),
    [
        ("t4", "bf16", "fp16"),
        ("t4", "bf16_pure", "fp16"),
        ("t4", "fp8", "fp16"),
        ("a100", "fp8", "bf16"),
        ("rx7900gre", "fp8_pure", "bf16_pure"),
    ],
)
def test_a_card_refuses_a_precision_and_takes_the_one_that_it_names(card, precision, instead):
    def check(precision):
        config = load_recipe("demo", ["backend.name=ddp", f"precision={precision}"])
        capabilities.check(config, 1, CARDS[card])

    with pytest.raises(UserError, match=rf"Set precision={instead}\b"):
        check(precision)
    check(instead)
