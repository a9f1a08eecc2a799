"""Draws with matplotlib but without pyplot, so no window opens and no global setting changes."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fsdp_trainer.reporting.document import MARK, Picture
from fsdp_trainer.reporting.text import visible

Panel = Callable[[Any], None]
"""Draws on the axes that it is given."""

_STYLE: Any = {
    "text.parse_math": False,  # A $ in a run's name must not start math mode.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
}


def label(text: str) -> str:
    text = " ".join(visible(text).split())
    return text if len(text) <= 60 else f"...{text[-57:]}"


def picture(
    caption: str, panels: Sequence[Panel], *, height: float = 3.4, titled: bool = False
) -> Picture:
    """Draws panels in two columns, each `height` inches tall."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = -(-len(panels) // 2)
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(11, height * rows), layout="constrained")
        if titled:
            figure.suptitle(textwrap.fill(visible(caption), 140))
        for index, draw in enumerate(panels):
            draw(figure.add_subplot(rows, min(2, len(panels)), index + 1))
        out = io.BytesIO()
        figure.savefig(out, format="png", dpi=110, metadata={"Software": MARK})
    return Picture(caption, out.getvalue())
