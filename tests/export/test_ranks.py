"""Sampling with a key-value cache from sharded weights."""

import numpy as np
import pytest

from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.training.loop import callbacks
from tests.export.helpers import IDS, save, train
from tests.ranks import run_ranks

LAYOUTS = {
    "ddp": {"backend.name": "ddp"},
    "fsdp2": {"backend.name": "fsdp2", "recompute": "full"},
    "zero3": {"backend.name": "zero3", "recompute": "full"},
}


def _samples(home):
    def sample(backend, *args, **options):
        cached = original(backend, *args, **options)
        backend.model.kv_cached_decoding = lambda: LanguageModel.kv_cached_decoding(backend.model)
        texts.append((cached, original(backend, *args, **options)))
        del backend.model.kv_cached_decoding
        return cached

    texts, original, callbacks.sample = [], callbacks.sample, sample
    showing = {"eval.every": 1, "eval.prompt": "w5 w6", "eval.sample_tokens": 6}
    recipe = {"data.val": str(home / "val.npy"), "train.steps": 2, "train.global_batch": 2}
    for name, layout in LAYOUTS.items():
        train(home, {**showing, **recipe, **layout, "optim.name": "sgd"}, name)
    return texts


@pytest.mark.slow
def test_cached_samples_on_two_ranks_equal_uncached_ones(tmp_path):
    save(tmp_path / "base")
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "val.npy", IDS)
    texts, on_other_rank = run_ranks(_samples, 2, tmp_path, timeout=120)
    assert texts == on_other_rank == texts[:2] * len(LAYOUTS)
    assert all(cached and cached == uncached for cached, uncached in texts)
