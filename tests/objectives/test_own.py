"""A user's own objective."""

import copy

import pytest
import torch
import torch.nn.functional as F

import fsdp_trainer
from fsdp_trainer import UserError
from fsdp_trainer.contracts import Output
from fsdp_trainer.models import plain_model
from fsdp_trainer.objectives import DPO
from fsdp_trainer.training.builder.objective import make_objective
from tests import runs
from tests.objectives import textbook
from tests.objectives.textbook import LENGTH, PREFERENCES, ROWS, assert_follows, curve

LM = ("objective.kind=lm", "objective.teacher=null")


class Focal(fsdp_trainer.Objective):
    def loss(self, logits, examples):
        log_probs = logits.log_probs()
        return -((1 - log_probs.exp()) ** 2 * log_probs).sum(), {"plain": -log_probs.sum()}


class Hinge(DPO):
    def pair_losses(self, margins):
        return (1 - margins).relu()


def test_it_follows_the_textbook_and_is_needed_to_resume(given, tmp_path):
    model = copy.deepcopy(given.student)

    def step_loss(step):
        ids = given.tokens[step * ROWS * LENGTH :][: ROWS * LENGTH + 1]
        logits = model(ids[:-1].view(ROWS, LENGTH)).logits.flatten(0, 1)
        losses = F.cross_entropy(logits, ids[1:], reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean(), [losses.mean()]

    arguments = given.home, "distill", tmp_path, *LM
    textbook.train(*arguments, "train.stop_after=2", objective=Focal())
    with pytest.raises(UserError, match="was Focal and is now None"):
        textbook.train(*arguments, resume=True)
    textbook.train(*arguments, objective=Focal(), resume=True)
    got = curve(tmp_path, ("loss", "grad_norm", "plain"))
    assert_follows(got, textbook.descend(model, step_loss))


def test_a_variant_of_dpo_gets_the_reference(given, tmp_path):
    textbook.train(given.home, "dpo", tmp_path, objective=Hinge())
    expected = textbook.dpo(given.student, given.pairs, pair_losses=Hinge().pair_losses)
    assert_follows(curve(tmp_path, PREFERENCES), expected)


def test_a_model_that_would_ignore_it_is_refused(tmp_path):
    class Own(fsdp_trainer.LanguageModel):
        vocab_size = runs.VOCABULARY

        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(runs.VOCABULARY, runs.VOCABULARY)

        def forward(self, batch, carry=None):
            logits, targets = self.table(batch.inputs).flatten(0, 1), batch.targets.flatten()
            return Output(F.cross_entropy(logits, targets, reduction="sum"))

        def blocks(self):
            return []

        def flops_per_token(self, length):
            return 1.0

    data = runs.write_tokens(tmp_path / "tokens.npy")
    with pytest.raises(UserError, match="Focal needs the model's head.*called 0 times"):
        runs.train(data, tmp_path / "own", model=Own(), objective=Focal())
    with pytest.raises(UserError, match="called 2 times"):
        extra = "model.kind=ternary", "model.mtp_heads=1", f"model.vocab_size={runs.VOCABULARY}"
        sizes = "model.d_model=16", "model.n_layers=1", "model.n_heads=2"
        runs.train(data, tmp_path / "extra", *extra, *sizes, objective=Focal())


def test_mistakes_are_named(given, tmp_path):
    class Unsummed(fsdp_trainer.Objective):
        def loss(self, logits, examples):
            return -logits.log_probs(), {}

    with pytest.raises(UserError, match="must sum its loss"):
        textbook.train(given.home, "distill", tmp_path, *LM, objective=Unsummed())
    with pytest.raises(UserError, match="must be an instance"):
        textbook.train(given.home, "dpo", tmp_path, objective=Hinge)
    with pytest.raises(UserError, match="Subclass that kind's class"):
        textbook.train(given.home, "dpo", tmp_path, objective=Focal())


def test_it_is_never_given_a_stretch_of_a_row(given):
    config = fsdp_trainer.load_recipe(textbook.recipe(given.home, "distill"), LM)
    split = config.changed({"backend.context_parallel": 2})
    with pytest.raises(UserError, match="Focal is promised whole rows"):
        make_objective(split, plain_model(config), Focal())
