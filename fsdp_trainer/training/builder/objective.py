"""Makes a run's objective, and fits it to the model."""

from __future__ import annotations

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import LanguageModel
from fsdp_trainer.errors import UserError
from fsdp_trainer.objectives import DPO, CrossEntropy, Distillation, Objective
from fsdp_trainer.objectives.reference import ReferenceScores
from fsdp_trainer.training.builder.data import can_isolate

_KINDS: dict[str, type[Objective]] = {"lm": CrossEntropy, "dpo": DPO, "distill": Distillation}


def make_objective(config: Config, plain: LanguageModel, own: Objective | None = None) -> Objective:
    """Returns the recipe's objective, or readies the user's `own`."""
    if own and config.backend.context_parallel > 1:
        raise UserError(
            f"objective: {type(own).__name__} is promised whole rows, which "
            "backend.context_parallel would split. Set that to 1."
        )
    objective = own or _KINDS[config.objective.kind]()
    objective.config = config.objective
    if isinstance(objective, DPO):
        objective.reference = ReferenceScores()
        longest = config.objective.sequences * config.data.seq_len * config.train.micro_batch
        objective.packs = can_isolate(plain, longest)
    return objective
