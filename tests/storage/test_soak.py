"""300 SIGKILLs of live runs, after which each run must have the losses of one that had none.

A seed chooses each kill's aim, delay and victim. Where it fell is read afterwards from the disk.
"""

import random
import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests import runs
from tests.storage.launches import Launch

pytestmark = pytest.mark.slow

KILLS_IN_A_RUN = 15
SETTINGS = ("train.steps=5000", "model.dropout=0.1", "compile=false", "device=cpu")


def _cpu_seconds():
    family = [me := psutil.Process(), *me.children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


@pytest.fixture(scope="module")
def tally(port, pytestconfig):
    counts = Counter()
    yield counts
    terminal = pytestconfig.pluginmanager.get_plugin("terminalreporter")
    with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        terminal.write_line(f"\n{counts.total()} kills in {_cpu_seconds():.0f} CPU-seconds")
        for (place, phase), count in sorted(counts.items()):
            terminal.write_line(f"  {place:<5} {phase:<8} {count}")


def _phase(working):
    """Of a run that has taken a step, by the folder in which rank 0 works."""
    checkpoints = working / "checkpoints"
    if "staging" not in working.parts:
        return "save" if any(checkpoints.glob(".unfinished-*")) else "steps"
    try:
        if any(checkpoints.glob("*/manifest.json")):
            return "upload"
        return "save" if any(checkpoints.glob("step-*")) else "steps"
    except FileNotFoundError:  # It was being cleared.
        return "steps"


def _kill(launch, chance):
    """All ranks at once, as a lost machine does; or one, and soon the rest, as a launcher does."""
    victims = chance.choice([launch.ranks, *([rank] for rank in launch.ranks)])
    assert launch.is_alive(), launch.said()
    for rank in victims:
        rank.kill()
    for rank in victims:
        rank.join()
    assert {rank.exitcode for rank in victims} == {-signal.SIGKILL}, launch.said()


def _resumed_step(launch):
    said = launch.said()
    assert not re.search("damaged|Skipping", said), said  # A torn checkpoint must never count.
    return int(found[1]) if (found := re.search(r"Resuming after step (\d+)", said)) else 0


@pytest.mark.parametrize("place", ["local", "s3"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("backend", runs.BACKENDS)
def test_kills_change_no_loss(backend, ranks, place, data, bucket, tmp_path, tally):
    chance = random.Random(f"{backend} {ranks} {place}")
    machines, log = [tmp_path / "a", tmp_path / "b"], tmp_path / "log"
    settings = (*SETTINGS, f"backend.name={backend}")
    out, working, source = tmp_path / "run", tmp_path / "run", data
    if place == "s3":
        out, source = bucket / "run", (bucket / "tokens.npy").put(data)
        working = machines[0] / "staging" / str(out).removeprefix("s3://")
    aims = ["start-up", "steps", "save", *["upload"] * (place == "s3")]
    start_up, furthest, resumed = None, 0, [0]

    for _ in range(KILLS_IN_A_RUN):
        caches = [machines[0], chance.choice(machines)][:ranks]
        saving = {"every": (2, 5, 9), "keep": (1, 2), "background": (True, False)}
        options = [f"checkpoint.{key}={chance.choice(values)}" for key, values in saving.items()]
        aim = chance.choice(aims if start_up else aims[1:])
        with Launch(log, caches, source, f"out={out}", *settings, *options) as launch:
            if aim == "start-up":
                time.sleep(chance.uniform(0, start_up))
            else:
                began = time.monotonic()
                launch.until(launch.steps)
                start_up = time.monotonic() - began
                enough = chance.randint(1, 15)
                launch.until(lambda: len(launch.steps()) >= enough)  # noqa: B023
                launch.until(lambda: _phase(working) == aim, pause=0.001)  # noqa: B023
                time.sleep(chance.uniform(0, {"steps": 0.02, "save": 0.004, "upload": 0.1}[aim]))
            _kill(launch, chance)
            time.sleep(chance.uniform(0, 0.05))
        tally[place, _phase(working) if launch.steps() else "start-up"] += 1
        if step := _resumed_step(launch):
            resumed.append(step)
        elif launch.steps():
            resumed.append(0)
        furthest = max([furthest, *launch.steps()])
        for machine in machines:
            if chance.random() < 0.4:  # It never comes back.
                shutil.rmtree(machine, ignore_errors=True)

    end, caches = f"train.stop_after={furthest + 5}", machines[:ranks]
    last = Launch(log, caches, source, f"out={out}", *settings, end).finish()
    resumed.append(_resumed_step(last))
    assert resumed == sorted(resumed) and len(set(resumed)) > 3
    whole = tmp_path / "whole"
    Launch(log, machines[:1] * ranks, data, f"out={whole}", *settings, end).finish()
    curve = runs.curve(out).tolist() if isinstance(out, Path) else out.curve()
    assert len(curve) == furthest + 5 and curve == runs.curve(whole).tolist()
