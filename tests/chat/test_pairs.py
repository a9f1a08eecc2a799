"""Preference records become one row for each pair, or are refused with the cause."""

import csv
import itertools
import json
import logging
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fsdp_trainer
from fsdp_trainer.cli.main import main
from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.data import left_out, load_tokenizer, open_training, open_validations
from fsdp_trainer.data.chat import pydoc
from fsdp_trainer.data.chat import source as chat_source
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.data.stages import Reading, carried_cursor
from fsdp_trainer.errors import UserError
from tests import runs
from tests.chat.helpers import (
    TEMPLATES,
    assistant,
    call,
    save_llama,
    system,
    tokenizer,
    user,
    write_jsonl,
)

LENGTH = 96
BYTES = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    loaded = {}
    for style in ("gemma", "qwen3", None):
        tokenizer(style).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        loaded[style] = load_tokenizer(str(folder))
    return loaded


@pytest.fixture
def gemma(tokenizers):
    return tokenizers["gemma"]


@pytest.fixture
def file(tmp_path):
    names = itertools.count()
    return lambda *records: write_jsonl(tmp_path / f"pairs{next(names)}.jsonl", records)


def config_of(path, **keys):
    return DataConfig(**{"train": path and str(path), "seq_len": LENGTH, "shuffle": False, **keys})


def training(path, words=BYTES, epochs=None, pairs=True, **keys):
    reading = {"tokenizer": words, "vocab_size": words.vocab_size, "lanes": False, "pairs": pairs}
    return open_training(config_of(path, **keys), seed=0, epochs=epochs, **reading)


def validation(path, words=BYTES, **keys):
    reading = {"tokenizer": words, "vocab_size": words.vocab_size, "lanes": False, "pairs": True}
    return open_validations(config_of(path, **keys), **reading)[""]


def sides(batch, words=BYTES):
    """Each pair's two texts up to their last target, with «» around the targets."""
    assert batch.positions is None
    texts = []
    for inputs, targets in zip(*(one.view(2 * len(one), -1) for one in batch[:2]), strict=True):
        first, last = (targets != IGNORE).nonzero()[[0, -1], 0].tolist()
        assert targets[first : last + 1].tolist() == inputs[first + 1 : last + 2].tolist()
        answer = words.decode(targets[first : last + 1].tolist())
        texts.append(f"{words.decode(inputs[: first + 1].tolist())}«{answer}»")
    return list(zip(texts[::2], texts[1::2], strict=True))


def everything(data, words=BYTES, length=LENGTH):
    batches = iter(lambda: data.read(1, length), None)
    return [pair for batch in batches for pair in sides(batch, words)]


def numbered(count, prompts=None):
    return [
        {
            "prompt": f"q{n % (prompts or count)}:",
            "chosen": f" yes{n}",
            "rejected": " no" * (n % 3 + 1),
        }
        for n in range(count)
    ]


def test_a_row_is_the_chosen_side_and_then_the_rejected_one(file):
    data = training(file({"prompt": "ab", "chosen": "c", "rejected": "de"}), seq_len=6)
    batch, (a, b, c, d, e), no = data.read(1, 6), b"abcde", IGNORE
    assert batch.inputs.tolist() == [[a, b, c, 0, 0, 0, a, b, d, e, 0, 0]]
    # The end of a text is a target, although its id is also that of the padding.
    assert batch.targets.tolist() == [[no, c, 0, no, no, no, no, d, e, 0, no, no]]
    assert batch.positions is None and data.metrics() == {"trained_tokens": 5}


ASKED = [user("Q")]
GOOD, BAD = [assistant("good")], [assistant("bad")]
WHOLE = {"chosen": ASKED + GOOD, "rejected": ASKED + BAD}
TEXTS = {"chosen": "good", "rejected": "bad"}


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, {}),
        (WHOLE, {}),
        ({"prompt": "Q", "messages": ASKED + GOOD, "score_chosen": 8.0, **WHOLE}, {}),
        ({"prompt": ASKED, **WHOLE}, {}),
        ({"prompt": "Q", "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": ASKED, **TEXTS}, {}),
        ({"prompt": "Q", "response": "other", "reasoning": "a judge's", "label": 0, **TEXTS}, {}),
        ({"instruction": "Q", "input": "", "output": "other", **TEXTS}, {}),
        ({"instruction": "Q", "chosen_response": "good", "rejected_response": "bad"}, {}),
        ({"system": "", "question": "Q", **TEXTS}, {}),
        ({" Prompt": "Q", "CHOSEN": "good", "Rejected": "bad"}, {}),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "good"},
                "rejected": {"from": "gpt", "value": "bad"},
            },
            {},
        ),
        ({"a": "Q", "b": "good", "c": "bad"}, {"prompt": "a", "chosen": "b", "rejected": "c"}),
        ({"m": ASKED, **TEXTS}, {"messages": "m"}),
        (
            {"instruction": "Q", "output": ["good", "bad"]},
            {"chosen": "output.0", "rejected": "output.1"},
        ),
        (
            {"prompt": "Q", "chosen": "bad", "rejected": "good"},
            {"chosen": "rejected", "rejected": "chosen"},
        ),
    ],
)
def test_every_layout_gives_the_same_pair(record, columns, file, gemma):
    prompt = "<s><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n"
    assert everything(training(file(record), gemma, columns=columns), gemma) == [
        (f"{prompt}«good<end_of_turn>»", f"{prompt}«bad<end_of_turn>»")
    ]


