"""Plans on behalf of a real run, in a process of its own.

A trace needs a fake process group, which cannot exist beside a real one, and a run that has just
run out of memory has none to trace in. Importing this module costs a run nothing.
"""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from fsdp_trainer.config.load import apply_overrides
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Json
from fsdp_trainer.costs import OPTIMIZER, SAVING, WEIGHTS
from fsdp_trainer.distributed.world import connect, world_size
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.job_memory import job_memory

logger = logging.getLogger(__name__)

_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
_SECONDS_TO_ANSWER = 180
_FAILURES = (UserError, RuntimeError, OSError, MemoryError, subprocess.TimeoutExpired)


def _ask(question: Json, config: Config, timeout: float | None = None) -> Json:
    recipe = config.model_dump(mode="json", exclude_unset=True)
    recipe.setdefault("model", {})["kind"] = config.model.kind
    recipe["device"] = config.device if hardware.count_gpus() else "cpu"
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(question | {"config": recipe, "ranks": world_size()}),
        env={key: value for key, value in os.environ.items() if key not in _OF_A_RANK},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        raise RuntimeError(f"Planning failed with status {done.returncode}:\n{done.stderr[-4000:]}")
    answer: Json = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise UserError(answer["error"])
    return answer


def fitted(config: Config, size: int | None, host: int | None, stated: Collection[str]) -> Config:
    """Rank 0 searches, for the device that the run is on, and all ranks take its settings.

    With no `size`, the settings are only checked.
    """
    world = connect(config)
    # A plan leaves out the idle ranks, which by now have taken their share.
    limits = {"host": host or job_memory().available, "node_size": world.local_size}
    question = {"size": size, "limits": limits, "stated": sorted(stated)}
    logger.info("Planning the run's memory.")
    answer = world.first(lambda: _ask(question, config))
    if not answer["fits"]:
        raise UserError(f"{'--host' if size is None else '--fit'}: {answer['verdict']}")
    logger.info("%s", answer["verdict"])
    if host and answer["target"] == "card" and config.checkpoint.background == "auto":
        # It looks for room in all of the job's memory, and a plan leaves its copy out.
        held = [answer[place][SAVING] for place in ("device", "host")]
        weights, state = (sum(usage[kind] for usage in held) for kind in (WEIGHTS, OPTIMIZER))
        copy = min(weights, 4 * answer["trainable_params"]) + state
        if (answer["host_peak_bytes"] - answer["mapped_bytes"] + copy) * world.local_size > host:
            answer["overrides"].append("checkpoint.background=false")
    return apply_overrides(config, answer["overrides"])


def with_backend(config: Config) -> Config:
    """On several GPUs, `backend.name=auto` is the fastest that fits; with no plan, the safest."""
    if config.backend.name != "auto" or world_size() == 1:
        return config
    world = connect(config)
    if hardware.gpu(world.device) is None:
        return config

    def choose() -> str:
        with suppress(*_FAILURES):
            return str(_ask({"backend": True}, config, _SECONDS_TO_ANSWER)["name"])
        return "auto"

    return config.changed({"backend.name": world.first(choose)})


def _release(error: BaseException | None) -> None:
    """A traceback keeps alive every activation of the pass that failed."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def out_of_memory(config: Config, error: BaseException) -> UserError:
    _release(error)
    cause = ". ".join(str(error).partition("\n")[0].rpartition("Allocator: ")[2].split(". ")[:2])
    lines = [f"Out of memory: {cause.rstrip('.')}." if cause else "Out of memory."]
    setting = "a smaller train.micro_batch, then recompute=full"
    # Whatever keeps the plan from being made, the user must still learn what happened.
    with suppress(*_FAILURES):
        answer = _ask({}, config, _SECONDS_TO_ANSWER)
        lines.append(answer["breakdown"])
        setting = answer["next"] or "more devices or a smaller model"
    lines.append(f"Try {setting}, or let --fit SIZE choose the settings.")
    return UserError("\n".join(lines))


def _answer() -> Json:
    from fsdp_trainer.planner import answers

    question = json.load(sys.stdin)
    config = Config.model_validate(question["config"])
    target = answers.choose_target(config, question["ranks"])
    try:
        if "size" in question:
            target = replace(target, **question["limits"])
            return answers.plan(config, target, question["size"], question["stated"])
        if "backend" in question:
            return answers.backend(config, target)
        return answers.explain(config, target)
    except UserError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print("\n" + json.dumps(_answer()))
