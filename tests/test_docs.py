"""The manual's commands run, and its links lead somewhere."""

import argparse
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from fsdp_trainer.cli.main import main, parse_arguments
from fsdp_trainer.cli.options import recipe_from
from tests.ranks import free_port
from tests.runs import PROGRAM

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(language):
    """For each block, the words of each of its commands."""
    return [
        pytest.param(
            [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()],
            id=f"{page.stem}-{number}",
        )
        for page in PAGES
        for number, block in enumerate(blocks(page, language))
    ]


@pytest.mark.parametrize("block", commands("bash"))
def test_commands_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds_configs").symlink_to(ROOT / "ds_configs")
    for program, *words in block:
        if "train" in words:
            words += ["data.seq_len=16", "eval.tokens=64", "eval.sample_tokens=2"]
            if not any(word.startswith("train.steps=") for word in words):
                words.append("train.steps=2")
        if words[0] == "plan":  # Other tests may leave a process group, in which it cannot trace.
            subprocess.run([*PROGRAM, *words], check=True)
        elif program == "fsdp-trainer":
            assert main(words) == 0
        else:
            launcher = Path(sys.executable).with_name(program)
            subprocess.run([launcher, f"--master_port={free_port()}", *words], check=True)


@pytest.mark.parametrize("block", commands("sh"))
def test_the_other_commands_have_valid_arguments(block):
    makefile = (ROOT / "Makefile").read_text()
    for words in filter(None, block):
        start = next(
            (i for i, w in enumerate(words) if w in ("fsdp-trainer", "fsdp_trainer")), None
        )
        script = next((i for i, w in enumerate(words) if re.match(r"\w+/\w+\.(sh|py)$", w)), None)
        if script is not None:
            assert (ROOT / words[script]).exists()
            if words[script].startswith("launch/"):
                words, start = ["", "train", *words[script + 1 :]], 0
        if words[0] == "make":
            assert f"\n{words[1]}:" in makefile
        elif start is not None:
            name, *rest = words[start + 1 :]
            parser = argparse.ArgumentParser(exit_on_error=False)
            import_module(f"fsdp_trainer.cli.{name}").add_arguments(parser)
            args = parse_arguments(parser, rest)
            if getattr(args, "recipe", None):
                assert recipe_from(args).model


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return ["", *(re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
