"""Generates text through the backend, so that it works on a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor

from fsdp_trainer.contracts import Backend, Batch, Carry, Interrupted, MicroBatch, Tokenizer
from fsdp_trainer.data.tokenizer import choose_bos
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.tensors import derive_seed
from fsdp_trainer.training.loop.inference import evaluating, zero_carry


def _with_template(tokenizer: Tokenizer) -> Any:
    """Returns transformers' tokenizer, if one is loaded and has a chat template."""
    pretrained = vars(tokenizer).get("pretrained")
    return pretrained if getattr(pretrained, "chat_template", None) else None


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return _with_template(tokenizer) is not None


def _as_user_turn(pretrained: Any, prompt: str) -> str:
    turns = [{"role": "user", "content": prompt}]
    try:
        return str(
            pretrained.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        )
    except Exception as error:  # A template may raise anything.
        raise UserError(f"The chat template fails on the prompt: {error}. Use --raw.") from error


def _draw(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    best = logits.nan_to_num().topk(min(top_k or len(logits), len(logits)) if temperature else 1)
    odds = ((best.values - best.values[0]) / (temperature or 1)).softmax(0)
    return int(best.indices[torch.multinomial(odds, 1, generator=generator)])


def sample(
    backend: Backend,
    world: World,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    tokens: int,
    window: int,
    seed: int,
    temperature: float = 0.8,
    top_k: int = 40,
    bos: Literal["auto"] | bool = "auto",
    chat: bool | None = None,
    stop_ids: Collection[int] = (),
    stopping: Callable[[], bool] = lambda: False,
) -> str:
    """Returns the prompt's continuation, or with `chat` its answer.

    By default `chat` is whether the tokenizer was trained on conversations. A recurrent model
    carries what has left the window.
    """
    model, templated = backend.model, _with_template(tokenizer)
    turn_ends = templated.init_kwargs.get("end_of_turn_ids", ()) if templated is not None else ()
    if chat or (chat is None and turn_ends):
        prompt, bos = _as_user_turn(templated, prompt), False  # The template has its own BOS.
    bos_id = choose_bos(tokenizer, bos)
    context = [] if bos_id is None else [bos_id]
    context = context + tokenizer.encode([prompt])[0].tolist() or [tokenizer.eos_id]
    if max(context) >= model.vocab_size:
        raise UserError(
            f"The prompt has the token {max(context)}, and the model has only "
            f"{model.vocab_size}. Give the data.tokenizer that it was trained with."
        )
    made: list[int] = []
    carry = zero_carry(model, 1, world)
    generator = torch.Generator().manual_seed(derive_seed(seed, "sample"))

    def forward(ids: list[int]) -> tuple[Tensor, Carry | None]:
        batch = Batch(torch.tensor([ids], device=world.device), None)
        output = backend.forward(MicroBatch(batch, carry))
        assert output.logits is not None
        return output.logits[0, : tokenizer.vocab_size].float().cpu(), output.carry

    # Every length is new, and none is worth compiling.
    with evaluating(model), torch.compiler.set_stance("force_eager"), ExitStack() as cache:
        cached = cache.enter_context(model.kv_cached_decoding())
        while len(made) < tokens:
            if world.any(stopping()):
                raise Interrupted
            while carry is not None and len(context) > window:
                carry, context = forward(context[:window])[1], context[window:]
            if len(context) > window:  # From here the window slides, which a cache cannot follow.
                cache.close()
                cached = False
            logits, _ = forward(made[-1:] if cached and made else context[-window:])
            choice = world.gather(_draw(logits, temperature, top_k, generator))[0]
            if choice in (tokenizer.eos_id, *turn_ends, *stop_ids):
                break
            made.append(choice)
            context.append(choice)
    return tokenizer.decode(made)
