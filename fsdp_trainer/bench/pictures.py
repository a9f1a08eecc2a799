"""Draws a suite's results. Each function returns one picture, or none if it has no data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from fsdp_trainer.bench.results import Measured, Pairing
from fsdp_trainer.bench.suite import group_of
from fsdp_trainer.reporting.charts import Panel, label, picture
from fsdp_trainer.reporting.document import Picture

_BETTER, _WORSE = "#2a6fb0", "#c8742b"


def _short(one: Measured) -> str:
    return label(one.name.rpartition("/")[2])


def _bars(pairs: Sequence[Pairing], speed: bool, axes: Any) -> None:
    values = [pair.speed if speed else pair.peak for pair in pairs]
    ends = [(pair.speed, *(pair.interval or (pair.speed, pair.speed))) for pair in pairs]
    errors = [[mid - low for mid, low, _ in ends], [high - mid for mid, _, high in ends]]
    bars = axes.barh(
        range(len(pairs)),
        values,
        height=0.6,
        xerr=errors if speed else None,
        color=[_BETTER if (value >= 1) == speed else _WORSE for value in values],
        error_kw={"lw": 1},
    )
    axes.bar_label(bars, [f"{v:.2f}×" if speed else f"{v:.0%}" for v in values], padding=4)
    axes.axvline(1, color="#777", lw=0.8, ls="--")
    names = [f"{label(pair.subject.name)} against {_short(pair.base)}" for pair in pairs]
    axes.set_yticks(range(len(pairs)), names if speed else [""] * len(pairs))
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title("Speed (more is better)" if speed else "Peak memory (less is better)")


def ratios(pairs: Iterable[Pairing]) -> list[Picture]:
    counted = [pair for pair in pairs if pair.counts and not pair.subject.case.predict]
    if not counted:
        return []
    panels = [partial(_bars, counted, speed) for speed in (True, False)]
    caption = "Speed and peak memory as multiples of each reference's"
    return [picture(caption, panels, height=1 + 0.36 * len(counted))]


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": "os^"[index // 10 % 3]}


def _speed_against_memory(group: str, members: Sequence[Measured], axes: Any) -> None:
    for index, one in enumerate(members):
        axes.scatter(one.peak / 2**30, one.speed, **_style(index))
    axes.update_datalim([(0, 0)])
    axes.set(title=f"{label(group)}: speed against memory", xlabel="peak (GiB)", ylabel="tok/s")
    axes.grid(alpha=0.25)


def _losses(group: str, members: Sequence[Measured], axes: Any) -> None:
    for index, one in enumerate(members):
        axes.plot(range(1, len(one.losses) + 1), one.losses, ms=4, lw=1, **_style(index))
    axes.set(title=f"{label(group)}: loss", xlabel="step")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.25)
    names, columns = list(map(_short, members)), 1 + len(members) // 13
    axes.legend(axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)


def details(cases: Mapping[str, Measured]) -> list[Picture]:
    done = [one for one in cases.values() if one.status == "ok"]
    panels: list[Panel] = []
    for group, found in groupby(done, lambda one: group_of(one.name)):
        members = list(found)
        panels += [partial(draw, group, members) for draw in (_speed_against_memory, _losses)]
    return [picture("Speed against memory, and losses", panels, height=2.9)] if panels else []
