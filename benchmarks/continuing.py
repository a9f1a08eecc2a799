"""SmolLM2-135M carries on training when sharded: transformers' first loss, then a fall."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from ranks import on_ranks

from fsdp_trainer import build, load_recipe, loop
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.loop.inference import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYOUTS = {"fsdp2": {"name": "fsdp2"}, "zero3, offload all": {"name": "zero3", "offload": "all"}}
ROWS, LENGTH, HELD_OUT = 4, 256, 4096


def train(recipe):
    with build.training(load_recipe(recipe)) as run:
        first = run.data.read(ROWS, LENGTH)
        run.data.seek(run.progress.cursor)
        batches = run.validation.batches(ROWS, LENGTH, HELD_OUT)
        before, _ = evaluate(run.backend, run.world, batches, recipe["train"]["micro_batch"])
        run.final_save = False
        after = loop.train(run).val_loss
    loss = json.loads(Path(recipe["out"], "metrics.jsonl").read_text().splitlines()[0])["loss"]
    batch = [first.inputs.tolist(), first.targets.tolist()]
    return {"first": loss, "before": before, "after": after, "batch": batch}


@torch.no_grad()
def transformers_loss(batch, dtype):
    from transformers import AutoModelForCausalLM

    inputs, targets = map(torch.tensor, batch)
    logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)(inputs).logits
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one step, uncompiled")
    parser.add_argument("--out", default=Path(__file__).parent / "results/continuing.json")
    args = parser.parse_args()
    steps, rows = 1 if args.quick else 6, []
    for label, backend in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as out:
            recipe = {
                "out": out,
                "precision": "fp32",
                "compile": not args.quick,
                "backend": backend,
                "model": {"kind": "hf", "path": MODEL},
                "data": {"train": "pydoc", "holdout": 0.05, "seq_len": LENGTH},
                "train": {"steps": steps, "global_batch": ROWS, "micro_batch": 2},
                "optim": {"lr": 1e-4, "warmup": 2},
                "eval": {"tokens": HELD_OUT},
            }
            got = on_ranks(2, train, recipe)[0]
        figures = (got["first"], transformers_loss(got["batch"], torch.float32))
        rows.append(
            [label, *(f"{x:.6f}" for x in figures), f"{got['before']:.3f}", f"{got['after']:.3f}"]
        )
    save_table(
        args.out,
        title="Continuing SmolLM2-135M when sharded",
        method=(
            f"{steps} AdamW steps of {ROWS} × {LENGTH} tokens of Python's reference manual on 2 "
            f"ranks, in fp32 with the fused loss{'' if args.quick else ' and compiled blocks'}. "
            f"Held-out loss is over {HELD_OUT:,} tokens."
        ),
        columns=[
            "Backend",
            "First loss",
            "transformers' loss",
            "Held-out before",
            "Held-out after",
        ],
        rows=rows,
        data={},
    )


if __name__ == "__main__":
    main()
