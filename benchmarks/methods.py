"""Measures a small GPT's validation loss under backprop, ZBP and Muon, by tokens and time."""

import argparse
import json
import math
import tempfile
from pathlib import Path

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table

ROOT = Path(__file__).resolve().parents[1]
RATES = (3e-3, 1e-2, 3e-2)
WIDTH, LAYERS, LENGTH, ROWS = 64, 2, 64, 8
ZBP = {
    "ZBP, n = 64": ["gradient.n_probes=64"],
    "ZBP, n = 16": ["gradient.n_probes=16"],
    "ZBP, n = 4": ["gradient.n_probes=4"],
    "ZBP's control, estimate = 0": ["gradient.zero_estimate=true"],
}


def curve(steps, lr, *overrides):
    every = max(1, steps // 10)
    recipe = {
        "device": "cpu",
        "precision": "fp32",
        "compile": False,
        "model": {"kind": "gpt", "d_model": WIDTH, "n_layers": LAYERS, "n_heads": 4},
        "data": {"train": "pydoc", "tokenizer": "bytes", "holdout": 0.05, "seq_len": LENGTH},
        "train": {"steps": steps, "global_batch": ROWS, "micro_batch": ROWS},
        "optim": {"lr": lr, "warmup": 0.1},
        "eval": {"every": every, "tokens": 16 * ROWS * LENGTH},
        "checkpoint": {"every": 0},
        "log": {"every": every},
        "gradient": {"probe_chunk": 1},  # The fastest on a CPU, whose cache it fits.
    }
    with tempfile.TemporaryDirectory() as folder:
        result = fsdp_trainer.train(recipe | {"out": f"{folder}/run"}, overrides)
        lines = Path(result.out, "metrics.jsonl").read_text().splitlines()
    points, seconds, tokens = [], 0.0, 0
    for record in map(json.loads, lines):
        # Summed over steps, because the run's own clock also counts evaluations.
        if record["kind"] == "train":
            seconds += (record["tokens"] - tokens) / record["tok_per_s"]
            tokens = record["tokens"]
        elif record["kind"] == "eval":
            loss = math.inf if record["val_loss"] is None else record["val_loss"]
            points.append({"tokens": record["tokens"], "seconds": seconds, "val_loss": loss})
    return {"lr": lr, "points": points}


def final_loss(run):
    return run["points"][-1]["val_loss"]


def finding(runs):
    adamw, muon, *probed, control = runs.values()
    names = [name.removeprefix("ZBP, ") for name in ZBP]

    def beats(other):
        pairs = zip(names, probed, strict=False)
        better = [name for name, run in pairs if final_loss(run) < final_loss(other)]
        return f"at {', '.join(better)}" if better else "at none of these n"

    costs = [run["points"][-1]["seconds"] / adamw["points"][-1]["seconds"] for run in probed]
    gap = final_loss(muon) - final_loss(adamw)
    return (
        f"ZBP ends below backpropagation {beats(adamw)}, and below its own control "
        f"{beats(control)}; it takes {min(costs):.0f} to {max(costs):.0f} times as long as "
        f"backpropagation. Muon ends {abs(gap):.3f} {'below' if gap < 0 else 'above'} AdamW."
    )


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        style = ":" if "control" in name else "--" if name.startswith("ZBP") else "-"
        losses = [point["val_loss"] for point in run["points"]]
        by_tokens.plot([p["tokens"] / 1000 for p in run["points"]], losses, style, label=name)
        by_time.plot([p["seconds"] for p in run["points"]], losses, style)
    by_tokens.set(xlabel="Thousands of tokens", ylabel="Validation loss, nats a byte")
    by_time.set(xlabel="Seconds of training on a CPU", xscale="log")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two steps, to try the script")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/methods.json")
    parser.add_argument("--plot", type=Path, help="docs/img/methods.png; with --quick, by --out")
    args = parser.parse_args()
    steps, rates = (2, RATES[:1]) if args.quick else (args.steps, RATES)
    picture = args.out.with_suffix(".png") if args.quick else ROOT / "docs/img/methods.png"

    curve(2, rates[0])  # So that no curve pays for the process's first step.
    sweeps = {
        name: [curve(steps, lr, f"optim.name={name.lower()}") for lr in rates]
        for name in ("AdamW", "Muon")
    }
    runs = {f"Backpropagation, {name}": min(s, key=final_loss) for name, s in sweeps.items()}
    lr = runs["Backpropagation, AdamW"]["lr"]
    for name, overrides in ZBP.items():
        runs[name] = curve(steps, lr, "gradient.mode=zbp", *overrides)

    columns = ["Method", "Learning rate", "Final validation loss", "Seconds"]
    rows = [
        [name, f"{run['lr']:g}", f"{final_loss(run):.3f}", f"{run['points'][-1]['seconds']:.1f}"]
        for name, run in runs.items()
    ]
    for row in (columns, *rows):
        print(f"{row[0]:<30}" + "".join(f"{cell:>24}" for cell in row[1:]))
    print(finding(runs))
    save_table(
        args.out,
        title="Backpropagation, ZBP and Muon",
        method=(
            f"One seed. A byte-level GPT "
            f"(width {WIDTH}, {LAYERS} blocks, fp32) takes {steps} steps of {ROWS} x {LENGTH} "
            f"tokens of Python's documentation. AdamW and Muon each get their best learning rate "
            f"of {', '.join(f'{rate:g}' for rate in rates)}, by the same validation loss; ZBP uses "
            f"AdamW at that rate, untuned. Seconds leave out evaluation. {finding(runs)}"
        ),
        columns=columns,
        rows=rows,
        data={"runs": runs, "sweeps": sweeps},
    )
    plot(runs, args.plot or picture)


if __name__ == "__main__":
    main()
