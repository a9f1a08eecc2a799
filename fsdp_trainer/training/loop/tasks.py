"""Scores `eval.tasks`. The first rank runs lm-eval, and all ranks answer its requests together."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Backend, Interrupted, LanguageModel, Tokenizer
from fsdp_trainer.distributed import hangs
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.loop.likelihood import Continuation, Likelihood, Score

if TYPE_CHECKING:
    from fsdp_trainer.training.loop.harness import Harness


class TasksFailed(UserError):
    """All ranks raise it together, and between passes, so a run can go on."""


class Tasks:
    """Every rank makes the same calls."""

    _harness: Harness
    """Only the first rank has it."""

    def __init__(self, config: Config, world: World) -> None:
        def load() -> None:
            if find_spec("lm_eval") is None:
                raise UserError("eval.tasks needs lm-eval: pip install 'fsdp-trainer[tasks]'")
            from fsdp_trainer.training.loop.harness import Harness

            self._harness = Harness(config.eval.tasks)

        self._world = world
        with hangs.patient():
            world.first(load)

    def _metrics(
        self,
        config: Config,
        model: LanguageModel,
        tokenizer: Tokenizer | None,
        score: Callable[[list[Continuation]], list[Score]],
        stopping: Callable[[], bool] = lambda: False,
    ) -> dict[str, float]:
        from fsdp_trainer.training.loop.harness import Scorer

        if tokenizer is None:
            raise UserError("eval.tasks: tasks are text, so they need a data.tokenizer.")
        window = model.stated_length or config.data.seq_len
        return self._harness.metrics(Scorer(tokenizer, window, model.vocab_size, score, stopping))

    @hangs.patient()
    def rehearse(self, config: Config, backend: Backend, tokenizer: Tokenizer | None) -> None:
        """Goes through every document with made-up scores, and then tries the model's head, so
        that neither is refused after a step.
        """

        def made_up(continuations: list[Continuation]) -> list[Score]:
            return [(-1.0, False)] * len(continuations)

        self._world.first(lambda: self._metrics(config, backend.model, tokenizer, made_up))
        Likelihood(backend, self._world, 1)([Continuation((0, 0, 0), 1)])

    @hangs.patient()  # The others may wait for minutes while lm-eval builds its requests.
    def score(
        self,
        config: Config,
        backend: Backend,
        tokenizer: Tokenizer | None,
        stopping: Callable[[], bool] = lambda: False,
    ) -> dict[str, float]:
        """Returns `task/NAME/METRIC` for each task and group."""
        tokens = config.train.micro_batch * config.data.seq_len
        likelihood = Likelihood(backend, self._world, tokens, stopping)
        in_likelihood = False

        def ask(continuations: list[Continuation]) -> list[Score]:
            nonlocal in_likelihood
            self._from_first(continuations)
            in_likelihood = True
            scores = likelihood(continuations)
            in_likelihood = False
            return scores

        message: Any
        if self._world.rank > 0:
            while isinstance(message := self._from_first(None), list):
                likelihood(message)
        else:
            try:
                message = self._metrics(config, backend.model, tokenizer, ask, stopping)
            except (UserError, Interrupted) as error:
                if in_likelihood:  # The others are there too, and wait for no message.
                    raise
                message = error
            self._from_first(message)
        if isinstance(message, UserError):
            raise TasksFailed(str(message)) from message
        if isinstance(message, Exception):
            raise message
        return dict(message)

    def _from_first(self, message: object) -> Any:
        """Hands out the next continuations, the metrics or an error."""
        return self._world.gather(message)[0]
