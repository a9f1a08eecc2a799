"""Measures what a small student gains from a teacher, and the memory of each objective's head."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from continuing import MODEL, write_text

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.kernels.loss import Logits
from fsdp_trainer.runtime import device_spec, hardware

STEPS, ROWS, LENGTH, RATE, BASELINE_RATES = 100, 2, 128, 3e-3, (1e-3, 3e-3, 1e-2, 3e-2)
VOCABULARY, TOKENS, WIDTH = 151_936, 2048, 128
HEADS = {
    "Cross-entropy": (1, lambda logits, teacher: logits.cross_entropy()),
    "DPO": (2, lambda logits, teacher: logits.log_probs().sum(1).diff().sigmoid().sum()),
    "Distillation": (1, lambda logits, teacher: logits.distillation(teacher)[0]),
}


def student_loss(steps, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "out": f"{folder}/run",
            "precision": "fp32",
            "compile": False,
            "model": {"d_model": 64, "n_layers": 2, "n_heads": 2, "tie_embeddings": True},
            "data": {"tokenizer": MODEL, "seq_len": LENGTH, **write_text(folder)},
            "train": {"steps": steps, "global_batch": ROWS, "micro_batch": ROWS},
            "optim": {"warmup": 10},
            "eval": {"every": steps, "tokens": 4096},
            "log": {"every": 50},
        }
        return fsdp_trainer.train(recipe, list(overrides)).val_loss


def student(steps):
    teacher = ("objective.kind=distill", f"objective.teacher={MODEL}")
    runs = [("None", rate, ()) for rate in BASELINE_RATES] + [("SmolLM2-135M", RATE, teacher)]
    return {
        "title": "Distillation",
        "method": (
            f"A GPT of width 64 and 2 blocks, with SmolLM2's tokenizer, trains from one seed for "
            f"{steps} steps of {ROWS} × {LENGTH} tokens of Python's reference manual. Both sides "
            "read the same tokens, and only the run with no teacher tries several rates. The "
            "held-out loss is the cross-entropy over 4,096 tokens."
        ),
        "columns": ["Teacher", "Learning rate", "Held-out loss"],
        "rows": [
            [name, f"{rate:g}", f"{student_loss(steps, f'optim.lr={rate}', *own):.3f}"]
            for name, rate, own in runs
        ],
    }


def head_bytes(name, kernels):
    """Returns by how much the peak rises, less the gradient of the head's weight."""
    rows, loss = HEADS[name]

    def run(length):
        hidden = torch.randn(2, rows, length, WIDTH)
        targets = torch.randint(VOCABULARY, (rows, length))
        teacher = Logits(hidden[1], weights[1], targets)
        loss(Logits(hidden[0].requires_grad_(), weights[0], targets), teacher).backward()
        weights[0].grad = None

    weights = [torch.randn(VOCABULARY, WIDTH).mul_(0.1).requires_grad_(not at) for at in range(2)]
    with device_spec.choose(kernels, hardware.CPU):
        run(4)  # The compiler's own memory does not count.
        before = psutil.Process().memory_info().rss
        run(TOKENS)
    return hardware.peak_resident_bytes() - before - weights[0].nbytes


def head(_):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        sizes = {n: list(pool.map(head_bytes, [n, n], ["auto", "fused"])) for n in HEADS}
    return {
        "title": "Memory of the head",
        "method": (
            f"The rise in a process's peak during the head's forward and backward pass, in fp32 at "
            f"a vocabulary of {VOCABULARY:,} and a length of {TOKENS:,}, of which DPO takes two "
            f"sequences. The weight and its gradient do not count; the width is {WIDTH}. Whole "
            f"logits would take {4 * VOCABULARY * TOKENS / 2**30:.2f} GiB for each sequence, and "
            "as much again for their gradient."
        ),
        "columns": ["Objective", "A CPU's chunks, GiB", "A GPU's chunks (kernels=fused), GiB"],
        "rows": [[name, *(f"{size / 2**30:.2f}" for size in each)] for name, each in sizes.items()],
    }


def main():
    parts = {"student": student, "head": head}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args()
    save_table(args.out / f"objectives_{args.part}.json", **parts[args.part](args.steps))


if __name__ == "__main__":
    main()
