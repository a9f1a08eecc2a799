"""Has lm-eval load tasks and turn scores into their metrics. Importing it needs the extra."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from lm_eval import evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from fsdp_trainer.config.keys import nearest
from fsdp_trainer.contracts import Interrupted, Tokenizer
from fsdp_trainer.errors import UserError
from fsdp_trainer.training.loop.likelihood import Continuation, Score


@dataclass(frozen=True)
class Scorer:
    tokenizer: Tokenizer
    window: int
    vocab_size: int
    score: Callable[[list[Continuation]], list[Score]]
    stopping: Callable[[], bool]


class _Model(TemplateLM):
    """Tokenises, truncates and windows as lm-eval's `hf` model does on an export."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        # A copy, because the byte tokenizer is saved differently once it has made this.
        tokenizer: Any = copy(scorer.tokenizer)
        self._scorer, self.tokenizer = scorer, tokenizer.pretrained
        self._prefix = self.tokenizer.decode(self.prefix_token_id)
        self._encode = lru_cache(8)(self.tokenizer.encode)  # Choices repeat their context.

    @property
    def eot_token_id(self) -> int:
        return self._scorer.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        bos: int | None = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if self._scorer.stopping():
            raise Interrupted
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return list(self._encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def _continuation(self, context: list[int], continuation: list[int]) -> Continuation:
        window, tokens = self._scorer.window, (*context, *continuation)
        if not context or not 0 < len(continuation) <= window:
            raise UserError(
                f"eval.tasks: {self.tokenizer.decode(tokens)[-80:]!r} has {len(context)} tokens of "
                f"context and {len(continuation)} of answer. Neither may be empty, and an answer "
                f"must fit the model's {window} positions."
            )
        if max(tokens) >= self._scorer.vocab_size:
            raise UserError(
                f"eval.tasks: a task has the token {max(tokens)}, and the model has only "
                f"{self._scorer.vocab_size}. Give the data.tokenizer that it was trained with."
            )
        return Continuation(tokens[-window - 1 :], len(continuation))

    def loglikelihood(self, requests: list[Any]) -> list[Score]:
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Score]:
        return self._scorer.score([self._continuation(*request[1:]) for request in requests])

    def _windows(self, text: str) -> list[Continuation]:
        tokens, window = self.tok_encode(text), self._scorer.window
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, window, context_len=1)
        return [self._continuation(*make_disjoint_window(each)) for each in windows]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._scorer.score([window for text in texts for window in text]))
        return [sum(log_prob for log_prob, _ in islice(scores, len(text))) for text in texts]

    def generate_until(self, requests: list[Any]) -> list[str]:
        raise _only_on_an_export(requests[0].task_name, "generates text")


def _only_on_an_export(name: str, cause: str) -> UserError:
    return UserError(
        f"eval.tasks: {name} {cause}, and only tasks that score text by likelihood run here. "
        "Leave it out, and run it on an export:\n  fsdp-trainer export RUN --out DIR\n"
        f"  lm_eval --model hf --model_args pretrained=DIR --tasks {name}"
    )


@contextmanager
def _in_lm_eval(what: str) -> Iterator[None]:
    """Seeds the global generators as the `lm_eval` command does, and then puts them back."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    except (UserError, Interrupted, _ModelFailed):
        raise
    except Exception as error:  # A task's templates, data and code may raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"eval.tasks: lm-eval cannot {what}: {cause}") from error
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _ModelFailed(Exception):
    """Carries a failure of the model through lm-eval, since no task is to blame for it."""


def _find(names: Sequence[str]) -> tuple[Any, list[str]]:
    """Returns a manager, and the names and files that it is to load."""
    paths = {name: Path(name).expanduser() for name in names}
    files = {name: path for name, path in paths.items() if path.suffix.lower() in (".yaml", ".yml")}
    groups: dict[str, str] = {}
    for name, path in files.items():
        if not path.is_file():
            raise UserError(f"eval.tasks: there is no file {name}.")
        with _in_lm_eval(f"read {name}"):
            if "group" in (tree := yaml.load(path.read_bytes(), yaml.BaseLoader) or {}):
                groups[name] = tree["group"]
    # A group finds its tasks beside it. Indexing lm-eval's own takes seconds, so it is on demand.
    manager = TaskManager(
        include_path=list(dict.fromkeys(files[name].parent for name in groups)),
        include_defaults=bool(groups or set(names) - set(files)),
    )
    found: list[str] = []
    for name in names:
        matches = [groups.get(name, name)] if name in files else manager.match_tasks([name])
        if not matches:
            guess = nearest(name, manager.all_tasks)
            hint = f" Did you mean {guess}?" if guess else ""
            raise UserError(
                f"eval.tasks: lm-eval has no task {name}.{hint}\n"
                "Give a name from `lm_eval ls tasks`, or a task's YAML file."
            )
        found += matches
    return manager, list(dict.fromkeys(found))


class Harness:
    def __init__(self, names: Sequence[str]) -> None:
        manager, found = _find(names)
        self._names = ", ".join(names)
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        for name in found:
            with _in_lm_eval(f"load {name}"):
                loaded = manager.load([name])
            if twice := loaded["tasks"].keys() & self._loaded["tasks"].keys():
                raise UserError(
                    f"eval.tasks: {name} gives a second task named {min(twice)}. Rename one, or "
                    "leave it out."
                )
            for kind, known in self._loaded.items():
                known.update(loaded[kind])
        for name, task in self._loaded["tasks"].items():
            if task.get_config("output_type") == "generate_until":
                raise _only_on_an_export(name, "generates text")
            if getattr(task, "UNSAFE_CODE", False):
                raise _only_on_an_export(name, "is marked as unsafe code")
            if getattr(task, "MULTIMODAL", False):
                raise _only_on_an_export(name, "has images or sound")
            if task.get_config("num_fewshot") is None:
                task.set_config(key="num_fewshot", value=0)

    def metrics(self, scorer: Scorer) -> dict[str, float]:
        """Returns `task/NAME/METRIC` for every task and group."""

        def score(continuations: list[Continuation]) -> list[Score]:
            try:
                return scorer.score(continuations)
            except Exception as error:
                raise _ModelFailed from error

        model = _Model(replace(scorer, score=score))
        try:
            with _in_lm_eval(f"score {self._names}"):
                for task in self._loaded["tasks"].values():
                    task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
                results = evaluate(
                    lm=model, task_dict=self._loaded, bootstrap_iters=0, log_samples=False
                )
        except _ModelFailed as failure:
            raise failure.__cause__ or failure from None
        # A metric's key ends with its filter, which is `none` unless the task has its own.
        return {
            f"task/{name}/{key.removesuffix(',none')}": float(value)
            for name, values in results["results"].items()
            for key, value in values.items()
            if "," in key and isinstance(value, Real)
        }
