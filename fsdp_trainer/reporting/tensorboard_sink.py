"""Writes TensorBoard's event files in the run folder."""

from __future__ import annotations

import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import visible

if TYPE_CHECKING:
    from fsdp_trainer.contracts import Record

FOLDER = "tensorboard"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError("log.tensorboard needs TensorBoard. Run `pip install tensorboard`.")


class TensorBoardSink:
    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder / FOLDER
        self._open(first_step + 1)

    def _open(self, next_step: int) -> None:
        """TensorBoard then hides what was logged for this step and later ones."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self._folder), purge_step=next_step, flush_secs=10)

    def write(self, record: Record) -> None:
        if record.kind == "rollback":
            self.close()
            self._open(record.step)
        values = record.values
        if record.kind in ("train", "eval"):
            for key, value in values.items():
                if isinstance(value, int | float):
                    tag = key if "/" in key else f"{record.kind}/{key}"
                    self._writer.add_scalar(tag, value, record.step)
        elif text := values.get("reason", values.get("prompt", "") + values.get("text", "")):
            # Indented, or it would be read as Markdown.
            self._writer.add_text(record.kind, textwrap.indent(visible(text), "    "), record.step)

    def close(self) -> None:
        self._writer.close()
