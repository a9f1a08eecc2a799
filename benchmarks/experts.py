"""Counts how many of 128 experts stay in use, in small forms of moe-1b and Fractus on real text."""

import argparse
import tempfile
from pathlib import Path

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table

STEPS, ROWS, LENGTH = 500, 8, 128
COMMON = {"data.train": "pydoc", "data.seq_len": LENGTH, "train.steps": STEPS, "compile": False}
COMMON |= {"train.global_batch": ROWS, "train.micro_batch": ROWS, "eval.every": 0, "log.every": 1}
COMMON |= {"data.tokenizer": "bytes", "log.block_norms": False, "precision": "fp32"}
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "moe_intermediate_size": 24}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256}
MOE = {f"model.config.{key}": value for key, value in SIZES.items()} | {"recompute": "none"}
CASES = {
    "moe-1b": ("moe-1b", MOE),
    "moe-1b, balance=none": ("moe-1b", MOE | {"model.balance": "none"}),
    "Fractus": ("fractus-tiny", {"model.n_experts": 128}),
}


def measure(recipe, settings):
    records = []
    with tempfile.TemporaryDirectory() as folder:
        fsdp_trainer.train(recipe, COMMON | settings | {"out": folder}, callbacks=[records.append])
    used = [record.values["experts_used"] for record in records]
    loss = sum(record.values["loss"] for record in records[-50:]) / 50
    return [used[-1], min(used[-50:]), min(used), used.index(min(used)) + 1, f"{loss:.3f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=Path(__file__).parent / "results/experts.json")
    args = parser.parse_args()
    save_table(
        args.out,
        title="Experts in use",
        method=(
            f"{STEPS} steps of {ROWS} × {LENGTH} bytes of Python's reference manual, with one seed "
            "and each recipe's own optimizer and balancing. Both models have 2 blocks of width 128 "
            "and 128 experts. A count is of the experts that get a token in one step, in the worst "
            "block. The loss is the mean of the last 50 steps."
        ),
        columns=["Model", "At the end", "Least in the last 50", "Least", "At step", "Loss"],
        rows=[[name, *measure(*case)] for name, case in CASES.items()],
    )


if __name__ == "__main__":
    main()
