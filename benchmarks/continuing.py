"""The main job from the command line: SmolLM2-135M continues training on real text."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_trainer.bench.tables import save_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, ROWS, LENGTH, HELD_OUT_ROWS = 10, 2, 256, 8
QUICK = ["model.pretrained=false", "model.config.num_hidden_layers=1", "train.steps=2"]


def split_text():
    """Training and held-out text. Topics repeat one another, so each paragraph is used once."""
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    passages = ["\n\n".join(paragraphs[i : i + 8]) for i in range(0, len(paragraphs), 8)]
    return [p for i, p in enumerate(passages) if i % 20], passages[::20]


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "fsdp_trainer", *map(str, words)], stderr=subprocess.PIPE, text=True
    )
    if done.returncode or "failed its check" in done.stderr:
        sys.exit(done.stderr)


@torch.no_grad()
def transformers_loss(path, passages):
    tokens = AutoTokenizer.from_pretrained(MODEL).encode("\n\n".join(passages), verbose=False)
    rows = torch.tensor(tokens[: HELD_OUT_ROWS * LENGTH]).view(-1, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return model(rows, labels=rows).loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one random block, to try the script")
    parser.add_argument("--out", default=Path(__file__).parent / "results/continuing.json")
    args = parser.parse_args()
    training, held_out = split_text()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text, run, export = folder / "text.jsonl", folder / "run", folder / "export"
        text.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in training))
        recipe = {
            "out": str(run),
            "model": {"kind": "hf", "path": MODEL},
            "data": {"train": str(text), "seq_len": LENGTH},
            "train": {"steps": STEPS, "global_batch": ROWS},
            "optim": {"lr": 1e-4, "warmup": 2},
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        # A run this short would not repay compiling, so `auto` would leave it off.
        settings = ["compile=true", *(QUICK if args.quick else [])]
        command("train", folder / "recipe.yaml", *settings, "--fit", "16GB")
        command("export", run, "--out", export)
        config = yaml.safe_load((run / "config.yaml").read_text())
        before = transformers_loss(export if args.quick else MODEL, held_out)
        after = transformers_loss(export, held_out)
    chosen = [config["precision"], config["train"]["micro_batch"], config["recompute"]]
    print(f"Held-out loss went from {before:.3f} to {after:.3f}.")
    save_table(
        args.out,
        title="Continuing SmolLM2-135M on real text",
        method=(
            f"train --fit 16GB takes {config['train']['steps']} AdamW steps of {ROWS} × {LENGTH} "
            "tokens of Python's reference manual, compiled. A CPU runs the plain forms of the "
            "fused loss and update. "
            "transformers then scores the original and the export on "
            f"{HELD_OUT_ROWS * LENGTH:,} held-out tokens."
        ),
        columns=["Precision", "Micro-batch", "Recompute", "Held-out loss before", "After"],
        rows=[[*chosen, f"{before:.3f}", f"{after:.3f}"]],
    )
    if not args.quick and not after < before:
        sys.exit("The held-out loss did not fall.")


if __name__ == "__main__":
    main()
