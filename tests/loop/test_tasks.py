"""`eval.tasks` against lm-eval's own `hf` model on the export."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdp_trainer import load_recipe
from fsdp_trainer.cli.main import main
from fsdp_trainer.errors import UserError
from fsdp_trainer.training import builder, loop
from tests import runs
from tests.ranks import run_ranks

lm_eval = pytest.importorskip("lm_eval", reason="needs the `tasks` extra")

WORDS = ["cat", "dog", "naïve", "bird", "a"]
TEXT = ["model.vocab_size=256", "data.tokenizer=bytes", "data.repeat=true", "train.steps=12"]
WIDE = ["model.d_model=64", "model.d_ff=64"]
CHOICE = {"output_type": "multiple_choice", "doc_to_target": "label", "doc_to_choice": "choices"}
TASKS = {
    "choice": CHOICE | {"metrics": ["acc", "acc_norm", "brier_score"]},
    "letter": CHOICE
    | {"doc_to_choice": ["a", "b", "c"], "num_fewshot": 1, "metrics": ["acc", "brier_score"]},
    "last": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{last}}",
        "metrics": ["perplexity", "acc"],
    },
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metrics": ["byte_perplexity", "bits_per_byte"],
    },
}
LAYOUTS = {
    "ddp": ["backend.name=ddp"],
    "fsdp2": ["backend.name=fsdp2"],
    "zero3": ["backend.name=zero3"],
    "split rows": ["backend.name=fsdp2", "backend.context_parallel=2"],
}


def write_task(home, name, metrics=("acc",), **settings):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(home / "docs.jsonl")},
            "cache_dir": str(home / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "{{question}}",
        "metric_list": [{"metric": metric} for metric in metrics],
    }
    (home / f"{name}.yaml").write_text(json.dumps(task | settings))
    return str(home / f"{name}.yaml")


def key(home, names=TASKS):
    return f"eval.tasks={','.join(str(home / f'{name}.yaml') for name in names)}"


def scores(record):
    return {name: value for name, value in record.items() if name.startswith("task/")}


def train(home, out, *words, **options):
    words = [*TEXT, f"data.val={home / 'docs.jsonl'}", "eval.every=6", *words]
    return runs.train(home / "train.jsonl", out, *words, **options)


def by_lm_eval(home, folder):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = AutoModelForCausalLM.from_pretrained(folder)
    results = lm_eval.simple_evaluate(
        model=HFLM(model, tokenizer=AutoTokenizer.from_pretrained(folder)),
        tasks=[str(home / f"{name}.yaml") for name in TASKS],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )["results"]
    return {
        f"task/{name}/{metric}": results[name][f"{metric},none"]
        for name, task in TASKS.items()
        for metric in task["metrics"]
    }


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Some questions and texts are longer than the model's 16 positions, and one is empty."""
    home, rng = tmp_path_factory.mktemp("tasks"), random.Random(0)
    docs = [
        {
            "question": " ".join(rng.choices(WORDS, k=number)),
            "choices": rng.sample(WORDS, 3),
            "label": number % 3,
            "last": [" ", "a", " dog", "d"][number % 4],
            "text": " ".join(rng.choices(WORDS, k=2 * number + 1)),
        }
        for number in range(7)
    ]
    (home / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
    (home / "train.jsonl").write_text(json.dumps({"text": " ".join(rng.choices(WORDS, k=400))}))
    for name, task in TASKS.items():
        write_task(home, name, **task)
    train(home, home / "run", key(home))
    builder.export(str(home / "run"), home / "export")
    return home


@pytest.fixture(scope="module")
def expected(home):
    with pytest.MonkeyPatch.context() as patch:  # It lists the machine's packages, slowly.
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        return by_lm_eval(home, home / "export")


def evaluated(capsys, model, *words):
    assert main(["eval", str(model), *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_run_and_eval_score_as_lm_eval_does(home, expected, capsys):
    earlier, last = runs.records(home / "run", "eval")
    assert scores(last) == pytest.approx(expected, 1e-4)
    assert 0 < expected["task/last/acc"] < 1, "some answers must be the most likely, and some not"
    assert scores(earlier).keys() == expected.keys() and scores(earlier) != scores(last)
    assert evaluated(capsys, home / "export", key(home)) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("fused", [True, False])
def test_a_transformers_model_with_bos_scores_as_there(home, tmp_path, capsys, monkeypatch, fused):
    from tokenizers import processors

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    tokenizer = AutoTokenizer.from_pretrained(home / "export", bos_token="\x01")
    marks = processors.TemplateProcessing(single="\x01 $A", special_tokens=[("\x01", 1)])
    tokenizer.backend_tokenizer.post_processor = marks
    tokenizer.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(home / "export", max_position_embeddings=24)
    model.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode("a") == [1, 97]
    ours = evaluated(capsys, tmp_path, key(home), f"model.fused_loss={fused}", "precision=fp32")
    assert ours == pytest.approx(by_lm_eval(home, tmp_path), 1e-4)


def test_scoring_changes_none_of_the_runs_numbers(home, tmp_path):
    train(home, tmp_path / "run")
    np.testing.assert_array_equal(runs.curve(tmp_path / "run"), runs.curve(home / "run"))
    loaded = builder.load(str(home / "run"), [key(home, ["letter"])])

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    before = states()
    assert loaded.task_scores() and states() == before


def test_one_token_choices_share_a_pass(home):
    loaded, rows = builder.load(str(home / "run"), [key(home, ["letter"])]), []
    loaded.backend.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0].inputs)))
    loaded.task_scores()
    assert sum(rows) <= 7 and len(rows) < sum(rows)


