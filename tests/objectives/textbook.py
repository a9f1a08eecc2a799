"""DPO and distillation in plain PyTorch, on whole logits, one sequence at a time."""

import copy
import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import fsdp_trainer
from fsdp_trainer.data.tokenizer import ByteTokenizer
from tests import runs

STEPS, ROWS, LENGTH, RATE, BETA = 4, 5, 32, 0.05, 0.3
SIZES = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
}
PREFERENCES = ("loss", "grad_norm", "reward_chosen", "reward_rejected", "margin", "accuracy")
LESSONS = ("loss", "grad_norm", "kl", "cross_entropy")


def save_model(folder, seed=0, kind="qwen3", **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | changes))
    model.save_pretrained(folder)
    ByteTokenizer().save(str(folder))
    return model.eval()


def write_pairs(path, count=STEPS * ROWS, seed=0, digits=False):
    chance = random.Random(seed)

    def text(letters):
        return "".join(chance.choices("0123456789" if digits else letters, k=chance.randint(1, 12)))

    pairs = [
        {"prompt": text("abcdef"), "chosen": " " + text("xyab"), "rejected": " " + text("uvcd")}
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


def write_tokens(path):
    tokens = np.random.default_rng(0).integers(1, 256, STEPS * ROWS * LENGTH + 1)
    np.save(path, tokens.astype(np.uint16))
    return torch.from_numpy(tokens)


def recipe(home, kind):
    is_dpo = kind == "dpo"
    return {
        "precision": "fp32",
        "compile": False,
        "model": {"path": str(home / "student")},
        "objective": {"kind": kind}
        | ({"beta": BETA} if is_dpo else {"teacher": str(home / "teacher")}),
        "data": {
            "train": str(home / ("pairs.jsonl" if is_dpo else "tokens.npy")),
            "seq_len": LENGTH,
            "shuffle": False,
            "holdout": 0,
        },
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        # AdamW would hide a gradient of the wrong size.
        "optim": {"name": "sgd", "lr": RATE, "momentum": 0, "clip": 0, "weight_decay": 0}
        | {"schedule": "constant", "warmup": 0},
        "eval": {"every": 0},
        "log": {"every": 1},
    }


def train(home, kind, out, *overrides, **options):
    return fsdp_trainer.train(recipe(home, kind), [f"out={out}", *overrides], **options)


def curve(out, keys):
    return np.array([[record[key] for key in keys] for record in runs.records(out)])


def score(model, pair, side):
    ids = torch.tensor([*(pair["prompt"] + pair[side]).encode(), 0])
    log_probs = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
    return log_probs[len(pair["prompt"]) - 1 :].sum()


def preferences(model, reference, pairs, pair_losses=lambda margins: -F.logsigmoid(margins)):
    """Returns the loss, and the other metrics in the order of PREFERENCES."""
    chosen, rejected = (
        BETA * torch.stack([score(model, p, side) - score(reference, p, side) for p in pairs])
        for side in ("chosen", "rejected")
    )
    margins = chosen - rejected
    metrics = chosen, rejected, margins, (margins > 0).float()
    return pair_losses(margins).mean(), [value.mean() for value in metrics]


def descend(model, step_loss, steps=STEPS):
    weights, rows = [p for p in model.parameters() if p.requires_grad], []
    for step in range(steps):
        loss, metrics = step_loss(step)
        grads = torch.autograd.grad(loss, weights)
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        rows.append([float(value.detach()) for value in (loss, norm, *metrics)])
        with torch.no_grad():
            for weight, grad in zip(weights, grads, strict=True):
                weight -= RATE * grad
    return np.array(rows)


def dpo(model, pairs, steps=STEPS, **options):
    model, reference = copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False)

    def step_loss(step):
        return preferences(model, reference, pairs[step * ROWS : (step + 1) * ROWS], **options)

    return descend(model, step_loss, steps)


def distill(model, teacher, tokens, temperature=1.0, weight=0.0):
    model = copy.deepcopy(model)

    def step_loss(step):
        ids = tokens[step * ROWS * LENGTH :][: ROWS * LENGTH + 1]
        inputs = ids[:-1].view(ROWS, LENGTH)
        logits = model(inputs).logits.flatten(0, 1)
        taught = teacher(inputs).logits.flatten(0, 1)[:, : logits.shape[1]].detach()
        ours = (logits / temperature).log_softmax(1)[:, : taught.shape[1]]
        kl = F.kl_div(ours, (taught / temperature).softmax(1), reduction="batchmean")
        labels = F.cross_entropy(logits, ids[1:])
        return (1 - weight) * temperature**2 * kl + weight * labels, [kl, labels]

    return descend(model, step_loss)


def assert_follows(got, expected):
    """A first step's margins are rounding alone, so its accuracy is not compared."""
    if got.shape[1] == len(PREFERENCES):
        got[0, -1] = expected[0, -1]
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
