"""Both launchers and the scripts in launch/, as real processes that meet on loopback."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.load import load_recipe
from tests.config.test_deepspeed import USUAL
from tests.grids import grid
from tests.ranks import free_port, run_ranks

ROOT = Path(__file__).resolve().parents[2]
LAUNCH = ROOT / "launch"
# SGD shows a wrongly scaled gradient, and 4 ranks do not divide 10 sequences.
RECIPE = """\
precision: fp32
device: cpu
model: {vocab_size: 67, d_model: 32, n_layers: 2, n_heads: 2}
data: {train: tokens.npy, seq_len: 16}
train: {steps: 4, global_batch: 10, micro_batch: 2}
optim: {name: sgd, lr: 0.3, clip: 0.5, warmup: 2, schedule: linear}
log: {every: 1}
eval: {every: 0}
"""
FAKE_SLURM = {
    "scontrol": "printf '127.0.0.1\\nother\\n'",
    "srun": """while [[ $1 == --* ]]; do shift 2; done
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch") / "mes données"
    folder.mkdir()
    np.save(folder / "tokens.npy", np.random.default_rng(0).zipf(1.5, 2000) % 67)
    (folder / "tiny.yaml").write_text(RECIPE)
    return folder


def curve(run):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [[r["step"], r["loss"], r["grad_norm"]] for r in records if r["kind"] == "train"]


@pytest.fixture(scope="module")
def expected(folder):
    overrides = [f"data.train={folder / 'tokens.npy'}", f"out={folder / 'alone'}"]
    fsdp_trainer.train(folder / "tiny.yaml", overrides)
    steps = curve(folder / "alone")
    assert len(steps) == 4
    assert max(norm for _, _, norm in steps) > 0.5, "clipping must bite"
    return steps


def launch(folder, *command, status=0, **variables):
    """The command's output, once it has ended with `status`."""
    usual = {"PYTHON": sys.executable, "PYTHONPATH": ROOT, "RANKS": 2, "MASTER_PORT": free_port()}
    env = os.environ | {name: str(value) for name, value in (usual | variables).items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(list(map(str, command)), cwd=folder, env=env, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=400)
        except BaseException:
            for started in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    started.kill()
            raise
    assert process.returncode == status, output
    return output


def train_in(folder, words):
    os.chdir(folder)
    return main(["train", *words])


def backend_of(run):
    return load_recipe(run).backend


@pytest.mark.slow
def test_torchrun_with_fsdp_carries_on_a_run(folder, expected):
    run = folder / "fsdp run"
    start = ["data.train=tokens.npy", f"out={run}", "train.stop_after=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fsdp_trainer.train("tiny.yaml", start)
    launch(
        folder, LAUNCH / "torchrun.sh", "tiny.yaml", f"out={run}", "--fsdp", "full_shard offload"
    )
    assert (backend_of(run).name, backend_of(run).offload) == ("fsdp2", "all")
    np.testing.assert_allclose(curve(run), expected, rtol=1e-4)


@pytest.mark.parametrize("script", grid([None, "deepspeed.sh"], [None]))
def test_deepspeed_with_a_json_file(folder, expected, script):
    # The shipped file, with what people usually add, so that those entries meet the real engine.
    run, file = folder / f"zero run {script}", folder / "ds.json"
    content = USUAL | json.loads((ROOT / "ds_configs/zero3_offload.json").read_text())
    content["optimizer"] = {"type": "SGD", "params": {"lr": 0.3, "momentum": "auto"}}
    content["zero_optimization"] = USUAL["zero_optimization"] | content["zero_optimization"]
    file.write_text(json.dumps(content))
    words = ["tiny.yaml", f"out={run}", "--deepspeed", str(file)]
    if script:
        launch(folder, LAUNCH / script, *words)
    else:
        assert run_ranks(train_in, 2, folder, words) == [0, 0]
    assert (backend_of(run).name, backend_of(run).offload) == ("zero3", "all")
    np.testing.assert_allclose(curve(run), expected, rtol=1e-4)


@pytest.mark.slow
def test_two_nodes_of_two_ranks_through_the_slurm_script(folder, expected, tmp_path):
    for name, body in FAKE_SLURM.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "n[0-1]"}
    job |= {"SLURM_SUBMIT_DIR": ROOT, "PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_ADDR": ""}
    launch(folder, LAUNCH / "slurm.sh", "tiny.yaml", "--fsdp", "hybrid_shard", **job)
    run = folder / "runs/slurm-7"
    assert backend_of(run).shard_size in ("node", 2)
    np.testing.assert_allclose(curve(run), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        pytest.param("data.train=absent.npy", "absent.npy", marks=pytest.mark.slow),
    ],
    ids=["before the ranks meet", "after"],
)
def test_mistake_is_shown_once(mistake, said, folder):
    output = launch(folder, LAUNCH / "torchrun.sh", "tiny.yaml", mistake, status=2)
    errors = [line for line in output.splitlines() if line.startswith("error")]
    assert len(errors) == 1, output
    assert said in errors[0]
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("script", "variables", "said"),
    [
        ("torchrun.sh", {"NODES": 2, "NODE_RANK": "", "SLURM_NODEID": ""}, "set NODE_RANK"),
        ("torchrun.sh", {"RESTARTS": 1}, "needs out=FOLDER"),
        ("deepspeed.sh", {"NODES": 2}, "use launch/torchrun.sh"),
    ],
)
def test_scripts_refuse_what_cannot_work(script, variables, said, folder):
    assert said in launch(folder, LAUNCH / script, "tiny.yaml", status=2, **variables)


def test_deepspeed_script_passes_a_signal_to_the_ranks_and_waits(folder, tmp_path):
    # Stands in for the launcher, its child and a rank, so that no training is needed.
    (tmp_path / "tree.py").write_text("""
import os, signal, subprocess, sys, time
if (depth := int(sys.argv[1])) < 2:
    sys.exit(subprocess.call([sys.executable, __file__, str(depth + 1), sys.argv[2]]))
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("saved"), sys.exit(0)))
os.kill(int(sys.argv[2]), signal.SIGUSR1)
time.sleep(60)
""")
    python = tmp_path / "python"
    python.write_text(f"""#!/usr/bin/env bash
[[ $1 == -m ]] && set -- "{tmp_path}/tree.py" 0 $PPID
exec "{sys.executable}" "$@"
""")
    python.chmod(0o755)
    assert "saved" in launch(folder, LAUNCH / "deepspeed.sh", "tiny.yaml", PYTHON=python)
