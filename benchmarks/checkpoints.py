"""Measures what saving, resuming and exporting a sharded model add to a rank's peak memory."""

import argparse
import shutil
import tempfile
from pathlib import Path
from time import perf_counter

from ranks import on_ranks

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.runtime import hardware
from fsdp_trainer.training import builder, loop

GIB = 2**30
SHAPE = {"vocab_size": 4096, "d_model": 1536, "n_layers": 18, "n_heads": 12}


def train(recipe, resume):
    """Trains for two steps, and saves if the run is new."""
    with builder.training(load_recipe(recipe), resume) as run:
        figures = {}
        save = run.saver.save

        def measured_save(*args, **kwargs):
            figures["before"], began = hardware.peak_resident_bytes(), perf_counter()
            save(*args, **kwargs)
            figures["seconds"] = perf_counter() - began

        run.saver.save, run.final_save = measured_save, not resume
        loop.train(run)
    return figures | {"peak": hardware.peak_resident_bytes()}


def export(run):
    began = perf_counter()
    builder.export(run, Path(run, "export"))
    return {"peak": hardware.peak_resident_bytes(), "seconds": perf_counter() - began}


def measure(backend, shape, out):
    recipe = {
        "out": out,
        "device": "cpu",
        "model": shape,
        "backend": {"name": backend},
        "data": {"train": "pydoc", "tokenizer": "bytes", "seq_len": 32},
        "train": {"steps": 4, "stop_after": 2, "global_batch": 2},
        "checkpoint": {"background": False},
        "eval": {"every": 0},
    }
    saved = on_ranks(2, train, recipe, False)
    recipe["train"]["stop_after"] = None
    resumed = on_ranks(2, train, recipe, True)
    (exported,) = on_ranks(1, export, out)
    shutil.rmtree(out)
    return {"saved": saved, "resumed": resumed, "exported": exported}


def row(backend, figures):
    training = [rank["before"] for rank in figures["saved"]]

    def rise(ranks):
        return f"{max(r['peak'] / t for r, t in zip(ranks, training, strict=True)) - 1:+.1%}"

    return [
        backend,
        f"{max(training) / GIB:.2f}",
        rise(figures["saved"]),
        rise(figures["resumed"]),
        f"{figures['exported']['peak'] / GIB:.2f}",
        f"{max(rank['seconds'] for rank in figures['saved']):.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a toy size")
    parser.add_argument("--out", default=Path(__file__).parent / "results/checkpoints.json")
    args = parser.parse_args()
    shape = SHAPE | {"d_model": 48, "n_layers": 2} if args.quick else SHAPE
    with tempfile.TemporaryDirectory() as scratch:
        data = {name: measure(name, shape, f"{scratch}/{name}") for name in ("fsdp2", "zero3")}
    save_table(
        args.out,
        title="Memory of saving, resuming and exporting",
        method=(
            f"A gpt of width {shape['d_model']} and {shape['n_layers']} blocks"
            f"{'' if args.quick else ' (516M parameters)'} under AdamW on 2 ranks, with background "
            "writing off. Peak resident memory after two steps, then its largest rise on any rank "
            "through a save, and in new processes that resume and take two steps. The export is "
            "one new process."
        ),
        columns=[
            "Backend",
            "Training, GiB",
            "Saving",
            "Resuming",
            "Export, GiB",
            "Seconds to save",
        ],
        rows=[row(name, figures) for name, figures in data.items()],
        data=data,
    )


if __name__ == "__main__":
    main()