def _on_two_ranks(home):
    found = {}
    for name, words in LAYOUTS.items():
        found[name] = builder.load(str(home / "run"), [key(home), *words]).task_scores()
    with pytest.raises(UserError, match="an answer must fit"):
        builder.load(str(home / "run"), [key(home), "data.seq_len=2"]).task_scores()
    words = [*TEXT, f"data.val={home / 'docs.jsonl'}", "eval.every=2", key(home, ["choice"])]
    for asker in range(2):
        recipe = load_recipe(runs.tiny(home / "train.jsonl"), [*words, f"out={home}/stop{asker}"])
        with builder.training(recipe) as run:

            def stop_and_score(*parts, score=run.tasks.score, run=run, asker=asker):
                run.stop.made = run.world.rank == asker
                return score(*parts)

            run.tasks.score = stop_and_score
            found[f"stopped by {asker}"] = loop.train(run).step
    return found


def test_two_ranks_score_alike_and_stop_together(home, expected):
    first, second = run_ranks(_on_two_ranks, 2, home, timeout=200)
    assert first == second
    for name in LAYOUTS:
        assert first[name] == pytest.approx(expected, 1e-4), name
    for asker in range(2):
        (record,) = runs.records(home / f"stop{asker}", "eval")
        assert first[f"stopped by {asker}"] == 2 and "val_loss" in record and not scores(record)


def test_with_no_evaluations_tasks_are_scored_at_the_end(home, expected, tmp_path, capsys):
    train(home, tmp_path / "run", key(home, ["choice"]), "eval.every=0")
    (record,) = runs.records(tmp_path / "run", "eval")
    assert "val_loss" not in record
    assert f"step 12  choice/acc {expected['task/choice/acc']:.4f}" in capsys.readouterr().out


def test_a_resume_at_the_last_step_adds_its_tasks_to_the_metrics(home, expected, tmp_path):
    train(home, tmp_path / "run")
    earlier, last = runs.records(tmp_path / "run", "eval")
    train(home, tmp_path / "run", key(home, ["text"]), resume=True)
    added = {name: value for name, value in expected.items() if name.startswith("task/text/")}
    assert runs.records(tmp_path / "run", "eval") == [
        earlier,
        last | {name: pytest.approx(value, 1e-4) for name, value in added.items()},
    ]
    np.testing.assert_array_equal(runs.curve(tmp_path / "run"), runs.curve(home / "run"))


