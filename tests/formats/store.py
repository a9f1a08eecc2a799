"""Writes the runs and the interface that test_released.py holds later versions to.

Run it once for each release, with that release installed: `python store.py NEW_FOLDER`.
"""

import argparse
import csv
import gzip
import inspect
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import fsdp_trainer
from fsdp_trainer.cli.main import COMMANDS, main
from fsdp_trainer.config.keys import keys_of
from fsdp_trainer.config.load import recipe_names
from fsdp_trainer.registry import MODELS

COMMON = (
    "precision=fp32 compile=false data.seq_len=16 train.steps=5 train.global_batch=4 "
    "train.micro_batch=2 optim.lr=0.02 optim.weight_decay=0.1 eval.every=5 eval.tokens=128 "
    "log.every=1 data.holdout=0.2 data.train=text.jsonl"
)
SIZES = "data.tokenizer=words model.d_model=8 model.n_layers=1 model.n_heads=2"
RUNS = {
    "jsonl": f"{SIZES} data.isolate_documents=true",
    "gzip": f"{SIZES} data.train=text.jsonl.gz data.shuffle=false optim.name=sgd",
    "json": f"{SIZES} data.train=text.json optim.name=muon",
    "csv": f"{SIZES} data.train=text.csv precision=bf16_pure optim.name=adafactor",
    "parquet": f"{SIZES} data.train=text.parquet precision=bf16_pure",
    "folder": f"{SIZES} data.train=notes data.repeat=true",
    "tokens": f"{SIZES} data.train=ids.bin optim.name=adamw8bit model.vocab_size=128 "
    "model.d_model=32 model.d_ff=8 data.isolate_documents=true",
    "fractus": f"model.kind=fractus {SIZES} model.expert_width=8 model.expert_rank=4 "
    "model.state_decay=0.5",
    "ternary": f"model.kind=ternary {SIZES} model.mtp_heads=1 optim.grokfast=1.5",
    "cohere": "model.path=cohere optim.name=muon",
    "mixtral": "model.path=mixtral model.config.output_router_logits=true",
    "dora": "model.path=llama adapter.kind=dora adapter.rank=2",
    "mamba": "model.path=mamba adapter.kind=lora adapter.rank=2",
}
EXPORTS = {"fractus": [], "ternary": ["--packed"], "dora": [], "mixtral": []}


def write_data():
    random = np.random.default_rng(0)
    texts = [
        " ".join(f"w{i}" for i in random.integers(3, 32, n)) for n in random.integers(2, 30, 60)
    ]
    records = [{"text": text} for text in texts]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    Path("text.jsonl").write_text(lines)
    Path("text.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("text.json").write_text(json.dumps(records))
    with open("text.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "text.parquet", 16)
    Path("notes").mkdir()
    for at, name in enumerate(["a.txt", "b.txt", "web-dev.txt", "c.md"]):
        Path("notes", name).write_text("\n\n".join(texts[at * 6 : at * 6 + 6]))
    random.integers(0, 32, 2000).astype(np.uint16).tofile("ids.bin")


def write_models():
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(32)}, unk_token="w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="w1", eos_token="w0"
    )
    words.save_pretrained("words")
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 0}
    families = {
        "llama": {},
        "cohere": {"use_qk_norm": True},
        "mixtral": {"num_local_experts": 4},
        "mamba": {"state_size": 4},
    }
    for family, extra in families.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes, **extra)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(family)
        words.save_pretrained(family)


def write_runs():
    for name, settings in RUNS.items():
        overrides = f"{COMMON} {settings}".split()
        fsdp_trainer.train({}, [*overrides, f"out=runs/{name}", "train.stop_after=2"])
        whole = fsdp_trainer.train({}, [*overrides, "out=whole"]).out
        (whole / "metrics.jsonl").rename(f"runs/{name}.jsonl")
        if name in EXPORTS:
            assert main(["export", "whole", "--out", f"exports/{name}", *EXPORTS[name]]) == 0
        shutil.rmtree(whole)


def parameters(function):
    return list(inspect.signature(function).parameters)


def interface():
    flags = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        import_module(f"fsdp_trainer.cli.{command}").add_arguments(parser)
        flags[command] = sorted(parser._option_string_actions)
    contracts = import_module("fsdp_trainer.contracts")
    names = {name: getattr(fsdp_trainer, name) for name in ("train", "load_recipe", "Result")}
    names |= {f"contracts.{name}": getattr(contracts, name) for name in ("Batch", "Output")}
    for name, method in vars(contracts.LanguageModel).items():
        if inspect.isfunction(method):
            names[f"contracts.LanguageModel.{name}"] = method
    return {
        "home": os.getcwd(),
        "flags": flags,
        "keys": {
            kind: {key.name: [key.default, *key.choices] for key in keys_of(kind).values()}
            for kind in MODELS
        },
        "recipes": recipe_names(),
        "parameters": {name: parameters(value) for name, value in names.items()},
    }


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_data()
    write_models()
    write_runs()
    Path("interface.json").write_text(json.dumps(interface()) + "\n")
