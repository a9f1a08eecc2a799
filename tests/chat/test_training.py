"""Runs on conversations, against plain transformers on each conversation alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdp_trainer
from fsdp_trainer.cli.main import main
from tests import runs
from tests.chat.helpers import (
    SMOLLM2,
    TEMPLATES,
    assistant,
    numbered,
    save_llama,
    user,
    write_jsonl,
)
from tests.ranks import run_ranks

LAYOUTS = {name: f"backend.name={name}" for name in ("ddp", "fsdp2", "zero3")}
LAYOUTS["split"] = "backend.context_parallel=2"
RECORDS = numbered(8)
RATE = 0.05


def recipe(folder):
    """The conversations fill three rows, which two ranks do not divide, so an epoch is a step."""
    chats = str(folder / "chats.jsonl")
    return {
        "precision": "fp32",
        "model": {"kind": "hf", "path": str(folder / "base")},
        "data": {"train": chats, "val": str(folder / "copy.jsonl"), "seq_len": 128},
        "train": {"epochs": 2, "global_batch": 3, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "momentum": 0, "clip": 0, "weight_decay": 0},
        "eval": {"every": 2, "prompt": None},
        "log": {"every": 1},
    }


def train(folder, name, *overrides, **options):
    constant = ["optim.schedule=constant", "optim.warmup=0", f"out={folder / name}"]
    return fsdp_trainer.train(recipe(folder), [*constant, *overrides], **options)


SIX_STEPS = ("train.epochs=null", "train.steps=6", "train.global_batch=2", "data.repeat=true")


def _on_two(folder):
    for name, layout in LAYOUTS.items():
        train(folder, name, layout)
    train(folder, "six", *SIX_STEPS, "checkpoint.every=2", "checkpoint.keep=3")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_llama(folder / "base")
    for name in ("chats.jsonl", "copy.jsonl"):
        write_jsonl(folder / name, RECORDS)
    return folder


@pytest.fixture(scope="module")
def two(folder):
    run_ranks(_on_two, 2, folder)
    return folder


def alone(tokenizer, messages):
    """Gemma's format, written out piece by piece."""
    ids, labels = [tokenizer.bos_token_id], [-100]
    for message in messages:
        answers = message["role"] == "assistant"
        for text, trained in (
            (f"<start_of_turn>{'model' if answers else 'user'}\n", False),
            (message["content"] + "<end_of_turn>", answers),
            ("\n", False),
        ):
            piece = tokenizer.encode(text, add_special_tokens=False)
            ids += piece
            labels += piece if trained else [-100] * len(piece)
    return torch.tensor([ids]), torch.tensor([labels])


