"""Qwen3-30B-A3B and gpt-oss-20b take steps at full size on this machine, with random weights.

python benchmarks/moe.py qwen      needs 18 GB of disk and 21 GiB of memory
python benchmarks/moe.py gptoss    needs 14 GB and 16 GiB
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import fsdp_trainer
from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.models.hf.configs import build_meta_model, parse_values
from fsdp_trainer.models.hf.files import read_config
from fsdp_trainer.planner.answers import plan
from fsdp_trainer.planner.usage import Target, gib
from fsdp_trainer.runtime.hardware import peak_resident_bytes
from fsdp_trainer.storage.tensor_files import file_pieces
from fsdp_trainer.training import builder, loop

RECIPES = {"qwen": "qwen3-30b-a3b-qlora", "gptoss": "gpt-oss-20b-lora"}
LENGTHS = {"qwen": 32, "gptoss": 16}
"""A CPU's time goes by the experts that a step meets, since it dequantises each three times."""
PIECE = 1 << 23
SMALL = {"vocab_size": 4096, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
# On a CPU there is nothing to stream to.
SETTINGS = ["device=cpu", "backend.offload=none", "backend.resident_blocks=0", "compile=false"]
SETTINGS += ["train.global_batch=1", "train.micro_batch=1"]
SETTINGS += ["train.steps=2", "eval.every=0", "log.every=1", "memory.fraction=1"]


def mxfp4_layout(values, section):
    """Returns the tensors of OpenAI's files: each expert's matrix has a row for each output."""
    plain = {key: value for key, value in values.items() if key != "quantization_config"}
    layout = {}
    for name, weight in build_meta_model(parse_values(plain, section), False).named_parameters():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            scales = torch.empty(experts, outputs, inputs // 32, dtype=torch.uint8, device="meta")
            layout[f"{name}_blocks"] = scales.new_empty(*scales.shape, 16)
            layout[f"{name}_scales"] = scales
        else:
            layout[name] = weight.detach().bfloat16()
    return layout


def write_mxfp4(folder, layout):
    """Cuts the tensors from two pools of random numbers, at offsets that are random too."""
    codes = torch.randint(256, [2 * PIECE], dtype=torch.uint8)
    numbers = (0.02 * torch.randn(2 * PIECE)).bfloat16()

    def parts(name):
        for start in range(0, size := layout[name].numel(), PIECE):
            pool = codes if layout[name].dtype == torch.uint8 else numbers
            part = pool[int(torch.randint(PIECE, ())) :][: min(PIECE, size - start)]
            # Codes average 3 in size, so scales of 2 ** -8 and 2 ** -7 give weights of about 0.02.
            yield (
                part % 2 + 119 if name.endswith("_scales") else part + 1 if "norm" in name else part
            )

    with (folder / "model.safetensors").open("wb") as file:
        file.writelines(file_pieces(layout, parts))


def take_a_step(folder):
    """Runs in a process of its own, which starts or resumes the run."""
    process = psutil.Process()
    import peft  # noqa: F401 (the idle process of a plan has the libraries)
    import transformers.modeling_utils  # noqa: F401

    idle, imported = process.memory_info().rss, time.time()
    config = fsdp_trainer.load_recipe(json.loads((folder / "recipe.json").read_text()))
    resumes = (folder / "run").exists()
    with builder.training(config.changed({"train.stop_after": 1 + resumes}), resumes) as run:
        ready, run.final_save = time.time(), not resumes
        loop.train(run)
    record = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    found = {"imports": imported - process.create_time(), "start": ready - imported}
    found |= {"step": time.time() - ready, "loss": record["loss"], "idle": idle}
    (folder / "measured.json").write_text(json.dumps(found | {"peak": peak_resident_bytes()}))


def measure(name, folder, blocks, overrides):
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(4096, size=1 << 14))
    section = fsdp_trainer.load_recipe(RECIPES[name]).model
    values = read_config(section.path) | (SMALL | {"num_hidden_layers": blocks} if blocks else {})
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(values))
    if has_file := "quantization_config" in values:
        write_mxfp4(model, mxfp4_layout(values, section))
    places = [f"out={folder}/run", f"data.train={folder}/tokens.npy", f"model.path={model}"]
    own = [f"model.pretrained={has_file}", f"data.seq_len={LENGTHS[name]}"]
    config = fsdp_trainer.load_recipe(RECIPES[name], [*SETTINGS, *places, *own, *overrides])
    (folder / "recipe.json").write_text(config.model_dump_json())
    planned, runs = plan(config, Target(1)), []
    for _ in range(2):
        environment = os.environ | {"FSDP_TRAINER_CACHE": str(folder / "cache")}
        subprocess.run([sys.executable, __file__, "--step", folder], check=True, env=environment)
        runs.append(json.loads((folder / "measured.json").read_text()))
        print(runs[-1], flush=True)
    return config, planned, runs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", nargs="?", choices=RECIPES, default="qwen")
    parser.add_argument("overrides", nargs="*", help="further settings, as key=value")
    parser.add_argument("--blocks", type=int, help="fewer blocks and tokens, to try the script")
    parser.add_argument("--scratch", help="a folder on a disk with room for the weights")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--step", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        take_a_step(args.step)
        return
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        config, planned, runs = measure(args.model, Path(folder), args.blocks, args.overrides)
    rows, predicted = [], planned["device_peak_bytes"]
    for label, run in zip(("First start", "Resume"), runs, strict=True):
        times = (f"{run[part]:.1f} s" for part in ("imports", "start", "step"))
        used = run["peak"] - run["idle"]
        peaks = gib(run["peak"]), gib(used), f"{gib(predicted)} ({predicted / used - 1:+.1%})"
        rows.append([label, *times, f"{run['loss']:.2f}", *peaks])
        print(*rows[-1], sep="  ")
    weights = "an MXFP4 file of random codes" if args.model == "gptoss" else "random weights"
    save_table(
        args.out / f"moe_{args.model}.json",
        title=f"{RECIPES[args.model]} with {planned['params']:,} parameters, on a CPU",
        method=(
            f"One step of {config.data.seq_len} tokens on {weights} and a save, then a resumed "
            f"one, with {planned['trainable_params']:,} trained parameters and no offload. "
            "Peaks are resident memory, mapped weights included."
        ),
        columns=[
            "Run",
            "Imports",
            "To the step",
            "Step",
            "Loss",
            "Peak",
            "Less idle",
            "plan",
        ],
        rows=rows,
        data={"runs": runs},
    )


if __name__ == "__main__":
    main()
