"""The manual's commands run, and its links lead somewhere."""

import argparse
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.cli.main import COMMANDS, main, parse_arguments
from fsdp_trainer.cli.options import recipe_from

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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
    for program, *words in block:
        if "train" in words:
            words += ["data.seq_len=16", "eval.tokens=64", "eval.sample_tokens=2"]
            if not any(word.startswith("train.steps=") for word in words):
                words.append("train.steps=2")
        assert program == "fsdp-trainer" and main(words) == 0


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
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_command_and_recipe_is_introduced():
    page = (ROOT / "docs/getting-started.md").read_text()
    recipes = [path.stem for path in ROOT.glob("fsdp_trainer/recipes/*.yaml")]
    assert [name for name in [*COMMANDS, *recipes] if not re.search(f"`{name}[` ]", page)] == []


def test_other_trainers_settings_lead_where_their_errors_do():
    section = (ROOT / "docs/migrating.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| (`.*?`) \| `(.*?)` \|", section, re.MULTILINE)
    assert len(rows) > 20
    for names, ours in rows:
        for theirs in re.findall(r"`(.*?)`", names):
            with pytest.raises(UserError, match=re.escape(ours)):
                load_recipe("demo", [f"{theirs}=1"])
