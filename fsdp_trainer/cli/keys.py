"""Shows the meaning and default of a recipe's keys, on a terminal or as docs/keys.md."""

from __future__ import annotations

import argparse
import shutil
import textwrap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "key", nargs="?", metavar="KEY", help="a key or a section, such as optim; by default all"
    )
    parser.add_argument("--markdown", action="store_true", help="print the reference page")


def run(args: argparse.Namespace) -> None:
    from fsdp_trainer.config.reference import default_of, groups, markdown

    found = groups(args.key)
    if args.markdown:
        print(markdown(found))
        return
    width = min(max(shutil.get_terminal_size().columns, 40), 100)
    for title, keys in found.items():
        print(f"[{title}]")
        for key in keys:
            print(f"{key.name} = {default_of(key)}    ({', '.join(key.values)})")
            print(textwrap.indent(textwrap.fill(key.meaning, width - 4), "    "))
        print()
