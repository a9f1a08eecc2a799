"""Takes a live run back to one of its own checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage.checkpoint.folder import RunFolder, step_of, writing
from fsdp_trainer.storage.checkpoint.format import Checkpoint, Damaged
from fsdp_trainer.training.builder.resume import find_checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnCheckpoints:
    folder: RunFolder
    world: World
    load: Callable[[Checkpoint], None]

    def steps(self) -> list[int]:
        return self.world.first(lambda: [step_of(path) for path in self.folder.saved()])

    def best(self) -> tuple[str, float] | None:
        best = self.world.first(self.folder.best)
        return None if best is None else (str(best[0]), best[1])

    def restore(self, steps: Sequence[int]) -> None:
        checkpoint = self._first_intact(steps)
        self.load(checkpoint)

        def rewind() -> None:
            with writing(self.folder.path):
                self.folder.rewind(checkpoint.step)

        self.world.first(rewind)

    def _first_intact(self, steps: Sequence[int]) -> Checkpoint:
        paths = {step_of(path): path for path in self.world.first(self.folder.saved)}
        for step in steps:
            try:
                if found := find_checkpoint(self.folder, str(paths[step]), self.world):
                    return found
            except Damaged as damage:
                logger.warning("%s Skipping %s.", damage, paths[step].name)
        raise UserError("The run diverged, and every checkpoint from before that is damaged.")
