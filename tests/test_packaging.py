"""What pyproject.toml asks for leaves the user's torch and Triton alone."""

import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
NEEDED = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = [Requirement(line) for each in PROJECT["optional-dependencies"].values() for line in each]


def test_nothing_that_we_install_asks_for_triton_or_for_an_older_torch():
    waiting, seen = [*NEEDED, *EXTRAS], {"torch"}
    while waiting:
        needed = waiting.pop()
        assert "triton" not in needed.name
        assert needed.name != "torch" or "99" in needed.specifier
        if needed.name not in seen:
            seen.add(needed.name)
            with suppress(PackageNotFoundError):
                further = map(Requirement, requires(needed.name) or ())
                waiting += [r for r in further if not r.marker or r.marker.evaluate({"extra": ""})]
    assert "tqdm" in seen, "which only our dependencies ask for"


def test_every_dependency_has_a_floor_for_the_install_test_to_run():
    assert [n.name for n in NEEDED if not any(s.operator == ">=" for s in n.specifier)] == []
