"""Times `plan --fit` for three large models beside `plan demo`, on a machine that must be idle.

python benchmarks/plan_time.py    takes about three minutes
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.reporting.document import Table, print_table

RESULTS = Path(__file__).resolve().parent / "results"
GIB = 1 << 30

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
QWEN3_32B = QWEN3 | {"model_type": "qwen3", "hidden_size": 5120, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 25600}
QWEN3_30B = QWEN3 | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
PREDICTED = ("device_peak_bytes", "host_peak_bytes", "tok_per_s")
# Each model's config, unless it is the recipe's own.
MODELS = {"Qwen3-8B": None, "Qwen3-32B": QWEN3_32B, "Qwen3-30B-A3B": QWEN3_30B}


def timed(words: list[str]) -> tuple[float, dict]:
    command, began = [sys.executable, "-m", "fsdp_trainer", "plan", *words], perf_counter()
    printed = subprocess.check_output([*command, "--json"], text=True)
    return perf_counter() - began, json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for its results")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        commands = {"demo": ["demo"]}
        for name, config in MODELS.items():
            commands[name] = ["qwen3-8b-cpt", "--fit", "16GB", "--card", "rtx4080"]
            if config:
                (path := Path(folder, name, "config.json")).parent.mkdir()
                path.write_text(json.dumps(config))
                commands[name].append(f"model.path={path}")
        rounds = [{n: timed(words) for n, words in commands.items()} for _ in range(args.repeats)]
    times = {name: [each[name][0] for each in rounds] for name in commands}
    demo, data = median(times["demo"]), {"seconds": times}
    rows = [["demo", f"{demo:.1f}", "1.0×", "", "", ""]]
    for name in MODELS:
        answer, seconds = rounds[0][name][1], median(times[name])
        data[name] = {key: answer[key] for key in (*PREDICTED, "overrides")}
        device, host, rate = [answer[key] for key in PREDICTED]
        predicted = [f"{device / GIB:.2f} GiB", f"{host / GIB:.2f} GiB", f"{rate:,.0f}"]
        rows.append([name, f"{seconds:.1f}", f"{seconds / demo:.1f}×", *predicted])
    columns = ("Plan", "Seconds", "Of demo's", "Device peak", "Host peak", "tok/s")
    method = (
        f"Seconds are measured for the whole command, imports included: the median of "
        f"{args.repeats}. Each Qwen3 is the recipe qwen3-8b-cpt with that model's sizes and "
        "--fit 16GB. Peaks and tok/s are predicted for an RTX 4080."
    )
    print_table(Table(columns, rows))
    path, title = args.out / "plan_time.json", "How long plan takes"
    save_table(path, title=title, method=method, columns=columns, rows=rows, data=data)


if __name__ == "__main__":
    main()
