"""SmolLM2-135M continues training on real text with LoRA, and with QLoRA from the same seed."""

import argparse
import json
import tempfile
from pathlib import Path

from continuing import MODEL, split_text

from fsdp_trainer import build, load_recipe, loop
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.loop.inference import validate

STEPS, ROWS, LENGTH, HELD_OUT_TOKENS, RATE = 20, 2, 256, 2048, 1e-3
QUICK = ["model.pretrained=false", "model.config.num_hidden_layers=1", "train.steps=2"]


def losses(config):
    """Held-out, before and after training."""
    with build.training(config) as run:

        def held_out():
            found, _ = validate(run.backend, run.world, run.validation, run.config, HELD_OUT_TOKENS)
            return found["val_loss"]

        before = held_out()
        loop.train(run)
        return before, held_out()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one random block, to try the script")
    parser.add_argument("--out", default=Path(__file__).parent / "results/qlora.json")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data = {"seq_len": LENGTH}
        for key, passages in zip(("train", "val"), split_text(), strict=True):
            path = Path(folder, f"{key}.jsonl")
            path.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in passages))
            data[key] = str(path)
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
            before, after = losses(load_recipe(recipe, QUICK if args.quick else []))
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
