"""Measures what expert and context parallelism save, and what `plan` chooses for two large runs.

python benchmarks/splits.py experts   Fractus on 2 ranks, side by side; the machine must be idle
python benchmarks/splits.py context   activations at length 16,384
python benchmarks/splits.py compiled  each split and both, compiled beside uncompiled; also idle
python benchmarks/splits.py plans     predictions for GPUs
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter

import psutil
import torch
from ranks import on_ranks

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.planner.answers import choose_target, plan
from fsdp_trainer.planner.usage import GIB, gib
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.loop.batches import Accumulator

RESULTS = Path(__file__).parent / "results"
BLOCKS, STEPS, TURNS, LENGTH = 10, 5, 10, 16384
LAYOUTS = {"experts": ["expert_parallel"], "context": ["context_parallel"]}
LAYOUTS["both"] = LAYOUTS["experts"] + LAYOUTS["context"]
COMMON = {"device": "cpu", "precision": "fp32", "compile": False, "backend.name": "fsdp2"}
COMMON |= {"data.train": "pydoc", "data.tokenizer": "bytes", "eval.every": 0, "eval.prompt": None}
COMMON |= {"train.epochs": None, "train.tokens": None, "data.repeat": True}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def timed_step(run, step):
    """Returns seconds, bytes on the loopback interface for each rank, and the loss."""

    def now():
        run.world.any(False)
        return perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    stage = run.schedule.plan(step)
    batch = run.world.first(lambda: run.data.read(stage.rows, stage.length))
    before = now()
    accumulate = Accumulator(run.world, batch, stage.micro_rows, run.carry, step)
    totals, _ = run.method.step(run.backend, stage, accumulate)
    after = now()
    loss = float(run.world.sum(totals.loss))
    return after[0] - before[0], (after[1] - before[1]) / run.world.size, loss


def taking_turns(folder, blocks):
    settings = {"model.n_layers": blocks, "model.vocab_size": 50257, "train.global_batch": 4}
    settings |= COMMON | {"train.steps": STEPS + 1}
    with ExitStack() as stack:
        runs = []
        for size in (1, 2):
            own = {"backend.expert_parallel": size, "out": f"{folder}/{size}"}
            config = load_recipe("fractus-1b", settings | own)
            runs.append(stack.enter_context(builder.training(config)))
        return [[timed_step(run, step) for run in runs] for step in range(1, STEPS + 2)][1:]


def experts(args):
    with tempfile.TemporaryDirectory() as folder:
        steps = on_ranks(2, taking_turns, folder, args.blocks)[0]
    rows = []
    for at, name in enumerate(("fsdp2", "expert_parallel=2")):
        seconds, sent, losses = zip(*(step[at] for step in steps), strict=True)
        gains = [step[0][0] / step[at][0] for step in steps]
        speed = f"{median(gains):.2f}× ({min(gains):.2f}–{max(gains):.2f})"
        share = f"{median(sent) / median(step[0][1] for step in steps):.0%}"
        rows.append([name, 4 * 128 / median(seconds), speed, gib(median(sent)), share, losses[-1]])
    return {
        "title": "Expert parallelism",
        "method": (
            f"{args.blocks} of fractus-1b's 16 blocks, so that both layouts fit in memory, at full "
            "width, in fp32, on 2 ranks of 2×128 tokens. "
            f"The layouts take turns for {STEPS} steps after one to warm up; speed is the "
            "median ratio, with its range. Bytes are the loopback interface's own count."
        ),
        "columns": ["Layout", "tok/s", "Speed", "Sent by a rank in a step", "Share", "Last loss"],
        "rows": rows,
    }


def held_for_backward(folder, ranks):
    model = {"vocab_size": 257, "d_model": 128, "n_layers": 2, "n_heads": 2}
    settings = {"data.seq_len": LENGTH, "train.global_batch": 1, "train.steps": 1}
    settings |= COMMON | {"backend.context_parallel": ranks, "out": f"{folder}/{ranks}"}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with builder.training(load_recipe({"model": model}, settings)) as run:
        run.final_save, before = False, hardware.peak_resident_bytes()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = loop.train(run).loss
    return sum(saved.values()), hardware.peak_resident_bytes() - before, loss


def context(_):
    with tempfile.TemporaryDirectory() as folder:
        one, two = (max(on_ranks(n, held_for_backward, folder, n)) for n in (1, 2))
    rows = [
        [
            name,
            *(f"{run[i] / 2**20:.0f} MiB ({run[i] / one[i]:.0%})" for i in (0, 1)),
            f"{run[2]:.6f}",
        ]
        for name, run in (("one process", one), ("context_parallel=2", two))
    ]
    return {
        "title": "Context parallelism",
        "method": (
            f"One fp32 step of a gpt of width 128 and 2 blocks on {LENGTH:,} tokens, with no "
            "recomputation. For the fullest rank: all tensors that autograd saves, and the rise "
            "in peak resident memory, which also counts temporaries and code that is paged in."
        ),
        "columns": ["Layout", "Activations", "Rise in memory", "Loss"],
        "rows": rows,
    }


def compiled_in_turns(folder, width, layout):
    model = {"model_type": "qwen3_moe", "vocab_size": 256, "num_hidden_layers": 4}
    model |= {"hidden_size": width, "num_attention_heads": 8, "num_key_value_heads": 2}
    model |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": width // 2}
    settings = {"data.seq_len": 2 * width, "train.global_batch": 2, "train.micro_batch": 2}
    settings |= COMMON | {"train.steps": TURNS + 2} | {f"backend.{key}": 2 for key in layout}
    with ExitStack() as stack:
        runs = []
        for compiles in (False, True):
            own = {"compile": compiles, "out": f"{folder}/{compiles}"}
            config = load_recipe({"model": {"kind": "hf", "config": model}}, settings | own)
            runs.append(stack.enter_context(builder.training(config)))
        return [[timed_step(run, step) for run in runs] for step in range(1, TURNS + 3)]


def compiled_layouts(folder, width, layouts):
    return [compiled_in_turns(f"{folder}/{at}", width, each) for at, each in enumerate(layouts)]


def compiled(args):
    layouts = [LAYOUTS[name] for name in args.layouts]
    with tempfile.TemporaryDirectory() as folder:
        measured = on_ranks(2, compiled_layouts, folder, args.width, layouts)[0]
    rows, tokens = [], 4 * args.width
    for layout, (first, _, *steps) in zip(layouts, measured, strict=True):
        rates = [tokens / median(step[at][0] for step in steps) for at in (0, 1)]
        gains = [plain[0] / fused[0] for plain, fused in steps]
        speed = f"{median(gains):.2f}× ({min(gains):.2f}–{max(gains):.2f})"
        gap = abs(steps[-1][1][2] / steps[-1][0][2] - 1)
        name = " ".join(f"{key}=2" for key in layout)
        rows.append([name, *rates, speed, f"{first[1][0]:.0f} s", f"{gap:.0e}"])
    return {
        "title": "Splits, compiled",
        "method": (
            f"A Qwen3 MoE of width {args.width}, 4 blocks and 16 experts, in fp32, on 2 ranks and "
            f"2×{2 * args.width:,} tokens. Uncompiled and compiled runs take turns for {TURNS} "
            "steps after two to warm up; speed is the median ratio, with its range."
        ),
        "columns": ["Layout", "tok/s", "Compiled", "Speed", "First step", "Losses differ by"],
        "rows": rows,
    }


def plans(_):
    large = {"model.config": QWEN3_30B, "data.seq_len": 4096, "train.global_batch": 64}
    long = {"data.seq_len": 32768, "train.global_batch": 2}
    split, lone = large | {"backend.expert_parallel": 8}, long | {"train.global_batch": 1}
    rows = []
    for name, recipe, settings, ranks, card, size in (
        ("Qwen3-30B-A3B, 64 × 4,096", "moe-1b", large, 8, "h100", 80),
        ("The same, given expert_parallel=8", "moe-1b", split, 8, "h100", 80),
        ("Qwen3-1.7B, 2 × 32,768", "qwen3-1.7b-cpt", long, 2, "rtx4080", 16),
        ("Qwen3-1.7B, 1 × 32,768", "qwen3-1.7b-cpt", lone, 2, "rtx4080", 16),
    ):
        config = load_recipe(recipe, settings | {"train.micro_batch": 1})
        found = plan(config, choose_target(config, ranks, size * GIB, card), size * GIB)
        print(found["text"], end="\n\n")
        chosen = " ".join(found["overrides"]) if found["fits"] else "nothing fits"
        rates = f"{found['tok_per_s']:,.0f}", f"{found['mfu']:.0%}"
        rows.append([name, f"{ranks} × {card}", chosen, gib(found["device_peak_bytes"]), *rates])
    return {
        "title": "Predicted layouts for experts and long rows",
        "method": (
            "Predicted, not measured: what plan --fit chooses, in bf16_pure. The MoE has "
            "moe-1b's AdamW, and Qwen3-1.7B its recipe's Adafactor. NeMo Automodel publishes "
            "28% of peak for that MoE on 8 H100s."
        ),
        "columns": ["Run", "Cards", "Settings", "Peak", "tok/s", "MFU"],
        "rows": rows,
    }


def main():
    parts = {part.__name__: part for part in (experts, context, compiled, plans)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--blocks", type=int, default=BLOCKS, help="of Fractus")
    parser.add_argument("--width", type=int, default=384, help="of the compiled model")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    table = parts[args.part](args)
    print(*table["rows"], sep="\n")
    save_table(args.out / f"splits_{args.part}.json", **table)


if __name__ == "__main__":
    main()
