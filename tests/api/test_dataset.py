"""`dataset=`. The oracle is the same records in a JSONL file."""

import json

import datasets
import numpy as np
import pytest

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.cli.main import main
from fsdp_trainer.data.formats.dataset import DATASET, DatasetReader, giving
from fsdp_trainer.training import builder
from tests import runs

TEXTS = [f"{n} squared is {n * n}." for n in range(300)]
MANY = [f"{n:04d}" for n in range(5000)]
CHATS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}]}
    for n in range(60)
]
TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"
BYTES = ("data.tokenizer=bytes", "model.vocab_size=256")
VALIDATED = (*BYTES, "data.holdout=0.1", "eval.every=4")


def train(out, dataset, *overrides, **options):
    return runs.train("replaced.txt", out, *BYTES, *overrides, dataset=dataset, **options)


def on_a_file(folder, records, *overrides):
    (folder / "data.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    return runs.train(folder / "data.jsonl", folder / "file", *BYTES, *overrides)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return on_a_file(tmp_path_factory.mktemp("file"), [{"text": t} for t in TEXTS], *VALIDATED)


FORMS = {
    "texts": lambda: TEXTS,
    "an array": lambda: np.array(TEXTS),
    "records": lambda: tuple({"id": n, "text": t, "other": object()} for n, t in enumerate(TEXTS)),
    "a Dataset": lambda: datasets.Dataset.from_dict({"text": TEXTS[::-1]}).select(
        range(299, -1, -1)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_and_resumes_as_a_file_does(form, expected, tmp_path):
    train(tmp_path, FORMS[form](), *VALIDATED, "train.stop_after=2")
    result = train(tmp_path, FORMS[form](), *VALIDATED, resume=True)
    np.testing.assert_array_equal(runs.curve(tmp_path), runs.curve(expected.out))
    assert result.val_loss == expected.val_loss


def test_conversations(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    overrides = (f"data.chat_template={tmp_path / 'chat.jinja'}", "data.seq_len=32")
    train(tmp_path / "run", datasets.Dataset.from_list(CHATS), *overrides)
    expected = on_a_file(tmp_path, CHATS, *overrides)
    np.testing.assert_array_equal(runs.curve(tmp_path / "run"), runs.curve(expected.out))


def test_a_long_one_gives_each_text_once_an_epoch_and_is_entered_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.data.documents.WINDOW", 50_000)
    config = fsdp_trainer.load_recipe(runs.tiny(DATASET), [f"out={tmp_path}", *BYTES])
    config = config.changed({"data.seq_len": 50})
    with giving(DatasetReader(MANY)), builder.training(config) as run:
        first = run.data.read(301, 50)
        cursor = json.loads(json.dumps(run.data.cursor()))
        rest = run.data.read(198, 50)
        run.data.seek(cursor)
        assert run.data.read(198, 50).inputs.equal(rest.inputs)
    ids = [token for batch in (first, rest) for token in batch.inputs.flatten().tolist()]
    texts = bytes(ids).decode().split("\0")[:-1]
    # The epoch's last row has no target for its end, and is dropped.
    assert texts != sorted(texts) and len(set(texts) & set(MANY)) == len(texts) == 4990


def test_a_resume_needs_the_same_dataset(tmp_path, capsys):
    train(tmp_path, MANY, "train.stop_after=2")
    swapped = [*MANY[:2500], MANY[2501], MANY[2500], *MANY[2502:]]
    for changed in (MANY[:-1], [*MANY[:3333], "333x", *MANY[3334:]], swapped):
        with pytest.raises(UserError, match=r"the data has changed \(data.train"):
            train(tmp_path, changed, resume=True)
    assert main(["train", str(tmp_path), "--resume"]) == 2
    assert "dataset=DATA" in capsys.readouterr().err
    again = fsdp_trainer.train(tmp_path, ["train.stop_after=null"], resume=True, dataset=MANY)
    assert again.step == 4
    (tmp_path / "val.txt").write_text(" ".join(TEXTS))
    assert main(["eval", str(tmp_path), f"data.val={tmp_path / 'val.txt'}", "eval.tokens=64"]) == 0


def test_it_replaces_a_recipes_data_set_or_mixture(tmp_path):
    overrides = ["data.subset=sample", "data.split=train", "data.mix.web.path=absent"]
    assert train(tmp_path, TEXTS, *overrides).step == 4


@pytest.mark.parametrize(
    ("dataset", "said"),
    [
        ("data.txt", "one text or path"),
        (iter(TEXTS), "not a sequence"),
        ({"train": TEXTS}, "not a sequence"),
        (datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(), "not a sequence"),
        ([], "is empty"),
        (["fine", 7], r"dataset\[1\]: has 7 where text should be"),
        ([{"prose": "a", "verse": "b"}], "no column `text`"),
    ],
)
def test_what_is_no_dataset_is_refused(dataset, said, tmp_path):
    with pytest.raises(UserError, match=said):
        train(tmp_path / "run", dataset)
    assert not (tmp_path / "run").exists()
