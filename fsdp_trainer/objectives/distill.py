"""Distillation, by the exact KL from a frozen teacher."""

from __future__ import annotations

import torch
from torch import Tensor

from fsdp_trainer.contracts import Backend, MicroBatch, Shard, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.scoring import scoring
from fsdp_trainer.objectives.base import CrossEntropy, Examples, Logits, Metrics, Objective
from fsdp_trainer.tensors import read_whole, whole_shard


class Distillation(Objective):
    kind = "distill"
    teacher: Backend
    digest = b""
    """That of the teacher's weights. The run sets both."""

    def compare(self, student: Logits, teacher: Logits) -> tuple[Tensor, Metrics]:
        config = self.config
        loss, kl, labels = student.distillation(teacher, config.temperature, config.label_weight)
        return loss, {"kl": kl, "cross_entropy": labels}

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, Metrics]:
        """Runs the teacher inside the student's head, the one place where both are gathered."""
        results, training = [], torch.is_grad_enabled()

        def in_teacher_head(teacher: Logits) -> Tensor:
            with torch.set_grad_enabled(training):
                results.append(self.compare(logits, teacher))
            return results[-1][0].detach()

        with scoring(in_teacher_head):
            self.teacher.forward(MicroBatch(examples.batch))
        (result,) = results
        return result

    def guessing_loss(self, vocab_size: int) -> float:
        weight, temperature = self.config.label_weight, self.config.temperature
        return ((1 - weight) * temperature**2 + weight) * super().guessing_loss(vocab_size)

    def for_validation(self) -> Objective:
        """Validates on cross-entropy, which compares with that of any other run."""
        return CrossEntropy()

    def state(self) -> list[Shard]:
        return [whole_shard("teacher/digest", torch.tensor(list(self.digest), dtype=torch.uint8))]

    def load_state(self, saved: TensorSource) -> None:
        if bytes(read_whole(saved, "teacher/digest").tolist()) != self.digest:
            raise UserError(
                "objective.teacher: does not hold the weights that this run has learnt from. Give "
                "their place, or begin a new stage with train.continue_from."
            )
