"""Measures what each form in kernels/cpu saves of a step. One that saves under 10% should go."""

import argparse
import json
import tempfile
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from unittest.mock import patch

from fsdp_trainer import load_recipe
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.kernels.cpu import products
from fsdp_trainer.runtime import device_spec, hardware
from fsdp_trainer.training import builder, loop

PAIRS = 3
COMMON = ["compile=false", "eval.every=0", "log.every=0", f"train.steps={2 * PAIRS + 2}"]
COMMON += ["train.global_batch=1", "train.micro_batch=1"]
BYTES = ["data.train=pydoc", "data.tokenizer=bytes"]
SMALL_GPT = str(Path(__file__).with_name("small_gpt.yaml"))


def without(**changes):
    return device_spec.using({"cpu": replace(device_spec.spec(hardware.CPU), **changes)})


# Its work, the recipe, and the contexts with and without it.
FORMS = {
    "16-bit products in fp32": (
        "a small GPT in bf16",
        [SMALL_GPT, "precision=bf16", "train.global_batch=8", "train.micro_batch=8"],
        partial(products.fp32_products, hardware.CPU),
        nullcontext,
    ),
    "Attention by document": (
        "2 blocks of SmolLM2-135M with a vocabulary of 3,277, 8 documents of 256 tokens",
        ["smollm2-chat", "precision=fp32", "data.seq_len=2048", "model.pretrained=false", *BYTES]
        + ["model.config.num_hidden_layers=2", "model.config.vocab_size=3277"]
        + ["data.isolate_documents=true", "data.train={out}/short.jsonl", "data.holdout=0"],
        nullcontext,
        partial(without, attention="masked"),
    ),
}


def step_seconds(words, *contexts):
    """Returns the median step in each context. They take turns, and the first pair warms up."""
    seconds = []
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        Path(out, "short.jsonl").write_text((json.dumps({"text": "x" * 255}) + "\n") * 200)
        overrides = [word.format(out=out) for word in (*COMMON, *words[1:], "out={out}/run")]
        target = "fsdp_trainer.training.builder.assembly.fp32_products"
        stack.enter_context(patch(target, lambda _: nullcontext()))
        run = stack.enter_context(builder.training(load_recipe(words[0], overrides)))

        def timed(*arguments, step=run.method.step):
            with contexts[len(seconds) % 2]():
                began = perf_counter()
                result = step(*arguments)
                seconds.append(perf_counter() - began)
            return result

        run.method, run.final_save = SimpleNamespace(step=timed), False
        loop.train(run)
    return median(seconds[2::2]), median(seconds[3::2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=Path(__file__).parent / "results/cpu_forms.json")
    args, rows = parser.parse_args(), []
    for name, (work, *case) in FORMS.items():
        ours, plain = step_seconds(*case)
        rows.append([name, work, f"{ours:.2f}", f"{plain:.2f}", f"{1 - ours / plain:.0%}"])
        print(*rows[-1], sep="  ", flush=True)
    save_table(
        args.out,
        title="Forms for a CPU alone",
        method=(
            f"One uncompiled run takes its steps with and without the form in turn. Each figure is "
            f"the median of {PAIRS} steps."
        ),
        columns=["Form", "Step", "Seconds with it", "Without", "Saved"],
        rows=rows,
    )


if __name__ == "__main__":
    main()
