"""Runs with chosen numbers, for testing what is worked out from them."""

from fsdp_trainer.bench.results import Measured
from fsdp_trainer.bench.suite import Case

GIB = 1 << 30
TINY = {
    "precision": "fp32",
    "model.vocab_size": 64,
    "model.d_model": 16,
    "model.n_layers": 2,
    "model.n_heads": 2,
    "data.seq_len": 25,
    "train.global_batch": 4,
}
"""100 tokens a step."""


def made_run(seconds, *, loss=4.0, peak=2 * GIB, micro=None, ceiling=1e5):
    steps = [{"seconds": one, "loss": loss} for one in seconds]
    for step, parts in zip(steps, micro or (), strict=False):
        step["micro_seconds"] = parts
    return {
        "status": "ok",
        "device": "a processor",
        "threads": 1,
        "params": 10,
        "flops_per_token": 1000,
        "ceiling": ceiling,
        "save_seconds": None,
        "steps": steps,
        "memory": [{"idle": GIB, "resident": peak}],
        "commit": "abc",
    }


def entry(*runs, **fields):
    case = Case(**fields | {"set": TINY | fields.get("set", {})})
    return {"spec": case.model_dump(), "config": case.config().model_dump(), "runs": list(runs)}


def case(*runs, name="g/ours", **fields):
    return Measured(name, entry(*runs, **fields))
