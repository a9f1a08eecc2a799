"""Shows progress as one live line on a terminal, and plain lines anywhere else.

The display is redrawn only when a record arrives, so no thread competes with training.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, TextIO

from fsdp_trainer.reporting.text import duration, gib, number, rate, visible

if TYPE_CHECKING:
    from fsdp_trainer.contracts import Record


class _Plain:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def say(self, text: str) -> None:
        print(_encodable(text, self._stream), file=self._stream, flush=True)

    def progress(self, step: int, text: str) -> None:
        self.say(text)

    def close(self) -> None:
        pass


class _Live:
    def __init__(self, stream: TextIO, total_steps: int) -> None:
        from rich.console import Console
        from rich.live import Live

        self._stream, self._total = stream, total_steps
        self._live = Live(console=Console(file=stream), auto_refresh=False)

    def say(self, text: str) -> None:
        from rich.text import Text

        self._live.console.print(Text(_encodable(text, self._stream)), soft_wrap=True)

    def progress(self, step: int, text: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        self._live.start()
        self._live.update(Group(Text(text), ProgressBar(self._total, step)), refresh=True)

    def close(self) -> None:
        self._live.stop()


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _validation(values: Mapping[str, Any]) -> str:
    parts = [f"validation loss {number(values['val_loss'], '.4f')}"] if "val_loss" in values else []
    for key, value in values.items():
        if key.startswith(("val_", "task/")) and key != "val_loss":
            name = key.removeprefix("val_loss/").removeprefix("val_").removeprefix("task/")
            parts.append(f"{visible(name)} {number(value, '.4f')}")
    return "  ".join(parts)


class ConsoleSink:
    def __init__(
        self,
        first_step: int,
        total_steps: int,
        stream: TextIO | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        stream = stream or sys.stdout
        self._display = _Live(stream, total_steps) if stream.isatty() else _Plain(stream)
        self._total, self._clock = total_steps, clock
        self._since = (first_step, clock())
        self._warm = False

    def _seconds_left(self, step: int) -> float | None:
        (then_step, then), now = self._since, self._clock()
        if not self._warm:
            # The first record's time includes compiling, so later estimates start after it.
            self._since, self._warm = (step, now), True
        if step <= then_step:
            return None
        return (now - then) / (step - then_step) * max(0, self._total - step)

    def _status(self, step: int, values: Mapping[str, Any]) -> str:
        parts = [
            f"step {step}/{self._total}",
            f"loss {number(values.get('loss'), '.4f')}",
            f"grad norm {number(values.get('grad_norm'), '.3g')}",
            f"lr {number(values.get('lr'), '.2e')}",
            f"{rate(values.get('tok_per_s'))} tok/s",
            gib(values.get("peak_mem_bytes")),
            f"{duration(self._seconds_left(step))} left",
        ]
        if "accuracy" in values:
            parts.append(f"accuracy {number(values['accuracy'], '.3f')}")
        if "experts_used" in values and (loads := values.get("expert_histogram")):
            parts.append(f"{values['experts_used']}/{len(loads)} experts")
        if values.get("skipped"):
            parts.append(f"{values['skipped']} skipped")
        return "  ".join(parts)

    def write(self, record: Record) -> None:
        values = record.values
        # Training continues if the terminal hangs up or the pipe closes.
        with suppress(OSError):
            if record.kind == "train":
                self._display.progress(record.step, self._status(record.step, values))
            elif record.kind == "eval":
                self._display.say(f"step {record.step}  {_validation(values)}")
            elif record.kind == "sample":
                text = visible(f"{values['prompt']}{values['text']}")
                self._display.say(f"step {record.step}  sample:\n{text}")

    def close(self) -> None:
        with suppress(OSError):
            self._display.close()
