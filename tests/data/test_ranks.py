"""A node reads once: the Hub's requests, mixtures, errors and stop requests on real ranks."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer.data import files, hub
from fsdp_trainer.errors import UserError
from tests import runs
from tests.data import mock_hub
from tests.data.helpers import cut, ids_of, jsonl, packed, sequences, shrink, training, write
from tests.ranks import run_ranks

BYTES = ["data.tokenizer=bytes", "model.vocab_size=256"]
SHORT = ["eval.every=2", "eval.tokens=100"]


def failure(work, *args, **options):
    with pytest.raises(UserError) as caught:
        work(*args, **options)
    return str(caught.value)


def from_hub(name, out, *words, **options):
    runs.train(f"mock/{name}", out, *BYTES, *SHORT, *words, **options)


def alone(folder):
    from huggingface_hub import constants, snapshot_download

    files.RETRY_SECONDS = [0] * 5
    for name in ("one", "flaky"):
        from_hub(name, folder / name)
    from_hub("moving", folder / "moving", "train.stop_after=2")
    hub._resolved.clear()
    from_hub("moving", folder / "moving", resume=True)
    newer = f"data.revision={mock_hub.COMMITS[1]}"
    found = {
        "newer": failure(from_hub, "moving", folder / "moving", newer, resume=True),
        "head": sequences(training("mock/moving"), steps=3),
        "missing": failure(training, "mock/missing"),
    }
    snapshot_download("mock/kept", repo_type="dataset")
    constants.HF_HUB_OFFLINE = True
    found["offline"] = failure(training, "mock/offline")
    found["offline url"] = failure(training, "hf://datasets/mock/offline/data/other.jsonl")
    return {**found, "kept": sequences(training("mock/kept"))}


def stall_and_stop(folder):
    """The reader hangs before the third batch, and only the last rank is asked to stop."""
    from fsdp_trainer.training.builder.start import training as starting
    from fsdp_trainer.training.loop.training import train

    config = fsdp_trainer.load_recipe(runs.tiny(folder / "ids.npy"), [f"out={folder / 'stall'}"])
    with starting(config) as run:
        read, calls = run.data.read, iter(range(9))
        run.data.read = lambda *shape: read(*shape) if next(calls) < 2 else threading.Event().wait()

        def ask():
            while run.progress.step < 2:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGUSR1)

        if run.world.rank == run.world.size - 1:
            threading.Thread(target=ask).start()
        return train(run).step


def together(folder):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        words = [*BYTES, "data.shuffle=false", "train.steps=50"]
        broken = failure(runs.train, folder / "broken.jsonl", folder / "broken", *words)
    stopped = stall_and_stop(folder)
    epochs = runs.train(folder / "ids.npy", folder / "epochs", "train.epochs=0.5").step
    return {"broken": broken, "stopped": stopped, "epochs": epochs}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Ranks are new processes, so the libraries take their endpoint from the environment."""
    with mock_hub.serving() as hub, pytest.MonkeyPatch.context() as patch:
        hub.folder = tmp_path_factory.mktemp("hub")
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(hub.folder / "home"))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


