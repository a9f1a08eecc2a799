"""Writes the runs and the interface that test_released.py holds later versions to.

Run it once for each release, with that release installed: `python store.py NEW_FOLDER`.
"""

import argparse
import hashlib
import inspect
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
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
CHAT = "model.path=llama data.train=chats.jsonl data.chat_template=turns.jinja"
LORA = "adapter.kind=lora adapter.rank=2 optim.lr=0.002"
RUNS = {
    "text": f"{SIZES} model.rope_theta=50",
    "prepared": f"{SIZES} data.train=prepared",
    "mixture": f"{SIZES} data.train=null data.mix.a.path=text.jsonl data.mix.b.path=ids.bin",
    "stage": "train.continue_from=runs/text",
    "chat": CHAT,
    "lora": f"{CHAT} {LORA}",
    "lora-grown": f"{CHAT} {LORA} model.vocab_size=36",
    "lora-on-run": f"{SIZES} {LORA} model.init_from=runs/text",
    "nf4-experts": f"model.path=mixtral {LORA} adapter.base=nf4",
}
EXPORTS = ("text", "chat", "lora", "lora-grown", "lora-on-run", "nf4-experts")
TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} w5 "
    "{% endfor %}{% if add_generation_prompt %}w4 {% endif %}"
)
HOME = "/stored"
"""Stands for the folder in which the runs were made."""


def write_data():
    random = np.random.default_rng(0)
    texts = [
        " ".join(f"w{i}" for i in random.integers(10, 32, n)) for n in random.integers(2, 30, 60)
    ]
    chats = [
        [{"role": "user", "content": text[:11]}, {"role": "assistant", "content": text[-7:]}]
        for text in texts
    ]
    for name, key, values in (("text", "text", texts), ("chats", "messages", chats)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({key: v}) + "\n" for v in values))
    Path("turns.jinja").write_text(TEMPLATE)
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
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("llama")
    words.save_pretrained("llama")
    # NF4's groups of 64 fit each expert's gate and up, but straddle the experts' down matrices.
    sizes |= {"intermediate_size": 4, "num_local_experts": 4}
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained("mixtral")
    words.save_pretrained("mixtral")


def write_runs():
    """Each stopped after step 2, with its export, and the metrics of a run that did not stop."""
    assert main(["prepare", "text.jsonl", "--tokenizer", "words", "--out", "prepared"]) == 0
    for name, settings in RUNS.items():
        overrides = f"{COMMON} {settings}".split()
        fsdp_trainer.train({}, [*overrides, f"out=runs/{name}", "train.stop_after=2"])
        whole = fsdp_trainer.train({}, [*overrides, "out=whole"]).out
        (whole / "metrics.jsonl").rename(f"runs/{name}.jsonl")
        shutil.rmtree(whole)
        if name in EXPORTS:
            assert main(["export", f"runs/{name}", "--out", f"exports/{name}"]) == 0


def move(folder, old, new):
    """Make it seem that the runs were written in `new`, since they record absolute paths."""
    for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        text = path.read_text().replace(old, new)
        if path.match("checkpoints/*/manifest.json"):
            body = {key: value for key, value in json.loads(text).items() if key != "sha256"}
            digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
            text = json.dumps({**body, "sha256": digest})
        path.write_text(text)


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
    for name, method in inspect.getmembers(contracts.LanguageModel, inspect.isfunction):
        if method.__module__ == contracts.__name__:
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
    move(Path(), os.getcwd(), HOME)
