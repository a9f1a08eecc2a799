"""Holds what all sections share. A field's docstring is its entry in the key reference."""

import re
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_COUNT = re.compile(r"([-+]?\d[\d_]*(?:\.\d*)?(?:e[-+]?\d{1,2})?)\s*([kmbt]?)", re.IGNORECASE)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _count(value: Any) -> Any:
    """Reads `10B`, `2.5e9` and `10_000` as the integers they stand for."""
    if isinstance(value, str) and (match := _COUNT.fullmatch(value.strip())):
        number = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
        return int(number) if number == int(number) else float(number)
    return _not_a_switch(value)


Count = Annotated[int, Field(ge=0), BeforeValidator(_count)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_count)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_switch)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_switch)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_switch)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_switch)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class ModelSection(Section):
    init_from: str | None = None
    """A run, checkpoint, export, peft folder or Fractus file whose weights start this run."""

    def changed(self, **changes: Any) -> Self:
        """Returns a validated copy with some keys replaced."""
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)
