"""The log-probabilities that a run's first weights give its answers, in place of a second model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from fsdp_trainer.contracts import Shard, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import read_whole, whole_shard


class ReferenceScores:
    """Finds a score by its tokens, so neither the data's order nor the ranks' layout matters."""

    def __init__(self) -> None:
        self.scores: dict[int, float] = {}
        self.batches = 0
        """This many of the run's batches, from its first, need no more scoring."""
        self.digest = b""
        """That of the weights which gave the scores."""

    @staticmethod
    def key(inputs: Tensor, targets: Tensor) -> int:
        digest = hashlib.blake2b(
            inputs.numpy().tobytes() + targets.numpy().tobytes(), digest_size=8
        )
        return int.from_bytes(digest.digest(), signed=True)

    def of(self, keys: Iterable[int]) -> Tensor:
        try:
            return torch.tensor([self.scores[key] for key in keys], dtype=torch.float64)
        except KeyError:
            raise UserError(
                "objective.kind=dpo: the data gave other pairs than when the reference scored it. "
                "It must be the same at every reading."
            ) from None

    def state(self) -> list[Shard]:
        tensors = {
            "keys": torch.tensor(list(self.scores), dtype=torch.int64),
            "scores": torch.tensor(list(self.scores.values()), dtype=torch.float64),
            "batches": torch.tensor(self.batches),
            "digest": torch.tensor(list(self.digest), dtype=torch.uint8),
        }
        return [whole_shard(f"reference/{name}", tensor) for name, tensor in tensors.items()]

    def load_state(self, saved: TensorSource) -> None:
        """Adds to what it has, since a rollback goes back to a checkpoint that may know less."""
        keys, scores, digest = (
            read_whole(saved, f"reference/{name}").tolist() for name in ("keys", "scores", "digest")
        )
        batches = read_whole(saved, "reference/batches")
        self.scores.update(zip(keys, scores, strict=True))
        self.batches, self.digest = max(self.batches, int(batches)), bytes(digest)