@pytest.fixture(scope="module")
def one(server):
    return run_ranks(alone, 1, server.folder, fresh=True)[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("node")


@pytest.fixture(scope="module")
def four(folder):
    runs.write_tokens(folder / "ids.npy", 481)
    write(folder / "broken.jsonl", jsonl(mock_hub.TEXTS[:90]) + "oops\n")
    return run_ranks(together, 4, folder)


def same_losses(folder, other):
    np.testing.assert_allclose(runs.curve(folder), runs.curve(other), 1e-5)
    scores = ([row["val_loss"] for row in runs.records(one, "eval")] for one in (folder, other))
    np.testing.assert_allclose(*scores, 1e-5)


@pytest.mark.slow
def test_four_ranks_make_no_more_requests_than_one(server, one):
    run_ranks(from_hub, 4, "four", server.folder / "four", fresh=True)
    assert 0 < server.requests["four"] <= server.requests["one"]
    same_losses(server.folder / "four", server.folder / "one")


def test_a_run_survives_429s_and_dropped_connections(server, one):
    assert server.failures[429] >= 2 and server.failures["dropped"]
    same_losses(server.folder / "flaky", server.folder / "one")


def test_a_run_keeps_the_commit_that_it_began_with(server, one):
    assert one["head"] == cut(packed(mock_hub.TEXTS[::-1]))[:3]
    same_losses(server.folder / "moving", server.folder / "one")
    assert fsdp_trainer.load_recipe(server.folder / "moving").data.revision == mock_hub.COMMITS[0]
    assert "data.revision" in one["newer"]


def test_offline_only_a_downloaded_data_set_is_read(server, one):
    assert one["kept"] == cut(packed(mock_hub.TEXTS[:300]))
    assert "HF_HUB_OFFLINE" in one["offline"] and "HF_HUB_OFFLINE" in one["offline url"]
    assert "tries" not in one["offline url"] and not server.requests["offline"]
    assert "cannot be opened" in one["missing"]


def test_every_rank_gets_the_reader_s_error_after_a_save(folder, four):
    assert all("broken.jsonl, line 91" in rank["broken"] for rank in four)
    assert runs.saved_steps(folder / "broken")


def test_any_rank_can_stop_a_run_whose_reader_hangs(folder, four):
    assert [rank["stopped"] for rank in four] == [2] * 4
    assert len(runs.saved_steps(folder / "stall")) == 1


def test_every_rank_learns_the_length_of_an_epoch(four):
    assert [rank["epochs"] for rank in four] == [3] * 4


@pytest.mark.parametrize(
    ("name", "stop"), [("other.jsonl?download=true", 400), ("train-0.parquet", 150)]
)
def test_files_over_http(name, stop):
    with mock_hub.serving() as hub:
        url = f"{hub.url}/datasets/mock/flaky/resolve/main/data/"
        assert ids_of(url + name) == packed(mock_hub.TEXTS[:stop])
        assert hub.failures
        assert "cannot be read: the server answered 404" in failure(ids_of, url + "none.jsonl")


def mixed(folder, out, *words):
    recipe = runs.tiny(None)
    recipe["data"] = {
        "seq_len": 16,
        "holdout": 0.1,
        "mix": {
            "long": {"path": str(folder / "long.jsonl"), "weight": 80},
            "short": {"path": str(folder / "short.jsonl"), "weight": 20},
        },
    }
    words = [*BYTES, *SHORT, "eval.every=4", "train.steps=8", f"out={folder / out}", *words]
    fsdp_trainer.train(recipe, words, resume=True)


@pytest.fixture
def long_and_short(tmp_path):
    rng = np.random.default_rng(0)
    for name, letters, size in (("long", "abcdef", 2000), ("short", "UVWXYZ", 12)):
        texts = ["".join(rng.choice(list(letters), size)) for _ in range(40)]
        write(tmp_path / f"{name}.jsonl", jsonl(texts))
    mixed(tmp_path, "whole")
    return tmp_path


def test_a_mixture_of_long_and_short_documents_holds_its_shares(long_and_short):
    last = runs.records(long_and_short / "whole")[-1]
    assert last["tokens/long"] / last["tokens"] == pytest.approx(0.8, abs=0.02)
    mix = fsdp_trainer.load_recipe(long_and_short / "whole").data.mix
    ids = training(mix=mix, seq_len=16, shuffle=True).read(200, 16).inputs
    assert (ids >= ord("a")).float().mean() == pytest.approx(0.8, abs=0.02)


@pytest.mark.slow
def test_a_mixture_resumes_from_2_ranks_on_3(long_and_short):
    run_ranks(mixed, 2, long_and_short, "resumed", "train.stop_after=3")
    run_ranks(mixed, 3, long_and_short, "resumed")
    same_losses(long_and_short / "resumed", long_and_short / "whole")
