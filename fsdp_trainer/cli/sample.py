"""Continues a prompt."""

import argparse

from fsdp_trainer.cli.eval import MODEL_HELP
from fsdp_trainer.cli.options import add_overrides, overrides_from
from fsdp_trainer.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_overrides(parser)
    parser.add_argument(
        "--prompt", required=True, metavar="TEXT", help="the text to continue, or to answer"
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--tokens", type=int, default=100, help="most to generate (default: 100)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=40, help="0 keeps every token (default: 40)")


def run(args: argparse.Namespace) -> None:
    for flag in ("tokens", "temperature", "top_k"):
        if not getattr(args, flag) >= 0:
            raise UserError(f"--{flag.replace('_', '-')} must be 0 or more.")
    from fsdp_trainer.distributed import shutdown
    from fsdp_trainer.reporting.text import visible
    from fsdp_trainer.training import builder
    from fsdp_trainer.training.loop.sampling import has_chat_template

    with shutdown.failing_together():
        loaded = builder.load(args.model, overrides_from(args))
        if loaded.tokenizer is None:
            raise UserError(f"{args.model}: comes with no tokenizer. Give data.tokenizer=NAME.")
        chat = has_chat_template(loaded.tokenizer) and not args.raw
        text = loaded.sample(
            args.prompt,
            tokens=args.tokens,
            temperature=args.temperature,
            top_k=args.top_k,
            chat=chat,
        )
    if loaded.world.rank == 0:
        print(visible(f"{args.prompt}\n{text}" if chat else args.prompt + text))
