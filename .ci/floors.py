"""Prints each dependency of pyproject.toml, pinned to the oldest version that it accepts."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for needed in project["dependencies"]:
    print(needed.partition(",")[0].replace(">=", "=="))
