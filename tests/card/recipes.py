"""Every packaged recipe at a small size on each simulated card, and the record of its counts."""

import json
import re
import tempfile
from importlib.resources import files
from itertools import product
from pathlib import Path

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.registry import MODELS
from tests.card.simulated import take_step

RECORD = Path(__file__).with_name("counts.json")
CARDS, BACKENDS = ("t4", "rtx4080", "h100", "rx7900gre"), ("ddp", "fsdp2")
PACKAGED = sorted(Path(file).stem for file in (files("fsdp_trainer") / "recipes").iterdir())
# What no recipe turns on.
RUNS = [*PACKAGED, "demo precision=fp8", "demo gradient.mode=mezo optim.name=sgd optim.momentum=0"]
CASES = [" | ".join(case) for case in product(RUNS, CARDS, BACKENDS)]
RANKS = 2
SMALL = {"train.global_batch": 2 * RANKS, "train.micro_batch": 1, "data.seq_len": 256}
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
MIXTURES = {"30B-A3B": "qwen3_moe", "gpt-oss": "gpt_oss"}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def small(run, folder):
    recipe, *overrides = run.split()
    config = load_recipe(recipe, overrides)
    model = config.model
    if path := getattr(model, "path", None):
        family = "qwen3" if "qwen3" in path.lower() else "llama"
        family = next((kind for name, kind in MIXTURES.items() if name in path), family)
        sizes = TINY | EXPERTS if family in MIXTURES.values() else TINY
        file = Path(folder, "config.json")
        file.write_text(json.dumps(sizes | {"model_type": family, "num_hidden_layers": 1}))
        model = model.changed(path=str(file))
        if config.objective.teacher:
            config = config.changed({"objective.teacher": str(folder)})
    elif hasattr(model, "vocab_size"):
        model = model.changed(vocab_size=min(model.vocab_size or 257, 50257))
    return config.changed(SMALL | {"model": MODELS[model.kind].at_depth(model, 1)})


def count(case):
    """A refusal must name a setting with which the step then runs."""
    run, card, backend = case.split(" | ")
    with tempfile.TemporaryDirectory() as folder:
        config, counts = small(run, folder).changed({"backend.name": backend}), {}
        if backend == "ddp":  # It has no offload.
            config = config.changed({"backend.offload": "none"})
        try:
            operations = take_step(config, card, RANKS)
        except UserError as refusal:
            key, value = re.search(r"Set ([\w.]+)=(\w+)", str(refusal)).groups()
            counts["instead"] = f"{key}={value}"
            operations = take_step(config.changed({key: value}), card, RANKS)
    launches = sum(operation.launches for operation in operations)
    return {"launches": launches, "waits": sum(op.waits for op in operations), **counts}
