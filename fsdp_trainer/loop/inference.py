"""Evaluation and sampling, through the backend, so that both work on a sharded model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from fsdp_trainer.contracts import (
    Backend,
    Batch,
    Carry,
    Interrupted,
    LanguageModel,
    MicroBatch,
    Tokenizer,
)
from fsdp_trainer.errors import UserError
from fsdp_trainer.loop.batches import BadData, Pass, count_targets, own_rows, reading_ahead
from fsdp_trainer.runtime import World
from fsdp_trainer.tensors import derive_seed


@contextmanager
def _evaluating(model: LanguageModel) -> Iterator[None]:
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)


def zero_carry(model: LanguageModel, rows: int, world: World) -> Carry | None:
    carry = model.initial_carry(rows)
    return carry and {key: value.to(world.device) for key, value in carry.items()}


def evaluate(
    backend: Backend,
    world: World,
    batches: Iterable[Batch],
    micro_rows: int,
    stopping: Callable[[], bool] = lambda: False,
) -> tuple[float, int]:
    """The mean loss over all ranks, and the number of targets."""
    total, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    carry, rows = None, 0
    with _evaluating(backend.model), reading_ahead(batches, world, stopping) as ready:
        for batch in ready:
            if len(batch.inputs) != rows:
                rows = len(batch.inputs)
                carry = zero_carry(backend.model, len(own_rows(rows, world)), world)
            totals = Pass(world, batch, micro_rows, carry, 0, stopping)(backend.forward)
            carry, count = totals.carry, count_targets(batch)
            total += totals.loss.double() * count
            targets += count
    if not targets:
        raise BadData("data.val: there is nothing to evaluate. Give more validation data.")
    return float(world.sum(total)) / targets, targets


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
    with _evaluating(backend.model), torch.compiler.set_stance("force_eager"):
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
