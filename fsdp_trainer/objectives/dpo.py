"""Direct preference optimisation.

A row of a batch is a pair: the prompt and its chosen answer in the first half, and the prompt and
its rejected answer in the second.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_trainer.contracts import IGNORE, Batch, Shard, TensorSource
from fsdp_trainer.objectives.base import Examples, Logits, Metrics, Objective
from fsdp_trainer.objectives.reference import ReferenceScores


def _sequences(pairs: Batch) -> tuple[Batch, Tensor]:
    """Returns a row for each side, and its length up to its last target."""
    sides = pairs.map(lambda tensor: tensor.reshape(2 * len(tensor), -1))
    assert sides.targets is not None
    places = torch.arange(1, sides.inputs.shape[1] + 1)
    return sides, (places * (sides.targets != IGNORE)).amax(1)


class DPO(Objective):
    kind = "dpo"
    # Noise, or a term that the reference's scores lack, would pass for a preference.
    regularised = False
    reference: ReferenceScores
    packs: bool
    """Whether the model can keep apart the sequences that share a row. The run sets both."""

    def pair_losses(self, margins: Tensor) -> Tensor:
        """Takes each pair's chosen reward less its rejected one."""
        return -F.logsigmoid(margins)

    def loss(self, logits: Logits, examples: Examples) -> tuple[Tensor, Metrics]:
        gains = self.scores(logits, examples) - examples.extras["reference"]
        chosen, rejected = (self.config.beta * gains).view(-1, 2).unbind(1)
        margins = chosen - rejected
        return self.pair_losses(margins).sum(), {
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
            "margin": margins.sum(),
            "accuracy": (margins > 0).sum(),
        }

    def scores(self, logits: Logits, examples: Examples) -> Tensor:
        """Returns each answer's log-probability. It is in fp64, since only differences count."""
        owners = examples.extras["owners"].flatten()
        sides = torch.arange(len(examples.extras["reference"]), device=owners.device)
        values = logits.log_probs().flatten().double()
        return torch.where(owners == sides[:, None], values, 0.0).sum(1)

    def denominator(self, batch: Batch) -> int:
        return len(batch.inputs)

    def tokens(self, batch: Batch) -> int:
        return int(_sequences(batch)[1].sum())

    def keys(self, pairs: Batch) -> list[int]:
        """Returns each side's key in `reference`."""
        sides, lengths = _sequences(pairs)
        assert sides.targets is not None
        rows = zip(sides.inputs, sides.targets, lengths.tolist(), strict=True)
        return [self.reference.key(inputs[:n], targets[:n]) for inputs, targets, n in rows]

    def laid_out(self, rows: Batch, reference: Tensor) -> Examples:
        """Joins the pairs into one row with no padding, or else pads them to the longest."""
        sides, lengths = _sequences(rows)
        owners, positions = torch.meshgrid(
            torch.arange(len(lengths)), torch.arange(sides.inputs.shape[1]), indexing="ij"
        )
        if self.packs:
            real = positions < lengths[:, None]
            batch = sides._replace(positions=positions).map(lambda tensor: tensor[real][None])
            return Examples(batch, {"owners": owners[real], "reference": reference})
        longest = int(lengths.max())
        batch = sides.map(lambda tensor: tensor[:, :longest].contiguous())
        return Examples(batch, {"owners": owners[:, :longest].flatten(), "reference": reference})

    def examples(self, rows: Batch) -> Examples:
        return self.laid_out(rows, self.reference.of(self.keys(rows)))

    def largest(self, rows: int, length: int, isolates: bool) -> Examples:
        shape = (1, 2 * rows * length) if self.packs else (2 * rows, length)
        batch = super().largest(*shape, self.packs).batch
        owners, reference = batch.inputs.flatten().clone(), torch.zeros(2 * rows).double()
        return Examples(batch, {"owners": owners, "reference": reference})

    def guessing_loss(self, vocab_size: int) -> float:
        return math.log(2)

    def state(self) -> list[Shard]:
        return self.reference.state()

    def load_state(self, saved: TensorSource) -> None:
        self.reference.load_state(saved)
