"""Runs a command. Only the one that was asked for is imported, so `--help` is instant.

Under a launcher every rank runs this, and an error that they all raise is printed once.
"""

import argparse
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import NoReturn

from fsdp_trainer.config.credentials import scrub_text
from fsdp_trainer.distributed import tasks
from fsdp_trainer.errors import UserError

PROGRAM = "fsdp-trainer"
COMMANDS = {
    "train": "Train a model from a recipe.",
    "plan": "Predict a run's memory and speed, and find settings that fit a GPU.",
    "show": "Print a run's first rows, with the trained tokens marked.",
    "prepare": "Tokenise text into token files.",
    "eval": "Measure a model's loss and perplexity, and score tasks.",
    "sample": "Continue a prompt.",
    "export": "Write a run's weights as a Hugging Face folder.",
    "check": "Compare every backend with plain PyTorch on this machine's devices.",
    "bench": "Run a suite of benchmarks.",
    "report": "Make an HTML report of runs or benchmark results.",
    "dashboard": "Set up a wandb dashboard for a project's runs.",
    "keys": "Show the meaning and default of a recipe's keys.",
}
ON_RANKS = ("train", "eval", "sample", "check")
# How long other ranks wait for local rank 0 to print an error that they probably share.
PATIENCE_SECONDS = 10.0

_OVERRIDE = re.compile(r"[A-Za-z_][\w.-]*=")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _Notices(logging.Handler):
    """Looks up sys.stderr for each notice, because the live display replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if _rank("RANK") == 0:
            label = "warning: " if record.levelno >= logging.WARNING else ""
            print(label + scrub_text(self.format(record)), file=sys.stderr, flush=True)


def _rank(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def show_notices() -> None:
    """Sends the package's notices to stderr, on rank 0."""
    logger = logging.getLogger("fsdp_trainer")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices())
        # transformers and peft import torchao, which lists every GPU kernel that it cannot load.
        for name in ("torchao", "torch.utils._pytree"):
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def _without_local_rank(argv: Sequence[str]) -> list[str]:
    """The deepspeed launcher adds --local_rank; the same number is in the environment."""
    kept = []
    words = iter(argv)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in ("--local_rank", "--local-rank"):
            kept.append(word)
        elif not equals:
            next(words, None)
    return kept


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses a command's arguments, with each key=value taken out first and kept in order.

    Left in, one would be swallowed by a flag whose value is optional, as in `--resume seed=1`.
    """
    flags = parser._option_string_actions
    if "--set" not in flags:
        return parser.parse_intermixed_args(argv)
    rest, overrides = [], []
    for before, word in zip(["", *argv], argv, strict=False):
        if before in flags and flags[before].nargs is None:
            rest.append(word)
        elif _OVERRIDE.match(word) or word.startswith("--set="):
            overrides.append(word.removeprefix("--set="))
        elif word.startswith("--") and "." in word.partition("=")[0]:
            parser.error(f"write {word[2:].partition('=')[0]}=VALUE, with no dashes in front")
        elif word != "--set":
            rest.append(word)
    args = parser.parse_intermixed_args(rest)
    args.overrides = [*overrides, *args.overrides]
    return args


def _overview() -> str:
    commands = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: {PROGRAM} COMMAND [ARGUMENTS]\n\n"
        "Train language models with the same numbers on DDP, FSDP2 and DeepSpeed ZeRO.\n\n"
        f"commands:\n{commands}\n\n"
        f"Start with `{PROGRAM} train demo`. `{PROGRAM} COMMAND --help` gives a command's "
        f"arguments,\nand `{PROGRAM} --version` the version."
    )


def _dispatch(argv: list[str]) -> int:
    if not argv:
        raise UserError(f"Give a command: {', '.join(COMMANDS)}. See `{PROGRAM} --help`.")
    name, *rest = argv
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        return 0
    if name not in COMMANDS:
        guess = "".join(f" Did you mean {one}?" for one in get_close_matches(name, COMMANDS, 1))
        raise UserError(f"Unknown command {name}.{guess}\nThe commands: {', '.join(COMMANDS)}.")
    if name in ON_RANKS:
        tasks.adopt()
    command = import_module(f"fsdp_trainer.cli.{name}")
    parser = _Parser(prog=f"{PROGRAM} {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    return command.run(parse_arguments(parser, rest)) or 0


def _report(error: UserError) -> None:
    label = "error"
    if _rank("LOCAL_RANK"):
        # A launcher ends all ranks when one exits, so wait for local rank 0 to print the error.
        # If this rank is still alive afterwards, no other rank had the error.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(2))
        time.sleep(PATIENCE_SECONDS)
        label = f"error on rank {_rank('RANK')}"
    print(f"{label}: {scrub_text(str(error))}", file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    show_notices()
    try:
        try:
            return _dispatch(_without_local_rank(sys.argv[1:] if argv is None else argv))
        except UserError as error:
            _report(error)
            return 2
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
