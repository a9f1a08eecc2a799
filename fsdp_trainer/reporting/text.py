"""Formats numbers and escapes untrusted text for every output."""

from __future__ import annotations

import math
import re
from typing import Any

MISSING = "-"
# C0 and C1 controls but for tab and newline, bidirectional overrides, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Escapes the control characters that a terminal would act on."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def number(value: Any, spec: str) -> str:
    return format(value, spec) if isinstance(value, int | float) else MISSING


def rate(value: Any) -> str:
    return number(value, ",.1f" if is_number(value) and value < 100 else ",.0f")


def gib(size: Any) -> str:
    return f"{size / 2**30:.2f} GiB" if is_number(size) else MISSING


def duration(seconds: Any) -> str:
    if not is_number(seconds):
        return MISSING
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
