"""Compares a small GPT's validation loss in fp8 and bf16, and fails if the means differ by 3%."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table

ALLOWED, SEEDS = 0.03, range(5)
SMALL_GPT = str(Path(__file__).with_name("small_gpt.yaml"))


def validation_loss(overrides, seed, precision):
    with tempfile.TemporaryDirectory() as folder:
        settings = [*overrides, f"seed={seed}", f"precision={precision}", f"out={folder}"]
        return fsdp_trainer.train(SMALL_GPT, settings).val_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for all runs")
    parser.add_argument("--out", default=Path(__file__).parent / "results/fp8.json")
    args = parser.parse_args()
    pairs = {s: [validation_loss(args.overrides, s, p) for p in ("bf16", "fp8")] for s in SEEDS}
    pairs["mean"] = bf16, fp8 = list(map(fmean, zip(*pairs.values(), strict=True)))
    rows = [[seed, f"{a:.4f}", f"{b:.4f}", f"{b / a - 1:+.2%}"] for seed, (a, b) in pairs.items()]
    print(*rows, sep="\n")
    save_table(
        args.out,
        title="fp8 against bf16",
        method=(
            "A small GPT in each precision, from the same weights and on the same batches. "
            "Any change "
            "of rounding moves its result by several percent, so one seed says little. A CPU "
            "emulates fp8's products. Both are validated in bf16."
        ),
        columns=["Seed", "Validation loss in bf16", "In fp8", "Difference"],
        rows=rows,
    )
    if not abs(fp8 / bf16 - 1) <= ALLOWED:
        sys.exit(f"They are more than {ALLOWED:.0%} apart.")


if __name__ == "__main__":
    main()
