"""Maps the flags and flat YAML keys of the `fineweb_1b` and `bp_zbp` scripts to our keys.

The schema is not imported here, so that a command's parser is built without loading it.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from fsdp_trainer.config.schema import Config

FINEWEB, ZBP = "fineweb_1b", "bp_zbp"


class Alias(NamedTuple):
    script: str
    name: str
    """A flag, or with no dashes a key of `bp_zbp`'s two files and its `--set`."""
    key: str | None
    """None for a flag that is accepted and has no effect."""
    takes: Literal["value", "switch", "count", "number"] = "value"
    convert: Callable[[Any, Config, int], Any] | None = None
    """From its value, the run and the world size to the key's value. May raise ValueError."""
    default: str | None = None
    """The script's default, where it differs from the recipe that replaces the script."""


def _sequences(tokens: int, run: Config, ranks: int) -> int:
    if not tokens or tokens % run.data.seq_len:
        raise ValueError(f"It must be a multiple of the sequence length, {run.data.seq_len}")
    return tokens // run.data.seq_len


def _accumulated(steps: int, run: Config, ranks: int) -> int:
    return steps * run.train.micro_batch * ranks


def _steps(tokens: int, run: Config, ranks: int) -> int:
    return math.ceil(tokens / (run.train.global_batch * run.data.seq_len))


def _share_of_lr(rate: float, run: Config, ranks: int) -> float:
    if rate > run.optim.lr:
        raise ValueError(f"It must not be above the peak rate, {run.optim.lr}")
    return float(f"{rate / run.optim.lr:.12g}") if rate else 0.0


def _ff_width(multiple: float, run: Config, ranks: int) -> int:
    return math.ceil(round(multiple * run.model_dump()["model"].get("d_model", 0) / 8, 6)) * 8


def _device(name: str, run: Config, ranks: int) -> str:
    kind, _, index = name.partition(":")
    if index not in ("", "0"):
        raise ValueError(f"Choose the GPU with CUDA_VISIBLE_DEVICES={index}")
    return kind


# Conversions run from top to bottom, and each sees the results of those above it.
ALIASES = (
    Alias(FINEWEB, "--tokenizer_path", "data.tokenizer"),
    Alias(FINEWEB, "--out_dir", "out"),
    Alias(FINEWEB, "--init_from", "model.init_from"),
    Alias(FINEWEB, "--dataset_name", "data.train"),
    Alias(FINEWEB, "--dataset_config", "data.subset"),
    Alias(FINEWEB, "--split", "data.split"),
    Alias(FINEWEB, "--text_column", "data.text_column"),
    Alias(FINEWEB, "--shuffle_buffer", "data.shuffle", "count", lambda size, *_: size > 0),
    Alias(FINEWEB, "--total_tokens", "train.tokens"),
    Alias(FINEWEB, "--block_size", "data.seq_len"),
    Alias(FINEWEB, "--micro_batch_size", "train.micro_batch"),
    Alias(FINEWEB, "--grad_accum_steps", "train.global_batch", "count", _accumulated, "64"),
    Alias(FINEWEB, "--n_layer", "model.n_layers"),
    Alias(FINEWEB, "--n_head", "model.n_heads"),
    Alias(FINEWEB, "--n_kv_head", "model.n_kv_heads"),
    Alias(FINEWEB, "--n_embd", "model.d_model"),
    Alias(FINEWEB, "--intermediate_size", "model.d_ff"),
    Alias(FINEWEB, "--dropout", "model.dropout"),
    Alias(FINEWEB, "--rope_theta", "model.rope_theta"),
    Alias(FINEWEB, "--untie_embeddings", "model.tie_embeddings", "switch", lambda *_: False),
    Alias(FINEWEB, "--learning_rate", "optim.lr"),
    Alias(FINEWEB, "--min_lr", "optim.final_lr_ratio", "number", _share_of_lr, "3e-5"),
    Alias(FINEWEB, "--warmup_tokens", "optim.warmup", "count", _steps, "200M"),
    Alias(FINEWEB, "--weight_decay", "optim.weight_decay"),
    Alias(FINEWEB, "--beta1", "optim.betas", "number", lambda b, run, _: [b, run.optim.betas[1]]),
    Alias(FINEWEB, "--beta2", "optim.betas", "number", lambda b, run, _: [run.optim.betas[0], b]),
    Alias(FINEWEB, "--grad_clip", "optim.clip"),
    Alias(FINEWEB, "--precision", "precision"),
    Alias(FINEWEB, "--compile", "compile", "switch"),
    Alias(FINEWEB, "--seed", "seed", default="1337"),
    Alias(FINEWEB, "--num_workers", None),
    Alias(FINEWEB, "--log_interval", "log.every"),
    Alias(FINEWEB, "--save_every_tokens", "checkpoint.every_tokens"),
    Alias(ZBP, "vocab", "model.vocab_size"),
    Alias(ZBP, "d", "model.d_model"),
    Alias(ZBP, "layers", "model.n_layers"),
    Alias(ZBP, "heads", "model.n_heads"),
    Alias(ZBP, "seq_len", "data.seq_len"),
    Alias(ZBP, "ffn_mult", "model.d_ff", "number", _ff_width),
    Alias(ZBP, "mode", "gradient.mode"),
    Alias(ZBP, "n_probes", "gradient.n_probes"),
    Alias(ZBP, "probe", "gradient.probe"),
    Alias(ZBP, "eps", "gradient.eps"),
    Alias(ZBP, "probe_chunk", "gradient.probe_chunk"),
    Alias(ZBP, "seed", "seed"),
    Alias(ZBP, "global_batch_tokens", "train.global_batch", "count", _sequences),
    Alias(ZBP, "tokens", "train.tokens"),
    Alias(ZBP, "lr", "optim.lr"),
    Alias(ZBP, "wd", "optim.weight_decay"),
    Alias(ZBP, "betas", "optim.betas"),
    Alias(ZBP, "warmup", "optim.warmup"),
    Alias(ZBP, "grad_clip", "optim.clip", default="0"),
    Alias(ZBP, "eval_every", "eval.every"),
    Alias(ZBP, "--data", "data.train"),
    Alias(ZBP, "--out", "out"),
    Alias(ZBP, "--device", "device", "value", _device),
    Alias(ZBP, "--steps", "train.steps"),
    Alias(ZBP, "--micro_bs", "train.micro_batch"),
)
FLAGS = tuple(alias for alias in ALIASES if alias.name.startswith("--"))
FLAT_FILES = ("--model", "--train")
STANDS_IN = {FINEWEB: "gpt-1b", ZBP: "gpt-124m"}


def add_script_flags(parser: argparse.ArgumentParser) -> None:
    """Makes `parser` accept the flags without listing them in `--help`."""
    switches = [alias.name for alias in FLAGS if alias.takes == "switch"]
    for name in (*FLAT_FILES, *(alias.name for alias in FLAGS)):
        if name in switches:
            parser.add_argument(
                name, dest=name, action="store_const", const="true", help=argparse.SUPPRESS
            )
        else:
            parser.add_argument(name, dest=name, metavar="VALUE", help=argparse.SUPPRESS)


def script_flags(args: argparse.Namespace) -> dict[str, str]:
    """Returns the flags that were given, with their values."""
    return {
        name: value for name, value in vars(args).items() if name[0] == "-" and value is not None
    }
