"""LoRA on a slice of Qwen3-30B-A3B with all 128 experts, beside transformers with peft."""

import argparse
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np
import peft
import psutil
import torch
import transformers

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.models.hf.files import read_config

RANK, EXPERT_RANK, RATE = 16, 8, 2e-4
LAYERS, STACKS = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_up_proj", "down_proj"]
QUICK = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 8}


def sizes(args):
    """The vocabulary is cut by as much as the blocks, so that the head keeps its share."""
    whole = read_config("Qwen/Qwen3-30B-A3B")
    vocabulary = whole["vocab_size"] * args.blocks // whole["num_hidden_layers"]
    cut = {"num_hidden_layers": args.blocks, "vocab_size": vocabulary}
    return whole | cut | {"bos_token_id": 0, "eos_token_id": 0} | (QUICK if args.quick else {})


def tokens(args):
    return np.random.default_rng(0).integers(1, sizes(args)["vocab_size"], 1 << 17, np.uint16)


def ours(args, base):
    """Returns the time at the end of each step."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", tokens(args))
        recipe = {
            "out": f"{folder}/run",
            "precision": "fp32",
            "compile": False,
            "model": {"kind": "hf", "config": sizes(args), "balance": "none"},
            "adapter": {"kind": "lora", "base": base, "rank": RANK, "expert_rank": EXPERT_RANK},
            "data": {"train": f"{folder}/tokens.npy", "seq_len": args.length},
            "train": {"steps": args.steps + 1, "global_batch": 1, "micro_batch": 1},
            "optim": {"lr": RATE, "warmup": 0},
            "eval": {"every": 0},
            "log": {"every": 1, "block_norms": False},
        }
        fsdp_trainer.train(recipe, callbacks=[lambda _: times.append(perf_counter())])
    return times[: args.steps + 1]


def theirs(args, implementation):
    config = transformers.AutoConfig.for_model(**sizes(args))
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation=implementation
    )
    lora = peft.LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=LAYERS,
        target_parameters=STACKS,
        rank_pattern=dict.fromkeys(STACKS, EXPERT_RANK),
        alpha_pattern=dict.fromkeys(STACKS, 2 * EXPERT_RANK),
    )
    model = peft.get_peft_model(model, lora).train()
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer, times = torch.optim.AdamW(trained, RATE, fused=True), []
    print(f"peft trains {sum(value.numel() for value in trained):,} parameters.")
    for row in torch.from_numpy(tokens(args).astype(np.int64)).split(args.length)[: args.steps + 1]:
        model(row[None], labels=row[None], use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(perf_counter())
    return times


def measure(train, args, setting):
    """Returns tokens a second, and the peak in GiB less the idle process."""
    torch.set_num_threads(args.threads)
    idle, times = psutil.Process().memory_info().rss, train(args, setting)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = statistics.median(after - before for before, after in pairwise(times))
    return args.length / step, (peak - idle) / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3, help="timed, after one of warm-up")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count())
    parser.add_argument("--theirs", nargs="+", default=["grouped_mm"], help="or eager, batched_mm")
    parser.add_argument("--quick", action="store_true", help="a narrow block, to try the script")
    parser.add_argument("--out", default=Path(__file__).parent / "results/expert_lora.json")
    args = parser.parse_args()
    cases = {f"transformers with peft, {name}": (theirs, name) for name in args.theirs}
    cases |= {"fsdp-trainer": (ours, "full"), "fsdp-trainer, NF4": (ours, "nf4")}
    results = {}
    for name, (train, setting) in cases.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[name] = process.submit(measure, train, args, setting).result()
        print(name, *results[name], flush=True)
    best, memory = max(list(results.values())[: len(args.theirs)])
    save_table(
        args.out,
        title="LoRA on 128 experts beside peft",
        method=(
            f"{args.blocks} of Qwen3-30B-A3B's 48 blocks, with that share of its vocabulary and "
            f"random weights, in fp32, uncompiled and with no recomputation. Adapters have rank "
            f"{RANK} on the attention and {EXPERT_RANK} on each expert. The rate is that of the "
            f"median of {args.steps} AdamW steps of {args.length:,} tokens. The peak is resident "
            "memory, less the idle process. peft cannot adapt a quantised stack."
        ),
        columns=["Trainer", "tok/s", "Peak GiB", "Speed", "Memory"],
        rows=[
            [name, rate, peak, f"{rate / best:.2f}×", f"{peak / memory:.0%}"]
            for name, (rate, peak) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
