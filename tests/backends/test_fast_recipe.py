"""The method of `gpt-124m-fast` on each backend, against transformers' Qwen3 in a textbook loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.errors import UserError
from fsdp_trainer.optim import muon
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.device_spec import spec
from fsdp_trainer.tensors import read_whole
from fsdp_trainer.training.builder import build_model
from tests import runs
from tests.grids import chosen, grid
from tests.ranks import run_ranks

STEPS, SAVED, ROWS, LENGTH, WIDTH, RISE = 8, 3, 5, 16, 32, 5
SHRUNK = {"model.vocab_size": runs.VOCABULARY, "model.d_model": WIDTH, "model.d_ff": 47}
SHRUNK |= {"model.n_layers": 2, "model.n_heads": 4, "model.n_kv_heads": 2}
SHRUNK |= {"data.seq_len": LENGTH, "data.shuffle": False, "precision": "fp32", "compile": False}
SHRUNK |= {"train.steps": STEPS, "train.global_batch": ROWS, "train.micro_batch": 2}
SHRUNK |= {"optim.momentum_warmup": RISE, "checkpoint.every": SAVED, "checkpoint.keep": 3}
SHRUNK |= {"eval.every": 0, "log.every": 1}
LAYOUTS = {name: {"backend.name": name} for name in runs.BACKENDS}
LAYOUTS["split rows"] = LAYOUTS["fsdp2"] | {"backend.context_parallel": 2}
LAYOUTS["streamed"] = LAYOUTS["fsdp2"] | {"backend.offload": "all", "recompute": "full"}
LAYOUTS["fused"] = LAYOUTS["fsdp2"] | {"kernels": "fused", "compile": True}


def recipe(folder, out, **changes):
    places = {"data.train": f"{folder}/tokens.npy", "out": f"{folder}/{out}"}
    return fsdp_trainer.load_recipe("gpt-124m-fast", SHRUNK | places | changes)


def newton_schulz(matrix):
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def textbook(config):
    """Returns each step's loss and gradient norm, and the trained model."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 47, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": runs.VOCABULARY}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, rms_norm_eps=1e-5, tie_word_embeddings=True))
    first, optim = build_model(config).initial_weights(config.seed), config.optim
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        weight.data.copy_(read_whole(first, name))
    momenta = {w: torch.zeros_like(w) for name, w in weights.items() if "_proj" in name}
    groups = [{"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0}]
    groups.append({"params": [model.lm_head.weight], "weight_decay": optim.weight_decay})
    adamw = torch.optim.AdamW(groups, betas=optim.betas)
    tokens = torch.from_numpy(np.load(config.data.train).astype(np.int64))
    batches, curve = tokens.unfold(0, LENGTH + 1, LENGTH).split(ROWS), []
    for step, rows in enumerate(batches[:STEPS], 1):
        loss = F.cross_entropy(model(rows[:, :-1]).logits.mT, rows[:, 1:])
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1).item()))
        lr = optim.lr * min(1, (STEPS + 1 - step) / round(optim.decay_share * STEPS))
        for group in adamw.param_groups:
            group["lr"] = lr * (optim.base_width / WIDTH) ** 0.5
        adamw.step()
        beta = np.interp(step, [0, RISE], [0.8, 0.95])
        for weight, momentum in momenta.items():
            momentum.mul_(beta).add_((1 - beta) * weight.grad)
            update = newton_schulz((1 - beta) * weight.grad + beta * momentum)
            weight.data *= 1 - lr * optim.weight_decay
            weight.data -= lr * max(1, weight.shape[0] / weight.shape[1]) ** 0.5 * update
        model.zero_grad()
    return np.array(curve), model


def on_each_rank(folder, layouts):
    # Newton-Schulz then runs in fp32, as above. tests/optim has it in bf16.
    hardware.has_bf16 = lambda device: False
    muon.spec = lambda device: replace(spec(device), bf16=False)
    for name in layouts:
        fsdp_trainer.train(recipe(folder, name, **LAYOUTS[name]))
        dist.barrier()
        saved = f"{folder}/{name}/checkpoints/step-{SAVED:08}"
        fsdp_trainer.train(recipe(folder, f"{name}, resumed"), resume=saved)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    runs.write_tokens(folder / "tokens.npy")
    run_ranks(on_each_rank, 2, folder, chosen(request, "layout"))
    return folder


@pytest.mark.parametrize("layout", grid(LAYOUTS, runs.BACKENDS))
def test_it_follows_the_textbook_through_a_resume_and_an_export(folder, layout):
    curve, model = textbook(recipe(folder, "unused"))
    resumed, export = folder / f"{layout}, resumed", folder / f"{layout}, exported"
    np.testing.assert_allclose(runs.curve(folder / layout), curve, 1e-4)
    np.testing.assert_allclose(runs.curve(resumed)[SAVED - STEPS :], curve[SAVED:], 1e-4)

    assert main(["export", str(resumed), "--out", str(export)]) == 0
    exported, ids = AutoModelForCausalLM.from_pretrained(export), torch.arange(LENGTH)[None]
    assert type(exported) is Qwen3ForCausalLM
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gpt-124m", "gpt-1b"])
def test_the_fast_recipes_share_one_method_and_keep_their_originals_shape_and_data(name):
    plain, fast = map(fsdp_trainer.load_recipe, (name, f"{name}-fast"))
    assert fast.optim == fsdp_trainer.load_recipe("gpt-124m-fast").optim
    assert fast.model == plain.model.changed(qk_norm=True, zero_init=True)
    assert (fast.data, fast.train) == (plain.data, plain.train)


def test_adapters_on_a_new_model_are_not_silenced_by_its_zeros(tmp_path):
    runs.write_tokens(tmp_path / "tokens.npy")
    run = fsdp_trainer.train(recipe(tmp_path, "run", **{"adapter.kind": "lora", "train.steps": 2}))
    assert runs.curve(run.out)[:, 1].min() > 1e-3


@pytest.mark.parametrize("normed", [False, True])
def test_qk_norm_comes_with_the_weights_from_kind_to_kind(tmp_path, normed):
    runs.write_tokens(tmp_path / "tokens.npy")
    source = fsdp_trainer.train(recipe(tmp_path, "first", **{"model.qk_norm": normed})).out
    rows = torch.from_numpy(np.load(tmp_path / "tokens.npy").astype(np.int64))
    rows = rows.unfold(0, LENGTH + 1, LENGTH)[:ROWS]
    expected = F.cross_entropy(fsdp_trainer.load(source)[0](rows[:, :-1]).logits.mT, rows[:, 1:])
    still = {"data.train": f"{tmp_path}/tokens.npy", "train.steps": 1, "optim.lr": 0}
    still |= {key: value for key, value in SHRUNK.items() if key.startswith(("data", "train.g"))}
    for kind in ("hf", "gpt"):
        start = still | {"model.init_from": str(source), "out": f"{tmp_path}/{kind}"}
        sizes = SHRUNK if kind == "gpt" else {"model.kind": kind, "precision": "fp32"}
        result = fsdp_trainer.train("gpt-124m-fast", sizes | start)
        assert result.loss == pytest.approx(expected.item(), 1e-5), kind
        source = result.out
    wrong = {"model.init_from": str(source), "model.qk_norm": not normed}
    with pytest.raises(UserError, match=f"model.qk_norm={str(normed).lower()}"):
        fsdp_trainer.train(recipe(tmp_path, "wrong", **wrong))