def test_tables_give_the_same_pairs(file, gemma, tmp_path):
    records = [{"id": n, "question": f"Q{n}", "chosen": GOOD, "rejected": BAD} for n in range(3)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as out:
        csv.writer(out).writerows([records[0], *(record.values() for record in records)])
    expected = everything(training(file(*records), gemma), gemma)
    assert len(expected) == 3
    for name in ("a.parquet", "a.csv"):
        assert everything(training(tmp_path / name, gemma), gemma) == expected


EARLIER = [system("S"), user("A"), assistant("B"), user("Q")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": EARLIER, "chosen": GOOD, "rejected": BAD},
        {"chosen": EARLIER + GOOD, "rejected": EARLIER + BAD},
        {"prompt": EARLIER[:1], "chosen": EARLIER[1:] + GOOD, "rejected": EARLIER[1:] + BAD},
        {"system": "S", "history": [["A", "B"]], "instruction": "Q", **TEXTS},
    ],
)
def test_earlier_answers_are_part_of_the_prompt(record, file, tokenizers):
    words = tokenizers["qwen3"]
    (pair,) = everything(training(file(record), words), words)
    prompt = words.pretrained.apply_chat_template(
        EARLIER, tokenize=False, add_generation_prompt=True
    )
    for text, answer in zip(pair, (GOOD, BAD), strict=True):
        whole = words.pretrained.apply_chat_template(EARLIER + answer, tokenize=False)
        assert text == f"{prompt}«{whole.removeprefix(prompt).rstrip()}»"


def test_tools_and_variables_reach_the_template(file, tokenizers):
    words = load_tokenizer(tokenizers["qwen3"].pretrained.name_or_path)
    words.pretrained.chat_template = "{{ mood }}" + words.pretrained.chat_template
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    record = {
        "prompt": ASKED,
        "chosen": [assistant("", tool_calls=[call("add", x=1)])],
        "rejected": BAD,
        "tools": json.dumps(tools),
        "chat_template_kwargs": {"mood": "calm"},
    }
    ((chosen, rejected),) = everything(training(file(record), words, seq_len=999), words, 999)
    prompt = words.pretrained.apply_chat_template(
        ASKED, tools=tools, tokenize=False, add_generation_prompt=True, mood="calm"
    )
    assert prompt.startswith("calm") and '"add"' in prompt
    assert chosen.startswith(f"{prompt}«") and chosen.endswith("</tool_call><|im_end|>»")
    assert rejected.startswith(f"{prompt}«") and rejected.endswith("bad<|im_end|>»")


HUMAN = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("Sky is", " blue", " red"), ("Sky is", " blue", " red")),
        ((None, "Sky is blue", "Sky is red"), ("Sky is", " blue", " red")),
        (("Sky is", "Sky is blue", "Sky is red"), ("Sky is", " blue", " red")),
        ((None, "Sky is", "Sky is red"), ("Sky is", "", " red")),
        ((None, f"{HUMAN} I do", f"{HUMAN} I am"), (HUMAN, " I do", " I am")),
        (("<s>a\n", "b</s>", "c</s></s>\n"), ("a\n", "b", "c")),
        (("a[/INST]", "b", "c"), ("a[/INST]", "b", "c")),
        # The space and the H are one token, so the other answer begins with the space too.
        (("Say ", "Hi", "no"), ("Say", " Hi", " no")),
    ],
)
def test_text_that_continues_gets_one_bos_one_eos_and_no_template(texts, expected, file, gemma):
    record = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
    prompt, *answers = expected
    assert everything(training(file(record), gemma), gemma) == [
        tuple(f"<s>{prompt}«{answer}</s>»" for answer in answers)
    ]


