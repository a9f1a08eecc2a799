"""Tells from a step's metrics that a layer's router has collapsed."""

from __future__ import annotations

from fsdp_trainer.contracts import Json


def collapse(values: Json, tokens: int) -> str | None:
    """Returns the evidence of a collapse, if any, in a step of that many tokens.

    Too few would miss experts by chance.
    """
    experts = len(values.get("expert_histogram", ()))
    if not experts or tokens < 2 * experts or not {"experts_used", "expert_entropy"} <= set(values):
        return None
    used, effective = values["experts_used"], experts ** values["expert_entropy"]
    if used < experts / 2:
        return f"one layer used only {used} of its {experts} experts"
    if effective < experts / 8:
        return f"one layer's load is as uneven as if {effective:.0f} of {experts} experts shared it"
    return None
