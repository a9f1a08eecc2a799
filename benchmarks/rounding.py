"""How much of a fine-tune's gain survives in bf16 weights, with and without stochastic rounding."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from fsdp_trainer import build, loop
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.load import load_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M"
LR, ROWS, HELD_OUT_ROWS = 1e-5, 2, 24


def corpus(encode, length, steps):
    """Training and held-out tokens. Topics repeat one another, so each paragraph is used once."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    tokens = np.array(encode("\n\n".join(paragraphs)), dtype=np.uint16)
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    stream = np.random.default_rng(0).permutation(rows).ravel()
    held_out, needed = HELD_OUT_ROWS * length + 1, steps * ROWS * length + 1
    if held_out + needed > len(stream):
        raise SystemExit(f"--steps {steps} needs more text than Python's documentation has.")
    return stream[:needed], stream[-held_out:]


class LastLoss:
    def write(self, record):
        if record.kind == "eval":
            self.value = record.values["val_loss"]

    def close(self):
        pass


def ours(model, folder, length, precision, steps, lr):
    recipe = {
        "out": f"{folder}/{precision}-{lr}",
        "device": "cpu",
        "precision": precision,
        "compile": False,
        "model": {"kind": "hf", "path": model},
        "data": {
            "train": f"{folder}/train.npy",
            "val": f"{folder}/val.npy",
            "seq_len": length,
            "shuffle": False,
        },
        "train": {"steps": steps, "global_batch": ROWS, "micro_batch": ROWS},
        "optim": {"name": "adamw", "lr": lr, "schedule": "constant"},
        "eval": {"every": steps},
        "checkpoint": {"every": 0},
    }
    last = LastLoss()
    with build.training(load_recipe(recipe)) as run:
        run.final_save = False
        run.sinks.append(last)
        loop.train(run)
    return last.value


def plain(path, train, val, length):
    """Held-out loss before and after a PyTorch loop on bf16 weights, on the same batches."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=0, fused=True)

    def losses(tokens):
        sequences = torch.from_numpy(tokens.astype(np.int64)).unfold(0, length + 1, length)
        for rows in sequences.split(ROWS):
            logits = model(rows[:, :-1], use_cache=False).logits.float()
            yield torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    @torch.no_grad()
    def held_out():
        return float(torch.stack(list(losses(val))).mean())

    before = held_out()
    for loss in losses(train):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return before, held_out()


def toy_model(folder):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a toy model, with no download")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--out", default=Path(__file__).parent / "results/rounding.json")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if args.quick:
            model, length, encode = toy_model(f"{folder}/toy"), 16, lambda t: list(t.encode())
        else:
            model, length = MODEL, 256
            encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
        train, val = corpus(encode, length, args.steps)
        np.save(f"{folder}/train.npy", train)
        np.save(f"{folder}/val.npy", val)
        results = {
            name: [
                ours(model, folder, length, precision, *run) for run in ((1, 0), (args.steps, LR))
            ]
            for name, precision in (("fp32 masters (bf16)", "bf16"), ("bf16_pure", "bf16_pure"))
        }
        results["Plain bf16 in a PyTorch loop"] = plain(model, train, val, length)

    falls = [before - after for before, after in results.values()]
    columns = ["Weights", "Loss before", "Loss after", "Fall", "Share of masters' fall"]
    rows = [
        [name, f"{before:.4f}", f"{after:.4f}", f"{fall:.4f}", f"{fall / falls[0]:.1%}"]
        for (name, (before, after)), fall in zip(results.items(), falls, strict=True)
    ]
    for row in (columns, *rows):
        print(f"{row[0]:<30}" + "".join(f"{cell:>24}" for cell in row[1:]))
    save_table(
        args.out,
        title="Fine-tuning with bf16 weights",
        method=(
            "One seed. "
            f"{'A toy model' if args.quick else MODEL} takes {args.steps} AdamW steps of {ROWS} x "
            f"{length} tokens of Python's documentation, at a constant learning rate of {LR:g}. "
            f"The loss is over {len(val) - 1:,} held-out tokens of the same text."
        ),
        columns=columns,
        rows=rows,
        data={"losses": results},
    )


if __name__ == "__main__":
    main()
