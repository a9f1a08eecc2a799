"""The route that docs/migrating.md gives for a ckpt_last.pt, run as it is printed there."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fsdp_trainer
from tests.config.helpers import refusal

WIDTH, HEAD, FFN, VOCAB, LENGTH = 256, 128, 32, 50, 12


def old_weights():
    shapes = {
        "tok_embeddings": (VOCAB, WIDTH),
        "norm": (WIDTH,),
        "layers.0.attention_norm": (WIDTH,),
        "layers.0.ffn_norm": (WIDTH,),
        "layers.0.attention.wq": (WIDTH, WIDTH),
        "layers.0.attention.wk": (HEAD, WIDTH),
        "layers.0.attention.wv": (HEAD, WIDTH),
        "layers.0.attention.wo": (WIDTH, WIDTH),
        "layers.0.feed_forward.w1": (FFN, WIDTH),
        "layers.0.feed_forward.w3": (FFN, WIDTH),
        "layers.0.feed_forward.w2": (WIDTH, FFN),
    }
    torch.manual_seed(0)
    weights = {f"{n}.weight": 0.1 * torch.randn(s) + (len(s) == 1) for n, s in shapes.items()}
    return weights | {"output.weight": weights["tok_embeddings.weight"]}


def old_loss(weights, tokens):
    """A Llama that rotates neighbouring features, as complex numbers."""
    w = {name.split(".")[-2]: value for name, value in weights.items()}
    angles = torch.arange(LENGTH)[:, None] / 10_000 ** (torch.arange(0, HEAD, 2) / HEAD)

    def heads(x, rotate=False):
        x = x.view(LENGTH, -1, HEAD).transpose(0, 1).contiguous()
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)
        return (torch.view_as_real(turned).flatten(-2) if rotate else x).expand(2, -1, -1)

    x = w["tok_embeddings"][tokens[:-1]]
    h = F.rms_norm(x, [WIDTH], w["attention_norm"], 1e-5)
    q, k, v = heads(h @ w["wq"].T, True), heads(h @ w["wk"].T, True), heads(h @ w["wv"].T)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + mixed.transpose(0, 1).flatten(1) @ w["wo"].T
    h = F.rms_norm(x, [WIDTH], w["ffn_norm"], 1e-5)
    x = x + (F.silu(h @ w["w1"].T) * (h @ w["w3"].T)) @ w["w2"].T
    logits = F.rms_norm(x, [WIDTH], w["norm"], 1e-5) @ w["output"].T
    return F.cross_entropy(logits, tokens[1:]).item()


def test_converted_weights_give_the_old_models_loss(tmp_path, monkeypatch):
    page = (Path(__file__).resolve().parents[2] / "docs/migrating.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    weights, tokens = old_weights(), torch.randint(VOCAB, (100,))
    states = {"numpy_rng_state": np.random.get_state(), "python_rng_state": random.getstate()}
    torch.save({"model": weights, "model_config": {}, "step": 9} | states, "ckpt_last.pt")
    np.save("tokens.npy", tokens.numpy())
    recipe = {
        "precision": "fp32",
        "model": {"vocab_size": VOCAB, "d_model": WIDTH, "n_layers": 1, "d_ff": FFN},
        "data": {"train": "tokens.npy", "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": 1, "global_batch": 1},
    }
    heads = ["model.n_heads=2", "model.n_kv_heads=1"]

    message = refusal(fsdp_trainer.train, recipe, [*heads, "model.init_from=ckpt_last.pt"])
    assert "ckpt_last.pt" in message
    assert "migrating.md" in message

    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    fsdp_trainer.train(recipe, [*heads, "out=run", "model.init_from=weights.safetensors"])
    records = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    loss = next(record["loss"] for record in records if record["kind"] == "train")
    assert loss == pytest.approx(old_loss(weights, tokens[: LENGTH + 1]), rel=1e-5)
