"""Sampling through the backend, so that it works on a sharded model."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fsdp_trainer.contracts import (
    Backend,
    Batch,
    Carry,
    Interrupted,
    MicroBatch,
    Tokenizer,
)
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.inference import evaluating, zero_carry
from fsdp_trainer.tensors import derive_seed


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
    stopping: Callable[[], bool] = lambda: False,
) -> str:
    """The prompt's continuation. A recurrent model carries what has left the window."""
    context = tokenizer.encode([prompt])[0].tolist() or [tokenizer.eos_id]
    if max(context) >= backend.model.vocab_size:
        raise UserError(
            f"The prompt has the token {max(context)}, and the model has only "
            f"{backend.model.vocab_size}. Give the data.tokenizer that it was trained with."
        )
    made: list[int] = []
    carry = zero_carry(backend.model, 1, world)
    generator = torch.Generator().manual_seed(derive_seed(seed, "sample"))

    def forward(ids: list[int]) -> tuple[torch.Tensor, Carry | None]:
        batch = Batch(torch.tensor([ids], device=world.device), None)
        output = backend.forward(MicroBatch(batch, carry))
        assert output.logits is not None
        return output.logits[0, : tokenizer.vocab_size].float().cpu(), output.carry

    # Every length is new, and none is worth compiling.
    with evaluating(backend.model), torch.compiler.set_stance("force_eager"):
        while len(made) < tokens:
            if world.any(stopping()):
                raise Interrupted
            while carry is not None and len(context) > window:
                carry, context = forward(context[:window])[1], context[window:]
            logits = forward(context[-window:])[0].nan_to_num()
            best = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
            odds = ((best.values - best.values[0]) / (temperature or 1)).softmax(0)
            choice = int(best.indices[torch.multinomial(odds, 1, generator=generator)])
            choice = world.gather(choice)[0]
            if choice == tokenizer.eos_id:
                break
            made.append(choice)
            context.append(choice)
    return tokenizer.decode(made)
