"""SmolLM2-135M continues training on real text with LoRA, and with QLoRA from the same seed."""

import argparse
import tempfile
from pathlib import Path

from continuing import MODEL, QUICK, losses, write_text

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table

STEPS, ROWS, LENGTH, HELD_OUT_TOKENS, RATE = 20, 2, 256, 2048, 1e-3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one random block, to try the script")
    parser.add_argument("--out", default=Path(__file__).parent / "results/qlora.json")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data = {"seq_len": LENGTH, **write_text(folder)}
        for name, base in [("LoRA", "full"), ("QLoRA", "nf4")]:
            recipe = {
                "out": f"{folder}/{base}",
                "precision": "fp32",
                "model": {"kind": "hf", "path": MODEL},
                "adapter": {"kind": "lora", "base": base, "rank": 16, "alpha": 32},
                "data": data,
                "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": ROWS},
                "optim": {"lr": RATE, "warmup": 2},
                "eval": {"tokens": LENGTH},
            }
            before, after = losses(
                load_recipe(recipe, QUICK if args.quick else []), HELD_OUT_TOKENS
            )
            rows.append([name, *(f"{loss:.3f}" for loss in (before, after, before - after))])
            print(*rows[-1], sep="  ", flush=True)
    save_table(
        args.out,
        title="LoRA and QLoRA on SmolLM2-135M",
        method=(
            f"{STEPS} AdamW steps of {ROWS} × {LENGTH} tokens of Python's reference manual, in "
            f"fp32, with adapters of rank 16 on every linear layer and a rate of {RATE:g}. Both "
            f"runs have the same seed. Held-out loss is over {HELD_OUT_TOKENS:,} tokens."
        ),
        columns=["Method", "Held-out loss before", "After", "Fall"],
        rows=rows,
    )


if __name__ == "__main__":
    main()