@pytest.fixture(scope="module")
def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    examples = [alone(tokenizer, record["messages"]) for record in RECORDS]
    counts = [int((labels != -100).sum()) for _, labels in examples]

    def loss():
        means = [model(ids, labels=labels).loss for ids, labels in examples]
        return sum(mean * count for mean, count in zip(means, counts, strict=True)) / sum(counts)

    optimizer, curve = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(2):
        (value := loss()).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        curve.append((value.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve, loss().item(), sum(counts), model.state_dict()


@pytest.mark.parametrize("backend", LAYOUTS)
def test_packed_conversations_give_the_loss_and_gradient_of_each_alone(two, reference, backend):
    curve, val_loss, trained, weights = reference
    np.testing.assert_allclose(runs.curve(two / backend), curve, 2e-5)
    assert runs.records(two / backend, "eval")[-1]["val_loss"] == pytest.approx(val_loss, 2e-5)
    assert runs.records(two / backend)[-1]["trained_tokens"] == 2 * trained
    assert main(["export", str(two / backend), "--out", str(two / f"{backend}-export")]) == 0
    exported = AutoModelForCausalLM.from_pretrained(two / f"{backend}-export")
    torch.testing.assert_close(exported.state_dict(), weights, rtol=0, atol=2e-6)


def test_a_run_of_two_ranks_resumes_on_one_to_the_same_losses(two):
    train(two, "resumed", *SIX_STEPS, resume=two / "six/checkpoints/step-00000002")
    np.testing.assert_allclose(runs.curve(two / "resumed"), runs.curve(two / "six"), 2e-5)


def test_an_export_has_the_template_that_was_used_and_stops_at_its_end_of_turn(folder):
    template = TEMPLATES / "qwen3.jinja"
    chats = write_jsonl(folder / "one.jsonl", [{"prompt": "q", "completion": "yes"}] * 12)
    learning = ("optim.name=adamw", "optim.lr=0.01", "train.epochs=null", "train.steps=25")
    data = (f"data.train={chats}", f"data.chat_template={template}", "data.repeat=true")
    train(folder, "other", *learning, *data, "eval.every=0", "train.global_batch=1")
    assert main(["export", str(folder / "other"), "--out", str(folder / "other-export")]) == 0
    assert reply(folder / "other-export", "q") == "<think>\n\n</think>\n\nyes<|im_end|>"


@pytest.mark.parametrize("data", ["chats.jsonl", "text.jsonl"])
def test_the_next_stage_keeps_the_template_and_the_stop_token(folder, tmp_path, data):
    write_jsonl(folder / "text.jsonl", [{"text": "Some words. " * 50}])
    brief = ("train.epochs=null", "train.steps=1", "train.global_batch=1", "eval.every=0")
    first = train(folder, tmp_path / "1", *brief, f"data.chat_template={TEMPLATES / 'qwen3.jinja'}")
    stage = (f"train.continue_from={first.out}", f"data.train={folder / data}", "data.val=null")
    model, tokenizer = fsdp_trainer.load(train(folder, tmp_path / "2", *brief, *stage).out)
    assert tokenizer.chat_template == (TEMPLATES / "qwen3.jinja").read_text()
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id


def test_a_run_on_bytes_keeps_its_template(folder):
    template = TEMPLATES / "mistral.jinja"
    data = [f"data.train={folder / 'chats.jsonl'}", f"data.chat_template={template}"]
    brief = ["train.steps=1", "train.global_batch=1", "eval.every=0", f"out={folder / 'bytes'}"]
    fsdp_trainer.train("demo", data + brief)
    assert main(["export", str(folder / "bytes"), "--out", str(folder / "bytes-export")]) == 0
    saved = AutoTokenizer.from_pretrained(folder / "bytes-export")
    assert saved.chat_template == template.read_text()


def reply(export, question):
    tokenizer = AutoTokenizer.from_pretrained(export)
    prompt = tokenizer.apply_chat_template(
        [user(question)], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(export)
    made = model.generate(**prompt, max_new_tokens=120, do_sample=False)
    return tokenizer.decode(made[0, prompt["input_ids"].shape[1] :])


class Averaging(torch.nn.Module):
    """Each position sees every earlier one, whatever the positions say."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = torch.nn.Embedding(300, 8), torch.nn.Linear(8, 300)

    def forward(self, ids):
        return self.head(self.embed(ids).cumsum(1) / 4)


def test_a_model_that_cannot_keep_conversations_apart_gets_one_a_row(folder, caplog):
    tokenizer, model = AutoTokenizer.from_pretrained(folder / "base"), Averaging()
    examples = [alone(tokenizer, record["messages"]) for record in RECORDS]
    logits = torch.cat([model(ids)[0, :-1] for ids, _ in examples])
    loss = F.cross_entropy(logits, torch.cat([labels[0, 1:] for _, labels in examples]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    chats = {"train": str(folder / "chats.jsonl"), "tokenizer": str(folder / "base")}
    settings = {"data": {**chats, "seq_len": 128}, "train": {"epochs": 1, "global_batch": 8}}
    overrides = [f"out={folder / 'module'}", "precision=fp32", "log.every=1"]
    fsdp_trainer.train(settings, overrides, model=Averaging())
    np.testing.assert_allclose(runs.curve(folder / "module"), [(loss.item(), norm.item())], 2e-5)
    assert "each has a row to itself" in caplog.text


def loss_on_the_recipes_style(name):
    """`os` is not among the modules that the recipe's data is made from."""
    said = "From Python's manual: Return a unicode string representing the working directory."
    messages = [user("What does `os.getcwd` do?"), assistant(said)]
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    asked = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model(ids, labels=labels).loss.item()


@pytest.mark.slow
def test_the_export_of_smollm2_chat_has_learnt_and_answers_and_stops(tmp_path):
    fsdp_trainer.train("smollm2-chat", [f"out={tmp_path / 'run'}"])
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    answer = reply(tmp_path / "export", "What does `len` do?")
    assert len(answer.split()) > 3
    assert answer.endswith("<|im_end|>")
    assert loss_on_the_recipes_style(tmp_path / "export") < 0.8 * loss_on_the_recipes_style(SMOLLM2)
