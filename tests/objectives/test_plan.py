"""What `plan` counts for each objective."""

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.costs import ACTIVATIONS, TRAINING, WEIGHTS
from fsdp_trainer.planner.predicting import predict
from fsdp_trainer.planner.usage import Target
from fsdp_trainer.runtime.cards import CARDS
from tests.objectives import textbook

CARD = Target(1, CARDS["rtx4080"])
PLAIN = ("objective.kind=lm", "objective.teacher=null")


def _predict(recipe, settings, target):
    return predict(load_recipe(recipe, settings), target)


@pytest.fixture
def plan(apart):
    def plan(given, kind, *overrides, target=CARD):
        settings = ["precision=bf16", "train.global_batch=2", *overrides]
        return apart(_predict, textbook.recipe(given.home, kind), settings, target)

    return plan


def test_a_teacher_adds_two_bytes_a_weight_which_offload_moves_to_the_host(plan, given, tmp_path):
    teacher = textbook.save_model(tmp_path, hidden_size=256, intermediate_size=512)
    size, setting = 2 * teacher.num_parameters(), f"objective.teacher={tmp_path}"
    alone = plan(given, "distill", *PLAIN).device[TRAINING][WEIGHTS]
    taught = plan(given, "distill", setting).device[TRAINING][WEIGHTS]
    streamed = plan(given, "distill", setting, "backend.offload=all")
    assert taught - alone == pytest.approx(size, rel=0.05)
    assert not streamed.device[TRAINING][WEIGHTS]
    assert streamed.host[TRAINING][WEIGHTS] - alone == pytest.approx(size, rel=0.05)


def test_a_pair_takes_two_sequences_and_no_second_model(plan, given):
    long = "data.seq_len=1024", "model.config.num_hidden_layers=16"
    pairs = plan(given, "dpo", *long, "train.micro_batch=1", "train.global_batch=1")
    rows = plan(given, "distill", *long, *PLAIN, "data.isolate_documents=true")
    ours, theirs = pairs.device[TRAINING], rows.device[TRAINING]
    assert ours[WEIGHTS] == theirs[WEIGHTS]
    assert ours[ACTIVATIONS] == pytest.approx(theirs[ACTIVATIONS], rel=0.1)


@pytest.mark.parametrize(("backend", "shards"), [("zero2", 1), ("zero3", 2)])
def test_zero_s_plan_has_the_teacher_too(plan, given, tmp_path, backend, shards):
    teacher = textbook.save_model(tmp_path, hidden_size=256, intermediate_size=512)
    cards, layout = Target(2, CARD.card), f"backend.name={backend}"
    alone, taught = (
        plan(given, "distill", layout, *settings, target=cards).device[TRAINING][WEIGHTS]
        for settings in (PLAIN, [f"objective.teacher={tmp_path}"])
    )
    assert taught - alone == 2 * teacher.num_parameters() // shards


def test_a_teacher_that_was_trained_on_nf4_is_counted_in_it(plan, given, tmp_path):
    model = textbook.save_model(tmp_path / "base", hidden_size=256, intermediate_size=512)
    qlora = ("adapter.kind=lora", "adapter.rank=1", "adapter.base=nf4", "train.steps=1")
    base = f"model.path={tmp_path}/base"
    run = textbook.train(given.home, "distill", tmp_path / "run", *PLAIN, *qlora, base).out
    alone = plan(given, "distill", *PLAIN).device[TRAINING][WEIGHTS]
    taught = plan(given, "distill", f"objective.teacher={run}").device[TRAINING][WEIGHTS]
    inside = sum(p.numel() for p in model.model.layers.parameters())
    expected = 2 * (model.num_parameters() - inside) + 0.52 * inside
    assert taught - alone == pytest.approx(expected, rel=0.05)
