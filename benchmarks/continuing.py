"""Trains SmolLM2-135M on real input under kernels=fused, as on a GPU, and under kernels=plain."""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.training import builder, loop
from fsdp_trainer.training.loop.inference import validate

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, LENGTH, HELD_OUT_TOKENS, LIMIT = 200, 128, 4096, 0.01
TEXT = {
    "model": {"kind": "hf", "path": MODEL},
    "data": {"seq_len": LENGTH},
    "train": {"steps": STEPS, "global_batch": 1},
    "optim": {"lr": 5e-5, "warmup": 10},
}
QLORA = ["adapter.kind=lora", "adapter.base=nf4", "adapter.rank=16", "optim.lr=1e-3"]
RUNS = {
    "Text, Adafactor": (TEXT, ["optim.name=adafactor"]),
    "Text, AdamW": (TEXT, []),
    "smollm2-chat": ("smollm2-chat", []),
    "smollm2-chat, QLoRA": ("smollm2-chat", QLORA),
}
QUICK = ["model.pretrained=false", "model.config.num_hidden_layers=1", "train.steps=2"]


def split_text():
    """Returns training and held-out text. Topics repeat, so each paragraph is used once."""
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    passages = ["\n\n".join(paragraphs[i : i + 8]) for i in range(0, len(paragraphs), 8)]
    return [p for i, p in enumerate(passages) if i % 20], passages[::20]


def write_text(folder):
    """Returns the two files, by their keys in `data`."""
    paths = {key: Path(folder, f"{key}.jsonl") for key in ("train", "val")}
    for path, passages in zip(paths.values(), split_text(), strict=True):
        path.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in passages))
    return {key: str(path) for key, path in paths.items()}


def losses(config, tokens):
    """Returns the held-out loss before and after training."""
    with builder.training(config) as run:

        def held_out():
            parts = run.backend, run.objective, run.world, run.validation
            found, _ = validate(*parts, run.config, tokens)
            return found["val_loss"]

        before, run.final_save = held_out(), False
        loop.train(run)
        return before, held_out()


def one_run(name, kernels, quick):
    recipe, overrides = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        text = write_text(folder) if recipe is TEXT else {}
        words = [*overrides, *(f"data.{key}={path}" for key, path in text.items())]
        words += [f"out={folder}/run", f"kernels={kernels}", "precision=bf16_pure", "compile=false"]
        words += ["eval.every=1000", f"eval.tokens={LENGTH}", *(QUICK if quick else [])]
        found = losses(load_recipe(recipe, words), LENGTH if quick else HELD_OUT_TOKENS)
    print(name, kernels, *found, flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one random block, to try the script")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on one thread each")
    parser.add_argument("--out", default=Path(__file__).parent / "results/continuing.json")
    args = parser.parse_args()
    if args.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        started = {
            name: [pool.submit(one_run, name, form, args.quick) for form in ("fused", "plain")]
            for name in RUNS
        }
    rows, held = [], True
    for name, futures in started.items():
        (before, fused), (plain_before, plain) = (future.result() for future in futures)
        held &= fused < before and plain < plain_before and abs(fused / plain - 1) < LIMIT
        figures = (f"{loss:.4f}" for loss in (before, fused, plain))
        rows.append([name, *figures, f"{fused / plain - 1:+.2%}"])
    save_table(
        args.out,
        title="SmolLM2-135M on a GPU's path",
        method=(
            "The pretrained model trains in bf16_pure under kernels=fused and kernels=plain, from "
            f"one seed. Text is {STEPS} steps of {LENGTH} tokens of Python's reference manual. "
            "smollm2-chat is the recipe's 20 steps of 2 × 512 tokens; its QLoRA has rank 16 on NF4 "
            f"weights. Held-out loss is over at most {HELD_OUT_TOKENS:,} tokens. On a CPU the "
            "fused kernels are compiled to C++, and attention inside documents takes a mask."
        ),
        columns=["Run", "Held-out loss before", "After, fused", "After, plain", "Difference"],
        rows=rows,
    )
    if not args.quick and not held:
        sys.exit(f"A held-out loss did not fall, or the two forms differ by over {LIMIT:.0%}.")


if __name__ == "__main__":
    main()
