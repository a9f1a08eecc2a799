"""Frozen weights in files: the checkpoint's own, or the cache that a first run writes."""

import errno
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fsdp_trainer
from fsdp_trainer import UserError, costs, load_recipe
from fsdp_trainer.storage import weight_cache
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.builder import base_model, frozen, loading
from tests import runs
from tests.models.common import reference
from tests.packed.common import CHECKPOINTS
from tests.ranks import run_ranks

NF4, STREAMED = "adapter.base=nf4", ("backend.offload=all", "backend.resident_blocks=1")
RANDOM = "model.pretrained=false"


def recipe(folder):
    model = {"kind": "hf", "path": str(folder / "base")}
    adapter = {"kind": "lora", "rank": 2}
    return runs.tiny(folder / "tokens.npy") | {"model": model, "adapter": adapter}


def train(folder, out, *overrides, **options):
    overrides = [f"out={folder / out}", "train.steps=2", *overrides]
    fsdp_trainer.train(recipe(folder), overrides, **options)
    return runs.curve(folder / out)


def digest_of(out):
    manifest = next(out.glob("checkpoints/*/manifest.json"))
    return json.loads(manifest.read_text())["base"]["sha256"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A mixture whose experts are saved one by one, and its runs as a small model."""
    folder = tmp_path_factory.mktemp("frozen")
    runs.write_tokens(folder / "tokens.npy")
    reference("qwen3_moe", vocab_size=runs.VOCABULARY).save_pretrained(folder / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSDP_TRAINER_CACHE", str(folder / "cache"))
        for name, overrides in {"lora": (), "nf4": (NF4,), "random": (NF4, RANDOM)}.items():
            train(folder, name, *overrides)
    return folder


@pytest.fixture
def folder(small, tmp_path, monkeypatch):
    """A copy of that model, which now counts as large, and an empty cache."""
    shutil.copytree(small / "base", tmp_path / "base")
    shutil.copy(small / "tokens.npy", tmp_path)
    monkeypatch.setenv("FSDP_TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(costs, "LARGE", 1)
    monkeypatch.setattr(frozen, "PIECE", 37)  # Many pieces, which end within groups.
    return tmp_path


def cached():
    return sorted(weight_cache.folder().glob("*.safetensors"))


def forbid_reading(monkeypatch):
    def forbidden(*_):
        raise AssertionError("the base was read again")

    monkeypatch.setattr(base_model, "tensor_digest", forbidden)
    monkeypatch.setattr(frozen._Hashed, "read", forbidden)
    monkeypatch.setattr("fsdp_trainer.transforms.quantised.quantise_nf4", forbidden)


def test_a_small_model_leaves_no_cache(small):
    assert not (small / "cache").exists()


@pytest.mark.parametrize(
    ("name", "overrides"), [("lora", ()), ("nf4", (NF4,)), ("random", (NF4, RANDOM))]
)
def test_a_cached_run_is_the_same_run_and_resumes_unread(
    name, overrides, small, folder, monkeypatch
):
    train(folder, "run", *overrides, "train.stop_after=1")
    assert cached()
    assert digest_of(folder / "run") == digest_of(small / name)
    forbid_reading(monkeypatch)
    found = train(folder, "run", *overrides, resume=True)
    np.testing.assert_allclose(found, runs.curve(small / name), 1e-6)


def test_a_base_that_is_an_adapter_run_is_cached_once(small, folder, monkeypatch):
    """Threads merge its experts side by side, and a resume opens the run's own copy of it."""
    overrides, usual = (NF4, f"model.init_from={small / 'lora'}"), sys.getswitchinterval()
    monkeypatch.setattr(frozen.hardware, "count_cores", lambda: 8)
    sys.setswitchinterval(1e-6)
    try:
        train(folder, "run", *overrides, "train.stop_after=1")
    finally:
        sys.setswitchinterval(usual)
    assert cached()
    with monkeypatch.context() as patch:
        patch.setattr(frozen._Base, "_write", None)
        found = train(folder, "run", *overrides, resume=True)
    monkeypatch.undo()
    np.testing.assert_allclose(found, train(folder, "uncached", *overrides), 1e-6)


def test_a_stack_whose_groups_straddle_experts_is_mapped_rounded(folder, monkeypatch):
    sizes = {"hidden_size": 8, "moe_intermediate_size": 4, "head_dim": 8}
    model = reference("qwen3_moe", vocab_size=runs.VOCABULARY, **sizes)
    model.save_pretrained(folder / "odd", save_original_format=False)  # Stacks can be mapped.
    found = train(folder, "run", NF4, f"model.path={folder / 'odd'}")
    monkeypatch.undo()
    wanted = train(folder, "uncached", NF4, f"model.path={folder / 'odd'}")
    np.testing.assert_allclose(found, wanted, 1e-6)


def test_a_run_is_evaluated_from_the_cache(small, folder, monkeypatch):
    train(folder, "run", NF4)
    forbid_reading(monkeypatch)
    val = [f"data.val={folder / 'tokens.npy'}", "eval.tokens=64"]
    found = loading.load(str(folder / "run"), val).evaluate()
    monkeypatch.undo()
    assert found == pytest.approx(loading.load(str(small / "nf4"), val).evaluate(), 1e-6)


def test_the_digest_is_that_of_every_tensor_and_the_cache_is_private(folder):
    train(folder, "run", NF4, "train.stop_after=1")
    from transformers import AutoModelForCausalLM

    weights = AutoModelForCausalLM.from_pretrained(folder / "base").state_dict()
    each = {n: hashlib.sha256(w.numpy().tobytes()).hexdigest() for n, w in weights.items()}
    expected = hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()
    assert digest_of(folder / "run") == expected
    assert [path.stat().st_mode & 0o077 for path in (weight_cache.folder(), *cached())] == [0, 0]


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, _, *path = line.split(maxsplit=5)
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= tensor.data_ptr() < high:
            return Path(path[0]).parent.name if path else ""
    return None


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("overrides", [(), ("backend.name=fsdp2",), STREAMED, ("precision=bf16",)])
def test_frozen_weights_stay_in_their_files(overrides, folder):
    config = load_recipe(recipe(folder), [f"out={folder / 'run'}", *overrides])
    with builder.training(config) as run:
        homes = {shard.name: file_behind(shard.data) for shard in run.backend.weights()}
    for name, home in homes.items():
        is_as_saved = "experts" not in name and config.precision == "fp32"
        assert home == ("" if "lora_" in name else "base" if is_as_saved else "weights"), name


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_a_quantised_checkpoint_is_mapped_as_it_is(folder, monkeypatch):
    np.save(folder / "tokens.npy", np.load(folder / "tokens.npy") % 32)
    path = f"model.path={CHECKPOINTS / 'mxfp4'}"
    with builder.training(load_recipe(recipe(folder), [f"out={folder / 'open'}", path])) as run:
        packed = [shard.data for shard in run.backend.weights() if shard.data.dtype == torch.uint8]
        assert {file_behind(part) for part in packed} == {"mxfp4"}
    with monkeypatch.context() as patch:
        forbid_reading(patch)
        found = train(folder, "mapped", path)
    monkeypatch.setattr(costs, "LARGE", 1 << 60)
    np.testing.assert_allclose(found, train(folder, "copied", path), 1e-6)
    assert digest_of(folder / "mapped") == digest_of(folder / "copied")


def flip(path, at=-5):
    """Changes one byte, and sets the file's time back."""
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(at, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


DAMAGE = {
    "a flipped byte": lambda: flip(cached()[0]),
    "a truncation": lambda: os.truncate(cached()[0], 100),
    "a flipped digest": lambda: flip(next(weight_cache.folder().glob("*.digest")), -100),
    "a killed writer": lambda: cached()[0].rename(weight_cache.folder() / "left.partial"),
}


def test_a_damaged_cache_is_written_again(small, folder):
    train(folder, "first", NF4, "train.stop_after=1")
    whole = {path: path.read_bytes() for path in weight_cache.folder().iterdir()}
    for damage in DAMAGE.values():
        damage()
        with builder.training(load_recipe(folder / "first"), True):
            assert {path: path.read_bytes() for path in weight_cache.folder().iterdir()} == whole


@pytest.mark.parametrize("overrides", [(), (NF4,)])
def test_a_changed_base_never_passes(overrides, folder):
    train(folder, "run", *overrides, "train.stop_after=1")
    flip(folder / "base/model.safetensors")
    for _ in range(2):  # The second time, the changed base is in the cache too.
        with pytest.raises(UserError, match="no longer holds the weights"):
            train(folder, "run", *overrides, resume=True)


def test_another_seed_has_other_random_weights(small, folder):
    for seed in (0, 1):
        train(folder, str(seed), NF4, RANDOM, f"seed={seed}", "train.stop_after=1")
    assert digest_of(folder / "0") == digest_of(small / "random") != digest_of(folder / "1")


def test_a_run_stops_if_its_mapped_file_is_written_to(folder):
    with builder.training(load_recipe(recipe(folder), [f"out={folder / 'run'}"])) as run:
        with (folder / "base/model.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(bytes(4))
        with pytest.raises(UserError, match="was changed during the run"):
            loop.train(run)


def test_a_run_outlives_the_clearing_of_the_cache(small, folder):
    config = load_recipe(recipe(folder), [f"out={folder / 'run'}", "train.steps=2", NF4])
    with builder.training(config) as run:
        shutil.rmtree(folder / "cache")
        loop.train(run)
    np.testing.assert_allclose(runs.curve(folder / "run"), runs.curve(small / "nf4"), 1e-6)


def fill_the_disk(monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if os.fstat(descriptor).st_ino in (
            p.stat().st_ino for p in weight_cache.folder().iterdir()
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(weight_cache.os, "fsync", fsync)


@pytest.mark.parametrize("fault", ["full", "no folder"])
def test_a_run_goes_on_without_a_cache_if_it_fits(fault, small, folder, monkeypatch, caplog):
    if fault == "full":
        weight_cache.folder().mkdir(parents=True)
        fill_the_disk(monkeypatch)
    else:
        (folder / "cache").touch()
    np.testing.assert_allclose(train(folder, "run", NF4), runs.curve(small / "nf4"), 1e-6)
    assert "Going on without the cache" in caplog.text
    assert not [*folder.glob("cache/weights/*.safetensors"), *folder.glob("cache/*/*.partial")]
    monkeypatch.setattr(frozen, "_bytes", lambda _: 1 << 60)
    with pytest.raises(UserError, match=r"FSDP_TRAINER_CACHE.*do not fit in this host's memory"):
        train(folder, "larger", NF4)


def on_ranks(folder):
    costs.LARGE, writes, draft = 1, [], weight_cache.Draft
    weight_cache.Draft = lambda pieces: writes.append(1) or draft(pieces)
    for name, overrides in {"ddp": (), "streamed": STREAMED}.items():
        train(folder, name, NF4, *overrides)
    return len(writes)


@pytest.mark.slow
def test_ranks_share_one_cache(small, folder):
    """Two ranks do not divide the vocabulary, so one pads its rows."""
    assert run_ranks(on_ranks, 2, folder) == [1, 0]
    for name in ("ddp", "streamed"):
        np.testing.assert_allclose(runs.curve(folder / name), runs.curve(small / "nf4"), 1e-4)
        assert digest_of(folder / name) == digest_of(small / "nf4")