def test_all_the_texts_of_a_source_are_read_in_one_way(file, tokenizers, gemma, caplog):
    path = file(*({"prompt": prompt, **TEXTS} for prompt in ("a\n", "b")))
    with caplog.at_level(logging.INFO):
        pairs = everything(training(path, gemma), gemma)
    assert all("<start_of_turn>model" in chosen for chosen, _ in pairs) and len(pairs) == 2
    assert "goes through the chat template" in caplog.text
    bare = tokenizers[None]
    assert everything(training(path, bare), bare)[1] == ("<s>b«good</s>»", "<s>b«bad</s>»")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "is not a preference record.*\n.*objective.kind=lm"),
        ({"messages": ASKED + GOOD}, "it has no `chosen`"),
        ({"prompt": "Q", "chosen": "a"}, "it has no `rejected`"),
        ({"prompt": "Q", "completion": "a", "label": True}, "as KTO takes it"),
        ({"ask": "Q", **TEXTS}, "share no start.*\n.*data.columns.prompt"),
        ({"ask": "Q", "chosen": GOOD, "rejected": BAD}, "nothing as `prompt`"),
        ({**WHOLE, "rejected": [user("R"), *BAD]}, "differ before their last message"),
        ({**WHOLE, "rejected": ASKED}, "no answer of the assistant at the end of `rejected`"),
        ({"messages": ASKED + GOOD, **TEXTS}, "has an answer at the end of `messages`"),
        ({"prompt": "Q", "chosen": 0, "rejected": 1}, "has 0 as `chosen`"),
        ({"prompt": "Q ", "images": ["a.png"], **TEXTS}, "has `images`"),
        ({"prompt": "Q ", "weight": 0.5, **TEXTS}, "weight other than 0 or 1"),
        ({"prompt": "\ud800 ", **TEXTS}, "surrogate"),
        (["a", "b"], "should be an object"),
    ],
)
def test_a_record_that_is_no_pair_is_refused_or_skipped(record, cause, file, gemma):
    path = file(WHOLE, record)
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        training(path, gemma)
    data = training(path, gemma, bad_records=1)
    assert len(everything(data, gemma)) == 1 and data.metrics()["bad_records"] == 1


def test_pairs_that_teach_nothing_or_do_not_fit_are_counted(file, gemma):
    path = file(
        WHOLE,
        {**WHOLE, "rejected": ASKED + GOOD},
        {**WHOLE, "rejected": [*ASKED, assistant("good ")]},  # The template trims it.
        {**WHOLE, "rejected": [*ASKED, assistant("")]},
        {**WHOLE, "rejected": None},
        {**WHOLE, "weight": 0},
        {"prompt": "Q", **TEXTS},
        {"prompt": "", "chosen": "It is", "rejected": "It is not"},
        {"chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": " ", "rejected": "b"},
        {**WHOLE, "rejected": [*ASKED, assistant("a" * LENGTH)]},
        {"chosen": "a " + "b" * 300_000, "rejected": "a c"},
    )
    with pytest.raises(UserError, match=r"leaves out 10 of 12 records(.|\n)*data.seq_len="):
        training(path, gemma)
    data = training(path, gemma, max_left_out=0.9)
    assert data.tokens_per_epoch() == 2 * LENGTH and len(everything(data, gemma)) == 2
    assert left_out(data.cursor()) == [
        "data.train: left out 10 of 12 records (83.3%): 8 with nothing to train on, 2 too long."
    ]


def test_other_kinds_of_data_are_refused(file, tmp_path, gemma):
    (tmp_path / "a.txt").write_text("Some text.")
    np.save(tmp_path / "a.npy", np.arange(200, dtype=np.uint16))
    for path, kind in ((tmp_path / "a.txt", "text"), (tmp_path / "a.npy", "tokens")):
        with pytest.raises(UserError, match=f"holds {kind}, and objective.kind=dpo takes"):
            training(path)
    with pytest.raises(UserError, match="need a chat template"):
        training(file(WHOLE))
    with pytest.raises(UserError, match="Set data.train_on=assistant"):
        training(file(WHOLE), gemma, train_on="all")
    with pytest.raises(UserError, match="Set objective.kind=dpo"):
        training(file(WHOLE), gemma, pairs=False)
    with pytest.raises(UserError, match="holds conversations or pairs"):
        prepare([file(WHOLE)], "bytes", tmp_path / "out")


def test_every_epoch_has_each_pair_once_and_a_cursor_gives_the_same_again(file, monkeypatch):
    monkeypatch.setattr(chat_source, "ROUND_ROWS", 2)
    monkeypatch.setattr("fsdp_trainer.data.documents.CHUNK", 500)
    path = file(*numbered(60))
    data = training(path, shuffle=True, epochs=2)
    assert data.tokens_per_epoch() == 60 * LENGTH
    cursors, batches = [], []
    for _ in range(24):
        cursors.append(json.loads(json.dumps(data.cursor())))
        batches.append(sides(data.read(5, LENGTH)))
    read, in_order = list(itertools.chain(*batches)), everything(training(path))
    assert sorted(read[:60]) == sorted(read[60:]) == sorted(in_order)
    assert in_order != read[:60] != read[60:]
    for reader, step in itertools.product(
        (data, training(path, shuffle=True, epochs=2)), (13, 0, 7)
    ):
        reader.seek(cursors[step])
        assert [sides(reader.read(5, LENGTH)) for _ in range(8)] == batches[step : step + 8]
        assert reader.cursor() == cursors[step + 8]


