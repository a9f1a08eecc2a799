"""DPO follows TRL's DPOTrainer, when each reads the same file for itself."""

import random

import pytest

import fsdp_trainer
from tests import runs
from tests.chat.helpers import assistant, save_llama, user, write_jsonl

THEIRS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward_chosen": "rewards/chosen",
    "reward_rejected": "rewards/rejected",
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
}
STEPS, PAIRS = 20, 4


def as_messages(question, good, bad):
    prompt = [user("Hi"), assistant("Hi :)")] * (len(question) % 2) + [user(question)]
    return {"prompt": prompt, "chosen": [assistant(good)], "rejected": [assistant(bad)]}


def as_text(question, good, bad):
    """The prompt's last space and the H of one answer are one token."""
    return {"prompt": f"{question} ", "chosen": f"Hi{good}", "rejected": f"{bad}</s>"}


def as_whole_texts(question, good, bad):
    return {"chosen": f"{question} {good}", "rejected": f"{question} {bad}"}


@pytest.mark.parametrize(
    ("record", "optimizer"),
    [
        (as_messages, "adamw"),
        (as_text, "sgd"),
        pytest.param(as_whole_texts, "sgd", marks=pytest.mark.slow),
    ],
)
def test_twenty_steps_follow_trl(record, optimizer, tmp_path):
    pytest.importorskip("trl", reason="TRL is the oracle")
    from benchmarks.references import trl

    draw = random.Random(0)

    def word(letters):
        return "".join(draw.choices(letters, k=draw.randint(1, 12))) + letters[0]

    records = [record(word("xyz"), word("abc"), word("dbc")) for _ in range(STEPS * PAIRS)]
    # TRL also scores what a template prints after the end of a turn. Mistral's prints nothing.
    recipe = {
        "precision": "fp32",
        "objective": {"kind": "dpo", "beta": 0.2},
        "model": {"kind": "hf", "path": save_llama(tmp_path / "base", "mistral")},
        "data": {"train": write_jsonl(tmp_path / "pairs.jsonl", records), "shuffle": False},
        "train": {"steps": STEPS, "global_batch": PAIRS, "micro_batch": 2},
        "optim": {"name": optimizer, "lr": 1e-3, "schedule": "constant"},
        "log": {"every": 1},
    }
    if optimizer == "sgd":  # AdamW, or clipping, would hide a gradient of the wrong size.
        recipe["optim"] |= {"momentum": 0, "clip": 1e6}
    fsdp_trainer.train(recipe, [f"out={tmp_path / 'ours'}"])
    theirs = trl.train_on_pairs(fsdp_trainer.load_recipe(recipe, [f"out={tmp_path / 'trl'}"]))
    ours = runs.records(tmp_path / "ours")
    assert len(ours) == STEPS and sum(row["loss"] for row in ours[-5:]) / 5 < 0.65
    for name, their_name in THEIRS.items():
        expected = [row[their_name] for row in theirs]
        assert [row[name] for row in ours] == pytest.approx(expected, rel=1e-4, abs=1e-4), name
