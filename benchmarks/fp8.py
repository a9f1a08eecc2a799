"""The demo's validation loss in fp8 and in bf16. It fails if they are more than 3% apart."""

import argparse
import sys
import tempfile
from pathlib import Path

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table

ALLOWED = 0.03


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for both runs")
    parser.add_argument("--out", default=Path(__file__).parent / "results/fp8.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bf16, fp8 = (
            fsdp_trainer.train(
                "demo", [*args.overrides, f"precision={name}", f"out={folder}/{name}"]
            )
            for name in ("bf16", "fp8")
        )
    gap = fp8.val_loss / bf16.val_loss - 1
    print(f"Validation loss: {bf16.val_loss:.4f} in bf16, {fp8.val_loss:.4f} in fp8 ({gap:+.2%}).")
    save_table(
        args.out,
        title="fp8 against bf16",
        method=(
            f"The demo's {fp8.step} steps, once in each precision, from the same weights and on "
            "the same batches. A CPU emulates fp8's products. Both are validated in bf16."
        ),
        columns=["Validation loss in bf16", "In fp8", "Difference"],
        rows=[[f"{bf16.val_loss:.4f}", f"{fp8.val_loss:.4f}", f"{gap:+.2%}"]],
    )
    if not abs(gap) <= ALLOWED:
        sys.exit(f"They are more than {ALLOWED:.0%} apart.")


if __name__ == "__main__":
    main()