def test_a_run_may_use_every_pair_and_no_more(file):
    data = training(file(*numbered(12)))
    data.read(4, LENGTH)
    data.require_enough(8 * LENGTH, 4)
    with pytest.raises(
        UserError, match="has 8 pairs left, and the run needs 12.*after step 2 of 3"
    ):
        data.require_enough(12 * LENGTH, 4)


@pytest.mark.parametrize(
    ("count", "prompts", "least", "most"), [(60, 20, 2, 2), (1500, 500, 35, 65)]
)
def test_no_prompt_lies_on_both_sides_of_the_holdout(count, prompts, least, most, file):
    path = file(*numbered(count, prompts))
    trained = everything(training(path, holdout=0.1))
    batches = validation(path, holdout=0.1).batches(4, LENGTH, None)
    held = [pair for batch in batches for pair in sides(batch)]
    ours, theirs = ({chosen.partition("«")[0] for chosen, _ in part} for part in (trained, held))
    assert len(trained) + len(held) == count and not ours & theirs and least <= len(theirs) <= most


def test_a_mixture_shares_out_pairs_whatever_their_lengths(file):
    long = file({"prompt": "long " * 15, "chosen": "a", "rejected": "b"})
    data = training(None, mix={"a": {"path": file(*numbered(5)), "weight": 3}, "b": {"path": long}})
    assert sum("long" in chosen for chosen, _ in sides(data.read(40, LENGTH))) == 10


def test_a_stage_of_pairs_goes_on_only_from_a_stage_of_pairs(file, gemma):
    path = file(*({"prompt": f"Q{n}", **TEXTS} for n in range(30)))

    def reading(data):
        return Reading(data.fingerprint(), data.cursor())

    imitated = training(path, gemma, pairs=False, columns={"completion": "chosen"})
    first, longer = training(path, gemma), training(path, gemma, seq_len=2 * LENGTH)
    imitated.read(2, LENGTH)
    assert carried_cursor(reading(imitated), reading(first), 2) is None
    first.read(6, LENGTH)
    longer.seek(carried_cursor(reading(first), reading(longer), 2))
    assert sides(longer.read(2, 2 * LENGTH), gemma) == sides(first.read(2, LENGTH), gemma)


def test_show_prints_both_answers(file, tmp_path, capsys):
    path = file({"prompt": "Sky is", "chosen": " blue", "rejected": " red"})
    keys = [f"model.path={save_llama(tmp_path / 'base')}", f"data.train={path}", "data.seq_len=16"]
    capsys.readouterr()
    assert main(["show", "smollm2-chat", "objective.kind=dpo", "data.holdout=0", *keys]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Pair 1, chosen: 6 of 16 tokens are trained on.",
        "        | <s>Sky is",
        "  train |  blue</s>",
        "  -- padding: 3 tokens",
        "Pair 1, rejected: 5 of 16 tokens are trained on.",
        "        | <s>Sky is",
        "  train |  red</s>",
        "  -- padding: 4 tokens",
    ]


def test_the_pairs_made_from_docstrings_ask_each_question_once():
    asked = [record["prompt"] for record in pydoc.pairs()]
    assert len(set(asked)) == len(asked) > 640
    for record in pydoc.pairs():
        assert "`help(" in record["chosen"] and "`help(" not in record["rejected"]


@pytest.mark.slow
def test_the_stages_follow_each_other_to_an_export(tmp_path):
    base, chat, prefer = save_llama(tmp_path / "base", None), tmp_path / "chat", tmp_path / "prefer"
    short = ["precision=fp32", "train.steps=2", "data.max_left_out=1", "eval.tokens=1024"]
    template = f"data.chat_template={TEMPLATES / 'gemma.jinja'}"
    fsdp_trainer.train("smollm2-chat", [f"model.path={base}", template, f"out={chat}", *short])
    later = [f"model.init_from={chat}", f"out={prefer}", "data.seq_len=256", "log.every=1"]
    fsdp_trainer.train("smollm2-dpo", [*later, *short])
    first, second = runs.records(prefer)
    assert first["loss"] == pytest.approx(math.log(2)) and second["margin"] != 0
    assert "val_accuracy" in runs.records(prefer, "eval")[-1]
    assert main(["export", str(prefer), "--out", str(tmp_path / "model")]) == 0
    exported = load_tokenizer(str(tmp_path / "model")).pretrained
    assert exported.chat_template == tokenizer("gemma").chat_template
