"""Nodes that share nothing but the bucket."""

import contextlib
import json
import os
import re
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from tests import runs
from tests.ranks import free_port
from tests.storage.launches import Launch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lost", [False, True])
def test_no_checkpoint_counts_while_one_rank_s_file_is_missing(gate, bucket, data, tmp_path, lost):
    a, b, c, log = (tmp_path / name for name in ("a", "b", "c", "log"))
    settings = ("backend.name=fsdp2", "checkpoint.every=2", "checkpoint.keep=1")
    gate.refuse("PUT", "step-00000004/weights-00001")
    failed = Launch(log, [a, b], data, f"out={bucket}", *settings).finish(status=2)
    assert "step 4 is kept in" in failed.said() and "Traceback" not in failed.said()
    assert bucket.steps() == [2]
    for rank, cache in enumerate((a, b)):
        assert {path.stem[-1] for path in cache.rglob("*.safetensors")} == {str(rank)}

    gate.open()
    # The nodes come back in another order, or one does not.
    again = Launch(log, [c if lost else b, a], data, f"out={bucket}", *settings).finish()
    assert f"Resuming after step {2 if lost else 4}, from {bucket}" in again.said()
    assert bucket.steps()[-1] == 4
    if lost:  # Each node downloaded its own part alone.
        assert {path.stem[-1] for path in c.rglob("*.safetensors")} <= {"0"}
    whole = runs.train(data, tmp_path / "whole").out
    np.testing.assert_allclose(bucket.curve(), runs.curve(whole), 1e-4)


@contextlib.contextmanager
def _node(home, port, hosts, words):
    """A torchrun with a home, a working folder, a cache and temporary files of its own."""
    home.mkdir()
    timing = "last_call_timeout=20,keep_alive_interval=1,keep_alive_max_attempt=10"
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"),
        *("--local-addr=127.0.0.1", f"--rdzv-conf={timing},is_host={hosts:d}"),
    ]
    environment = os.environ | {"HOME": str(home), "TMPDIR": str(home)}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    del environment["FSDP_TRAINER_CACHE"]
    with (home / "log").open("w") as log:
        launcher = psutil.Popen(
            [*torchrun, "-m", "fsdp_trainer", *words],
            cwd=home,
            env=environment,
            stdout=log,
            stderr=log,
        )
    try:
        yield launcher
    finally:
        _lose(launcher)


def _lose(launcher):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [launcher, *launcher.children(recursive=True)]:
            process.send_signal(signal.SIGKILL)


def test_one_of_two_launchers_is_lost_and_the_other_carries_on(gate, bucket, data, tmp_path):
    out, source = bucket / "run", (bucket / "tokens.npy").put(data)
    settings = ["train.steps=40", "checkpoint.every=5", "backend.name=fsdp2", "device=cpu"]
    recipe = (bucket / "recipe.yaml").write(json.dumps(runs.tiny(source)).encode())
    words, port = ["train", str(recipe), f"out={out}", *settings, "--resume"], free_port()
    lost, kept = tmp_path / "lost", tmp_path / "kept"

    def lose_it_in_an_upload(method, path):
        if method == "PUT" and "step-00000015/weights-00000" in path:
            gate.open()
            _lose(first)
            return 500
        return None

    gate.rule = lose_it_in_an_upload
    # torchrun orders nodes by process id, so the lost one is rank 0, and has the metrics.
    with _node(lost, port, False, words) as first, _node(kept, port, True, words) as second:
        deadline = time.monotonic() + 600
        while second.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)
        said = (kept / "log").read_text()
        assert (first.poll(), second.poll()) == (-signal.SIGKILL, 0), said
    assert "on 2 x cpu" in (lost / "log").read_text() and "on 1 x cpu" in said
    assert re.findall(r"Resuming after step (\d+), from s3://", said) == ["10"]
    assert out.steps() == [30, 35, 40]
    whole = runs.train(data, tmp_path / "whole", "train.steps=40").out
    np.testing.assert_allclose(out.curve(), runs.curve(whole), 1e-4)
