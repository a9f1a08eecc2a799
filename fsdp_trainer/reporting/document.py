"""Writes a page, which is a list of blocks, as HTML or Markdown.

Blocks hold plain text only and are escaped here, once, so no caller can let markup through.
"""

from __future__ import annotations

import base64
import html
import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting.text import visible

MARK = "Written by fsdp-trainer report"
"""It is in each page and picture. A file that lacks it is never replaced."""

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# An underscore inside a word is not markup, and is common in keys, so it is not escaped.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?=[-= ])"
)
_NUMBERED = re.compile(r"^(\d+)([.)]( |$))")


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def compact(self) -> Table:
        """Returns the table without its empty columns."""
        kept = [
            i for i in range(len(self.columns)) if any(r[i] not in ("", "-") for r in self.rows)
        ]
        return Table([self.columns[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


@dataclass(frozen=True)
class Picture:
    caption: str
    png: bytes


Block = Heading | Table | Picture | str


def _html(text: str) -> str:
    return html.escape(visible(text))


def _html_cell(text: str) -> str:
    """A figure stays on one line, and prose wraps."""
    opening = '<td class="prose">' if len(text) > 30 else "<td>"
    return f"{opening}{_html(text)}</td>"


def _html_block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{_html(text)}</h{level}>"
        case Table(columns, rows):
            head = "".join(f"<th>{_html(cell)}</th>" for cell in columns)
            cells = ("".join(map(_html_cell, row)) for row in rows)
            body = "\n".join(f"<tr>{row}</tr>" for row in cells)
            return f'<div class="wide"><table>\n<tr>{head}</tr>\n{body}\n</table></div>'
        case Picture(caption, png):
            data = base64.b64encode(png).decode()
            return f'<img alt="{_html(caption)}" src="data:image/png;base64,{data}">'
        case _:
            return f"<p>{_html(block)}</p>"


def to_html(title: str, blocks: Sequence[Block]) -> str:
    """Returns a self-contained page, with no scripts or external resources."""
    style = files(__package__).joinpath("page.css").read_text()
    body = "\n".join(map(_html_block, [Heading(title, 1), *blocks]))
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_html(title)}</title>\n<style>\n{style}</style>\n{body}\n</html>\n"
    )


def _markdown(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(visible(text).split()))
    return _NUMBERED.sub(r"\1\\\2", escaped)


def to_markdown(blocks: Sequence[Block], page: Path | None = None) -> str:
    """Pictures are written beside `page`, and left out without one."""
    parts, pictures = [], 0
    for block in blocks:
        match block:
            case Heading(text, level):
                parts.append(f"{'#' * level} {_markdown(text)}")
            case Table(columns, rows):
                lines = [" | ".join(map(_markdown, row)) for row in (columns, *rows)]
                lines.insert(1, " | ".join("---" for _ in columns))
                parts.append("\n".join(f"| {line} |" for line in lines))
            case Picture(caption, png):
                if page is not None:
                    pictures += 1
                    name = f"{page.stem}.png" if pictures == 1 else f"{page.stem}-{pictures}.png"
                    page.with_name(name).write_bytes(png)
                    parts.append(f"![{_markdown(caption)}]({quote(name)})")
            case _:
                parts.append(_markdown(block))
    return "\n\n".join(parts) + "\n"


def _require_ours(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_file() and MARK.encode() in path.read_bytes()):
        raise UserError(
            f"--out: {path} is there already, and is not marked as written by `report`. "
            "Choose another name, or remove it."
        )


def write_page(path: Path, title: str, blocks: Sequence[Block]) -> None:
    """No file changes until the page and all its pictures are whole."""
    if path.suffix not in (".html", ".md"):
        raise UserError(f"--out {path}: the name chooses the format. End it in .html or .md.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as folder:
            page = Path(folder, path.name)
            if path.suffix == ".html":
                text = to_html(title, blocks)
            else:
                text = to_markdown([Heading(title, 1), *blocks], page)
            page.write_text(f"{text}\n<!-- {MARK} -->\n", encoding="utf-8")
            drafts = sorted(Path(folder).iterdir())
            for draft in drafts:
                _require_ours(path.with_name(draft.name))
            for draft in drafts:
                shutil.move(draft, path.with_name(draft.name).resolve())
    except OSError as error:
        raise UserError(f"--out {path}: {error.strerror}. Choose another place.") from error


def print_table(table: Table, without: Collection[str] = ()) -> None:
    """Prints it aligned and never truncated, whatever the terminal's width."""
    kept = [index for index, column in enumerate(table.columns) if column not in without]
    lines = [[" ".join(visible(r[i]).split()) for i in kept] for r in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