def test_a_metric_that_overflows_does_not_end_the_run(home, tmp_path, caplog):
    """A text with no spaces is one word, whose perplexity is over the largest float."""
    settings = TASKS["text"] | {"doc_to_target": "{{'東京' * 50}}", "metrics": ["word_perplexity"]}
    result = train(home, tmp_path / "run", f"eval.tasks={write_task(home, 'dense', **settings)}")
    assert result.step == 12 and "OverflowError" in caplog.text
    np.testing.assert_array_equal(runs.curve(tmp_path / "run"), runs.curve(home / "run"))
    rows = runs.records(tmp_path / "run", "eval")
    assert [(row["step"], "val_loss" in row) for row in rows] == [(6, True), (12, True)]


def test_eval_refuses_absent_data_before_it_scores_a_task(home, capsys, monkeypatch):
    monkeypatch.setattr("fsdp_trainer.training.loop.tasks.Tasks.score", None)
    assert main(["eval", str(home / "run"), key(home, ["text"]), "data.val=./absent.txt"]) == 2
    assert "absent.txt" in capsys.readouterr().err


def test_a_stored_run_never_names_its_own_tasks(home, capsys):
    assert "choice.yaml" in (home / "run" / "config.yaml").read_text()
    assert not scores(evaluated(capsys, home / "run"))
    for recipe in (home / "run", home / "run" / "config.yaml"):
        assert load_recipe(recipe).eval.tasks == ()
    assert load_recipe(home / "run", ["eval.tasks=piqa"]).eval.tasks == ("piqa",)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"output_type": "generate_until", "doc_to_target": "last"}, "lm_eval --model hf"),
        (CHOICE | {"unsafe_code": True}, "unsafe code"),
        (CHOICE | {"doc_to_text": "{{absent}}"}, "'absent' is undefined"),
        (CHOICE | {"doc_to_text": "{{1 // (2 - label)}}"}, "cannot score .*ZeroDivisionError"),
        ({"output_type": "loglikelihood", "doc_to_target": "text"}, "16 positions"),
        (None, "there is no file"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_before_a_step(home, tmp_path, settings, cause):
    task = write_task(home, "bad", **settings) if settings else "absent.yaml"
    with pytest.raises(UserError, match=cause):
        train(home, tmp_path / "run", f"eval.tasks={task}")
    assert not Path(tmp_path, "run").exists()


def test_a_missing_extra_or_tokenizer_or_a_repeated_name_is_refused_before_a_step(
    home, tmp_path, monkeypatch
):
    with pytest.raises(UserError, match="need a data.tokenizer"):
        runs.train(runs.write_tokens(tmp_path / "ids.npy"), tmp_path / "run", key(home, ["text"]))
    twin = write_task(tmp_path, "twin", **json.loads((home / "choice.yaml").read_text()))
    with pytest.raises(UserError, match="second task named choice"):
        train(home, tmp_path / "run", f"{key(home, ['choice'])},{twin}")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UserError, match=r"fsdp-trainer\[tasks\]"):
        train(home, tmp_path / "run", "eval.tasks=piqa")


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["backend.name=fsdp2", "backend.offload=all"],
        ["backend.name=zero3"],
        ["adapter.kind=lora", "adapter.base=nf4", "adapter.dropout=0.2", *WIDE],
    ],
)
def test_a_streamed_or_quantised_run_scores_as_its_export(home, tmp_path, monkeypatch, words):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    train(home, tmp_path / "without", *words)
    train(home, tmp_path / "run", *words, key(home))
    np.testing.assert_array_equal(runs.curve(tmp_path / "run"), runs.curve(tmp_path / "without"))
    builder.export(str(tmp_path / "run"), tmp_path / "export", dtype=torch.float32)
    last = scores(runs.records(tmp_path / "run", "eval")[-1])
    assert last == pytest.approx(by_lm_eval(home, tmp_path / "export"), 1e-4)


@pytest.mark.slow
def test_names_and_groups(home, expected, capsys):
    assert main(["eval", str(home / "export"), "eval.tasks=hellaswagg"]) == 2
    assert "Did you mean hellaswag?" in capsys.readouterr().err
    mean = [{"metric": "acc", "aggregation": "mean"}]
    group = {"group": "both", "task": ["choice", "letter"], "aggregate_metric_list": mean}
    (home / "both.yaml").write_text(json.dumps(group))
    both = evaluated(capsys, home / "export", key(home, ["both"]))["task/both/acc"]
    assert both == pytest.approx((expected["task/choice/acc"] + expected["task/letter/acc"]) / 2)
