"""The `callbacks` that a program passes to `train`, and what they ask of the run."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence

from fsdp_trainer.contracts import Record
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError

UserCallback = Callable[[Record], object]
STOP, SAVE = "stop", "save"


class Steering:
    """A sink on every rank. Ranks may have different callbacks, or none, and agree afterwards."""

    def __init__(self, callbacks: Sequence[UserCallback], world: World) -> None:
        self._callbacks, self._world = callbacks, world
        self._requests: set[str] = set()
        self._error: Exception | None = None
        self.stopped = False

    def write(self, record: Record) -> None:
        if self._error is not None:
            return
        try:
            for callback in self._callbacks:
                if isinstance(answer := callback(record), str):
                    if answer not in (STOP, SAVE):
                        raise UserError(f'A callback returned {answer!r}, not "stop" or "save".')
                    self._requests.add(answer)
        except Exception as error:  # Kept until all ranks have saved.
            self._error = error
            self._requests.add(STOP)

    def close(self) -> None:
        pass

    def requests(self) -> set[str]:
        """Returns the requests of all ranks since the last call. It is collective."""
        mine, self._requests = self._requests, set()
        if not self._world.any(bool(mine)):
            return set()
        agreed: set[str] = set().union(*self._world.gather(mine))
        self.stopped |= STOP in agreed
        return agreed

    def raise_error(self) -> None:
        """Raises on every rank if a callback raised on any. It is collective."""
        causes = self._world.gather(
            self._error and "".join(traceback.format_exception(self._error))
        )
        if self._error is not None:
            raise self._error
        for rank, cause in enumerate(causes):
            if cause:
                raise RuntimeError(f"A callback failed on rank {rank}:\n{cause}")
