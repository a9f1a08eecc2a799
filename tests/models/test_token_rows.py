"""Rows of tokens that train beside adapters, against peft's trainable tokens."""

import json

import numpy as np
import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model

from fsdp_trainer.config.adapter import AdapterConfig
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.custom.model import wrap
from fsdp_trainer.tensors import InMemory, read_whole
from fsdp_trainer.training.builder.stored import open_stored
from fsdp_trainer.transforms.adapters import add_adapters
from fsdp_trainer.transforms.token_rows import WithOffsets
from tests import runs
from tests.export.helpers import (
    IDS,
    ROWS,
    evaluate,
    export,
    loss_of,
    reopen,
    save,
    tensors_of,
    train,
    words,
)
from tests.ranks import run_ranks

TOKENS, STEPS, BATCH, RATE = sorted({63, *IDS[:3].tolist()}), 3, 2, 0.1
LORA = {"adapter.kind": "lora", "adapter.rank": 4, "compile": False}
SGD = {
    **LORA,
    "adapter.tokens": TOKENS,
    "train.steps": STEPS,
    "train.global_batch": BATCH,
    "optim.name": "sgd",
    "optim.lr": RATE,
    "optim.momentum": 0.9,
    "optim.clip": 0,
    "optim.schedule": "constant",
    "log.every": 1,
}
BASES = {
    "tied": ("gemma2", {"final_logit_softcapping": 2.0}),  # It scales its embedding, too.
    "untied": ("phi", {"tie_word_embeddings": False}),  # Its head has a bias.
}
QUICK = [("tied", {"backend.name": "fsdp2"}), ("untied", {"backend.name": "zero3"})]
SLOW = [
    *[("tied", {"backend.name": name}) for name in ("ddp", "zero2", "zero3")],
    *[("untied", {"backend.name": "fsdp2", "backend.offload": to}) for to in ("none", "all")],
]
TEMPLATE = (
    "{% for m in messages %}{{ 'w11 ' if m.role == 'assistant' else 'w10 ' }}{{ m.content }} w12 "
    "{% endfor %}{% if add_generation_prompt %}w11 {% endif %}{% if tools %}w13{% endif %}"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("rows")
    for name, (kind, changes) in BASES.items():
        save(home / name / "base", kind, **changes)
        np.save(home / name / "ids.npy", IDS)
    return home


def peft_loop(home, kind):
    """Only the random factor is ours: that of a run which has not moved."""
    still = home / f"still-{kind}"
    if not still.exists():
        train(home, SGD | {"adapter.kind": kind, "optim.lr": 0.0, "train.steps": 1}, still.name)
    first, base = open_stored(str(still)).checkpoint.section("weights"), reopen(home / "base")
    tables = ["embed_tokens"] if base.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
    options = {"use_dora": kind == "dora", "trainable_token_indices": dict.fromkeys(tables, TOKENS)}
    model = get_peft_model(
        base, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **options)
    )
    for name, value in base.named_parameters():
        if ".lora_A." in name:
            value.data.copy_(read_whole(first, name))
    trained, records = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.SGD(trained, RATE, momentum=0.9)
    for batch in ROWS.split(BATCH)[:STEPS]:
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        records.append([loss.item(), torch.nn.utils.get_total_norm([p.grad for p in trained])])
        optimizer.step()
        optimizer.zero_grad()
    return records, model(ROWS[-1:]).logits


def assert_follows_peft(run, kind="lora"):
    records, logits = peft_loop(run.parent, kind)
    np.testing.assert_allclose(runs.curve(run), records, rtol=1e-4)
    adapted = PeftModel.from_pretrained(reopen(run.parent / "base"), export(run, "--adapter"))
    for model in (reopen(export(run)), adapted):
        torch.testing.assert_close(model(ROWS[-1:]).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("base", "kind", "fused"),
    [("tied", "lora", True), ("untied", "dora", True), ("untied", "lora", False)],
)
def test_a_resumed_run_and_both_its_exports_follow_peft(home, base, kind, fused):
    changes = SGD | {"adapter.kind": kind, "model.fused_loss": fused}
    train(home / base, changes | {"train.stop_after": 1}, kind)
    with pytest.raises(UserError, match="adapter.tokens"):
        train(home / base, changes | {"adapter.tokens": [1]}, kind, resume=True)
    run = train(home / base, changes | {"adapter.tokens": None}, kind, resume=True).out
    assert_follows_peft(run, kind)


def _train_on_ranks(home, cases):
    for base, changes in cases:
        train(home / base, SGD | changes, "-".join(changes.values()))


@pytest.mark.slow
@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_two_ranks_follow_peft(home, cases):
    run_ranks(_train_on_ranks, 2, home, cases)
    for base, changes in cases:
        assert_follows_peft(home / base / "-".join(changes.values()))


