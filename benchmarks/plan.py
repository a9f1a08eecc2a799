"""Holds `plan` against what was measured, and fills the tables of predictions in the docs.

python benchmarks/plan.py speed       trains on this CPU, which must be idle, for under 3 minutes
python benchmarks/plan.py published   torchtitan's rates on H100s
python benchmarks/plan.py memory      trains six models of 100M parameters or more, for 3 minutes
python benchmarks/plan.py settings    what fits 16 GB cards; it takes minutes
python benchmarks/plan.py large       8B to 30B models on one card, for docs/large-models.md
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import median

from fsdp_trainer.bench.results import measured, read_results
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.load import load_recipe
from fsdp_trainer.planner.answers import choose_target, plan
from fsdp_trainer.planner.usage import GIB, Target, gib
from fsdp_trainer.reporting.document import Table, print_table
from fsdp_trainer.runtime.cards import CARDS

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PAGE = ROOT / "benchmarks" / "results", ROOT / "docs" / "memory.md"

SMALL_GPT = os.path.relpath(ROOT / "benchmarks" / "small_gpt.yaml")
WIDE = (
    f"{SMALL_GPT} model.d_model=768 model.n_heads=12 model.n_layers=2 model.vocab_size=8192 "
    "data.seq_len=512 train.global_batch=2 train.micro_batch=2 train.steps=6"
)
CPU_RUNS = {
    "gpt 0.6M": (1, f"{SMALL_GPT} train.steps=20"),
    "gpt 20M": (1, WIDE),
    "gpt 20M, compiled": (1, f"{WIDE} compile=true"),
    "gpt 20M, bf16_pure, adafactor, recomputed": (
        1,
        f"{WIDE} precision=bf16_pure optim.name=adafactor recompute=full",
    ),
    "gpt 20M, fsdp2 on 2 ranks": (2, f"{WIDE} backend.name=fsdp2"),
    "fractus-tiny": (1, "fractus-tiny train.steps=20"),
    "ternary-tiny": (
        1,
        "ternary-tiny train.steps=20 train.length_growth=false optim.unfreeze_stages=1",
    ),
}
SHORT = {"compile": False, "data.seq_len": 128, "train.global_batch": 2, "train.micro_batch": 1}
LEAN = {"precision": "bf16_pure", "optim.name": "adafactor", "recompute": "full"}
ON_TWO = {"precision": "fp32", "train.global_batch": 4}
ONE_BLOCK = {
    "model.pretrained": False,
    "model.config": {"num_hidden_layers": 1, "vocab_size": 8192},
}
ONE_BLOCK |= {"backend.offload": "none", "backend.resident_blocks": 0}
PEAKS = {
    "gpt-fp32-adamw": {"recipe": "gpt-124m", "set": {"precision": "fp32"}},
    "gpt-bf16_pure-adafactor": {"recipe": "gpt-124m", "set": LEAN},
    "gpt-fsdp2": {"recipe": "gpt-124m", "ranks": 2, "set": ON_TWO | {"backend.name": "fsdp2"}},
    "gpt-zero3": {"recipe": "gpt-124m", "ranks": 2, "set": ON_TWO | {"backend.name": "zero3"}},
    "qwen3-qlora": {"recipe": "qwen3-8b-qlora", "set": ONE_BLOCK},
    "qwen3-moe-qlora": {"recipe": "qwen3-30b-a3b-qlora", "set": ONE_BLOCK},
}
LLAMA_8B = {"vocab_size": 128256, "d_model": 4096, "n_layers": 32, "n_heads": 32}
LLAMA_8B |= {"n_kv_heads": 8, "d_ff": 14336, "tie_embeddings": False}
PUBLISHED = {
    "bf16": (5762, {"precision": "bf16", "compile": False}),
    "bf16, compiled": (6667, {"precision": "bf16", "compile": True}),
    "fp8, compiled": (8532, {"precision": "fp8", "compile": True}),
}
QWEN3_14B = {"hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40}
QWEN3_14B |= {"intermediate_size": 17408}
LARGE = (
    ("8B", "rtx4080", "qwen3-8b-cpt"),
    ("8B", "rtx4080", "qwen3-8b-cpt train.global_batch=64"),
    ("8B", "rtx4080", "qwen3-8b-cpt optim.clip=0"),
    ("8B", "rtx5060ti", "qwen3-8b-cpt"),
    ("8B", "rtx4080", "qwen3-8b-qlora compile=true"),
    ("14B", "rtx4080", "qwen3-8b-cpt train.micro_batch=4"),
    ("14B", "rtx4080", "qwen3-8b-cpt optim.clip=0 train.global_batch=8"),
    ("14B", "rtx4080", "qwen3-8b-qlora compile=true"),
    ("20B", "rtx4080", "gpt-oss-20b-lora compile=true"),
    ("30B", "rtx4080", "qwen3-30b-a3b-qlora compile=true"),
)
FITTED = (
    "gpt-1b",
    "gpt-1b precision=bf16_pure",
    "gpt-1b-fast",
    "qwen3-1.7b-cpt",
    "qwen3-1.7b-cpt optim.name=adamw precision=bf16",
    "qwen3-1.7b-sft",
    "qwen3-1.7b-dora",
    "fractus-1b",
)
_TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end -->)", re.DOTALL)


def error(predicted: float, real: float) -> str:
    return f"{predicted / real - 1:+.0%}"


def report(path: Path, title: str, method: str, columns: tuple[str, ...], rows: list) -> None:
    print_table(Table(columns, rows))
    save_table(path, title=title, method=method, columns=columns, rows=rows)


def trained_rate(ranks: int, words: list[str]) -> float:
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1"
    python = [sys.executable, *launcher.split()] if ranks > 1 else [sys.executable]
    command = [*python, "-m", "fsdp_trainer", "train"]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*command, *words, f"out={out}"], check=True, stdout=subprocess.DEVNULL)
        records = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        return median([record["tok_per_s"] for record in records if "tok_per_s" in record][2:])


def speed(folder: Path, only: list[str]) -> None:
    rows = []
    for name in only or CPU_RUNS:
        ranks, run = CPU_RUNS[name]
        recipe, *overrides = run.split()
        overrides += ["device=cpu", "eval.every=0", "log.every=1"]
        predicted = plan(load_recipe(recipe, overrides), Target(ranks))["tok_per_s"]
        real = trained_rate(ranks, [recipe, *overrides])
        rows.append([name, f"{real:,.0f}", f"{predicted:,.0f}", error(predicted, real)])
        print(*rows[-1], sep="  ", flush=True)
    method = "Measured is the median tok/s of a short run's steps, less the first two."
    columns = ("Run", "Measured", "Predicted", "Error")
    report(
        folder / "plan_speed.json", "Predicted and measured speed on a CPU", method, columns, rows
    )


def published(folder: Path, only: list[str]) -> None:
    import_module("titan_step")
    theirs = Target(8, replace(CARDS["h100"], half_flops=800e12, bandwidth=2.4e12))
    run = {"data.seq_len": 8192, "train.global_batch": 16, "train.micro_batch": 2}
    run |= {"backend.name": "fsdp2", "eval.every": 0}
    models = (
        {"model": LLAMA_8B | {"kind": "titan"}},
        {"model": LLAMA_8B, "recompute": "selective"},
    )
    rows = []
    for name in only or PUBLISHED:
        real, settings = PUBLISHED[name]
        rows.append([name, f"{real:,}"])
        for model in models:
            rate = plan(load_recipe(model, run | settings), theirs)["tok_per_s"] / 8
            rows[-1].append(f"{rate:,.0f} ({error(rate, real)})")
    method = (
        "tok/s on each of 8 H100s for Llama 3.1 8B at length 8,192 under FSDP2. Their cards run at "
        "500 W, so plan is given 800 TFLOP/s and 2.4 TB/s. Their step is benchmarks/titan_step.py; "
        "ours is the gpt kind with recompute=selective, which does less work."
    )
    columns = ("Settings", "Published", "Predicted for their step", "Predicted for ours")
    title = "Predicted speed and torchtitan's published rates"
    report(folder / "plan_published.json", title, method, columns, rows)


def memory(folder: Path, only: list[str]) -> None:
    cases = {name: PEAKS[name] for name in only or PEAKS}
    suite = {"title": "Peaks", "method": "", "defaults": {"steps": 1, "set": SHORT}}
    with tempfile.TemporaryDirectory() as out:
        path = Path(out, "peaks.yaml")
        path.write_text(json.dumps(suite | {"groups": cases}))
        command = [sys.executable, "-m", "fsdp_trainer", "bench", path, "--out", out]
        environment = os.environ | {"FSDP_TRAINER_CACHE": out}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        runs = measured(read_results(path.with_suffix(".json")))
    rows = []
    for name, run in runs.items():
        config = load_recipe(run.config | {"device": "cuda" if run.on_gpu else "cpu"})
        predicted = plan(config, choose_target(config, run.case.ranks))["device_peak_bytes"]
        real, size = run.peak_less_idle, f"{run.runs[0]['params'] / 1e6:,.0f}M"
        rows.append(
            [name.partition("/")[0], size, gib(real), gib(predicted), error(predicted, real)]
        )
    method = (
        "Two steps of two micro-batches of 128 tokens, uncompiled, from random weights. On a CPU, "
        "measured is the fullest rank's peak resident memory less its idle process; on a GPU, the "
        "allocator's reserved peak."
    )
    columns = ("Run", "Parameters", "Measured", "Predicted", "Error")
    report(folder / "plan_memory.json", "Predicted and measured memory", method, columns, rows)


def settings(folder: Path, only: list[str]) -> None:
    """Rows of other recipes than those named stay as they are."""
    columns = ["Recipe", "Cards", "Settings that fit", "Device peak", "Host peak", "tok/s", "MFU"]
    kept = _TABLE.findall(PAGE.read_text())[0].splitlines()
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns))]
    for run in FITTED:
        if only and run not in only:
            lines += [line for line in kept if line.startswith(f"| `{run}` |")]
            continue
        for cards in (1, 4):
            recipe, *overrides = run.split()
            # Evaluation is far from the peak, and takes time to trace.
            config = load_recipe(recipe, [*overrides, "eval.every=0"])
            rows = max(config.train.global_batch, 2 * cards)  # Or cards would stand idle.
            config = config.changed({"train.global_batch": rows})
            answer = plan(config, Target(cards, CARDS["rtx4080"]), 16 * GIB)
            found = f"`{' '.join(answer['overrides'])}`" if answer["overrides"] else "its own"
            cells = [f"`{run}`", str(cards), found if answer["fits"] else "none"]
            cells += [gib(answer["device_peak_bytes"]), gib(answer["host_peak_bytes"])]
            cells += [f"{answer['tok_per_s']:,.0f}", f"{answer['mfu']:.0%}"]
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    PAGE.write_text(_TABLE.sub(lambda _: "\n".join([*lines, ""]), PAGE.read_text()))


def large(folder: Path, only: list[str]) -> None:
    columns = ["Size", "Card", "Recipe", "Device peak", "Host peak", "tok/s", "MFU"]
    rows = [columns, ["---"] * len(columns)]
    for size, card, run in LARGE:
        recipe, *overrides = run.split()
        shape = {"model.config": QWEN3_14B, "model.pretrained": False} if size == "14B" else {}
        answer = plan(load_recipe(load_recipe(recipe, overrides), shape), Target(1, CARDS[card]))
        device = gib(answer["device_peak_bytes"])
        if not answer["fits"]:
            device += ", too much"
        rates = f"{answer['tok_per_s']:,.0f}", f"{answer['mfu']:.0%}"
        rows.append([size, card, f"`{run}`", device, gib(answer["host_peak_bytes"]), *rates])
        print(*rows[-1], flush=True)
    page, table = PAGE.with_name("large-models.md"), "".join(f"| {' | '.join(r)} |\n" for r in rows)
    page.write_text(_TABLE.sub(lambda _: table, page.read_text()))


def main() -> None:
    parts = {part.__name__: part for part in (speed, published, memory, settings, large)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("only", nargs="*", help="the names of some of its rows")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for its results")
    args = parser.parse_args()
    parts[args.part](args.out, args.only)


if __name__ == "__main__":
    main()
