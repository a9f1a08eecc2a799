"""DPO beside TRL's DPOTrainer, on a cut SmolLM2. Each case has a fresh process."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import ROOT, save_table
from fsdp_trainer.runtime import hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, BATCH = 1024, 4
# The medians of lognormal lengths, in tokens, with the deviations of their logarithms.
PROMPT, ANSWER = (80, 0.9), (200, 0.8)
STORED = {"precompute_ref_log_probs": True}  # A second model does the same work in more memory.
# Each case's overrides, and for TRL its further arguments.
CASES = {
    "ours": ([], None),
    "ours, recomputing": (["recompute=full"], None),
    "TRL": ([], STORED),
    "TRL, recomputing": (["recompute=full"], STORED),
    "TRL, 2 pairs a pass": (["train.micro_batch=2"], STORED),
}


def write_model(folder, layers):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cut = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers, dtype=torch.float32)
    cut.save_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder / "model")
    return tokenizer


def write_pairs(folder, tokenizer, count):
    """Cuts passages from Python's manual, and returns the mean tokens of a prompt and an answer."""
    from pydoc_data.topics import topics

    words = " ".join(topics[name] for name in sorted(topics)).split()
    ids, draw = tokenizer.encode(" ".join(words), verbose=False), random.Random(0)

    def turn(role, length):
        start = draw.randrange(len(ids) - length)
        return [{"role": role, "content": tokenizer.decode(ids[start : start + length]).strip()}]

    lengths = []
    while len(lengths) < count:
        kinds = (PROMPT, ANSWER, ANSWER)
        drawn = [round(median * draw.lognormvariate(0, spread)) for median, spread in kinds]
        if drawn[0] + max(drawn[1:]) < LENGTH - 64:  # The template takes some.
            lengths.append(drawn)
    with (folder / "pairs.jsonl").open("w") as file:
        for prompt, chosen, rejected in lengths:
            answers = {"chosen": turn("assistant", chosen), "rejected": turn("assistant", rejected)}
            print(json.dumps({"prompt": turn("user", prompt), **answers}), file=file)
    return sum(one[0] for one in lengths) / count, sum(sum(one[1:]) for one in lengths) / count / 2


def measure(name, folder, steps):
    """Runs one case in this process. The clock starts when its libraries have been imported."""
    import psutil
    from transformers import LlamaForCausalLM  # noqa: F401

    overrides, arguments = CASES[name]
    out = folder / f"run{list(CASES).index(name)}"
    recipe = {
        "out": str(out),
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
        "objective": {"kind": "dpo"},
        "model": {"kind": "hf", "path": str(folder / "model")},
        "data": {"train": str(folder / "pairs.jsonl"), "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": steps, "global_batch": BATCH, "micro_batch": 1},
        "optim": {"lr": 1e-6, "schedule": "constant"},
        "log": {"every": 1, "block_norms": False},
    }
    config = load_recipe(recipe, overrides)
    if arguments is None:
        from fsdp_trainer.training import builder, loop
    else:
        from benchmarks.references import trl
    idle, start = psutil.Process().memory_info().rss, time.perf_counter()
    if arguments is None:
        with builder.training(config) as run:
            run.final_save = False
            loop.train(run)
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        log = [row for row in rows if row["kind"] == "train"]
    else:
        log = trl.train_on_pairs(config, **arguments)
    seconds, peak = time.perf_counter() - start, hardware.peak_memory(hardware.CPU)["resident"]
    assert len(log) == steps
    return {"seconds": seconds, "idle": idle, "peak": peak, "grad_norm": log[0]["grad_norm"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of SmolLM2's 30")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--out", default=Path(__file__).parent / "results/dpo.json")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        result = measure(args.cases[0], args.inside, args.steps)
        (args.inside / "result.json").write_text(json.dumps(result))
        return
    pairs, results = args.steps * BATCH, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prompt, answer = write_pairs(folder, write_model(folder, args.layers), pairs)
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["OMP_NUM_THREADS"] = str(hardware.count_cores())
        for name in args.cases:
            options = ["--inside", scratch, "--steps", str(args.steps), "--cases", name]
            command = [sys.executable, "-m", "benchmarks.dpo", *options]
            subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.DEVNULL)
            results[name] = json.loads((folder / "result.json").read_text())
            print(name, results[name], flush=True)
    theirs = [one for name, one in results.items() if CASES[name][1] is not None]
    best = min(theirs or results.values(), key=lambda one: one["seconds"])
    save_table(
        args.out,
        title="DPO beside TRL",
        method=(
            f"SmolLM2-135M-Instruct cut to {args.layers} blocks takes {args.steps} AdamW steps of "
            f"{BATCH} pairs in fp32, uncompiled, one pair a pass. Lengths are lognormal: prompts "
            f"average {prompt:.0f} tokens and answers {answer:.0f}. One run each is timed, with "
            "loading, tokenising and the reference. TRL precomputes the reference's scores and "
            "uses fused AdamW. On a CPU its head also scores prompts and padding, and the cut "
            "enlarges the head's share. Ratios are to TRL's fastest case."
        ),
        columns=["Case", "Pairs/s", "Ratio", "Peak GiB", "Ratio", "Less idle", "First gradient"],
        rows=[
            [
                name,
                f"{pairs / one['seconds']:.3f}",
                f"{best['seconds'] / one['seconds']:.2f}×",
                f"{one['peak'] / 2**30:.2f}",
                f"{one['peak'] / best['peak']:.0%}",
                f"{(one['peak'] - one['idle']) / (best['peak'] - best['idle']):.0%}",
                one["grad_norm"],
            ]
            for name, one in results.items()
        ],
        data=results,
    )


if __name__ == "__main__":
    main()