@pytest.mark.parametrize("changes", [{"adapter.base": "nf4"}, {"model.kind": "gpt"}])
def test_only_the_chosen_rows_move_and_the_export_is_the_run(tmp_path, capsys, changes):
    save(base := tmp_path / "base", tie_word_embeddings=False)
    if "model.kind" in changes:
        sizes = {"d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "d_ff": 48}
        sizes |= {"tie_embeddings": False, "vocab_size": 64, "init_from": str(base), "path": None}
        changes = changes | {f"model.{key}": value for key, value in sizes.items()}
    run = train(tmp_path, SGD | changes).out
    out, before = export(run), tensors_of(base)
    for name, wanted in {
        "model.embed_tokens.weight": TOKENS[:-1],
        "lm_head.weight": TOKENS,
    }.items():
        assert (tensors_of(out)[name] != before[name]).any(1).nonzero().flatten().tolist() == wanted
    assert loss_of(reopen(out)) == pytest.approx(evaluate(capsys, run, tmp_path), 1e-5)


def test_any_range_of_a_merged_table_can_be_read():
    table, offsets = torch.randn(4, 3), torch.randn(2, 3)
    source = WithOffsets(InMemory({"t.weight": table, "t.lora_tokens.weight": offsets}), (1, 3))
    wanted = table.clone()
    wanted[[1, 3]] += offsets
    for start in range(12):
        for stop in range(start, 13):
            assert torch.equal(source.read("t.weight", start, stop), wanted.flatten()[start:stop])


def _chat_base(folder, change):
    model, tokenizer = save(folder, tie_word_embeddings=True), words()
    change(model.get_input_embeddings().weight.data)
    model.save_pretrained(folder)
    tokenizer.add_tokens(["w10", "w11", "w12", "w13", "w14"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def _data(home, record):
    (path := home / f"{next(iter(record))}.jsonl").write_text(f"{json.dumps(record)}\n" * 200)
    return {"data.train": str(path)}


def _chat(home):
    turns = [{"role": "user", "content": "w20"}, {"role": "assistant", "content": "w30 w31"}]
    return _data(home, {"messages": turns})


def _chosen(run):
    return yaml.safe_load((run / "config.yaml").read_text())["adapter"]["tokens"]


def _alike(table):
    table[10:15] = table[63] + 0.01 * torch.randn(5, table.shape[1])


def test_a_tuned_base_ends_its_turn(tmp_path):
    def unseen(table):
        table[10:15] = table[50:] = table[10].clone()

    _chat_base(tmp_path / "base", unseen)
    run = train(tmp_path, LORA | _chat(tmp_path) | {"train.steps": 60}).out
    logits = reopen(export(run))(torch.tensor([[10, 20, 12, 11, 30, 31]])).logits
    assert logits[0, -1].softmax(0)[12] > 0.5


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (_alike, [10, 11, 12, 13]),
        (lambda table: table[12].mul_(0.01), [12]),
        (lambda table: table[11].copy_(table.add_(1).mean(0)), [11]),
        (lambda table: None, []),
    ],
)
def test_the_templates_tokens_train_if_the_base_never_learnt_them(tmp_path, change, wanted):
    _chat_base(tmp_path / "base", change)
    assert _chosen(train(tmp_path, LORA | _chat(tmp_path)).out) == wanted


def test_text_leaves_the_templates_tokens_so_a_stage_of_chat_is_refused(tmp_path):
    _chat_base(tmp_path / "base", _alike)
    first = train(tmp_path, LORA | _data(tmp_path, {"text": "w5 w14 w6"}), "first").out
    assert _chosen(first) == [14]
    with pytest.raises(UserError, match=r"model.init_from, or set adapter.tokens=\[14\]"):
        train(tmp_path, _chat(tmp_path) | {"train.continue_from": str(first)})


@pytest.mark.parametrize("place", ["base", "larger"])
def test_a_token_that_was_added_in_a_spare_row_trains(tmp_path, place):
    save(tmp_path / "base", vocab_size=72)
    (tokenizer := words()).add_tokens(["fresh"])
    tokenizer.save_pretrained(tmp_path / place)
    # A tokenizer other than the base's shows what is new, even if the data's start does not.
    data = _data(tmp_path, {"text": "w5 fresh" if place == "base" else "w5 w6"})
    assert _chosen(
        train(tmp_path, LORA | data | {"data.tokenizer": str(tmp_path / place)}).out
    ) == [64]


def test_rows_that_the_model_would_not_use_are_refused():
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(9, 4)
            self.layers = torch.nn.ModuleList(
                torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in "ab"
            )

        def forward(self, ids):
            return self.layers[1](self.layers[0](self.table(ids))) @ self.table.weight.T

    for token, cause in ((3, "does not call a plain embedding and head"), (9, "ids end at 8")):
        with pytest.raises(UserError, match=cause):
            add_adapters(wrap(Tied()), AdapterConfig(kind="lora", tokens=(token,)))


class _Scaled(torch.nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class _OwnLookup(torch.nn.Embedding):
    def forward(self, ids):
        return super().__getattr__("weight")[ids]


def test_an_embedding_of_another_class_must_get_its_rows_from_torchs():
    def adapt(embedding):
        layers = [torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in "ab"]
        module = torch.nn.Sequential(
            embedding(9, 4), torch.nn.Sequential(*layers), torch.nn.Linear(4, 9)
        )
        add_adapters(model := wrap(module), AdapterConfig(kind="lora", tokens=(3,)))
        return model.wrapped[0]

    assert adapt(_Scaled).lora_tokens.ids.tolist() == [3]
    with pytest.raises(UserError, match="does not call a plain embedding"):
        adapt(_OwnLookup)


def test_a_module_from_from_pretrained_gets_its_trained_rows_back(tmp_path):
    before = save(tmp_path / "base", tie_word_embeddings=True).lm_head.weight
    model = reopen(tmp_path / "base")
    train(tmp_path, SGD | {"model.kind": None, "model.path": None}, model=model)
    assert (model.lm_head.weight != before).any(1).nonzero().flatten().tolist() == TOKENS
