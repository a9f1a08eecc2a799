"""Ranks forked from a server that has done the slow imports, so that a restart costs little."""

import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

import fsdp_trainer
from fsdp_trainer.cli.main import show_notices
from tests import runs
from tests.ranks import free_port

FORKS = multiprocessing.get_context("forkserver")


def _rank(environment, log, data, overrides):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    show_notices()
    fsdp_trainer.train(runs.tiny(data), overrides, resume=True)


class Launch:
    """`caches` has one folder for each rank. Ranks with different ones are different nodes."""

    def __init__(self, log, caches, data, *overrides):
        FORKS.set_forkserver_preload(["tests.storage.preloaded"])
        self._log, self.ranks = Path(log), []
        self._log.write_text("")
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(caches)}
        for rank, cache in enumerate(caches):
            own = {
                "RANK": rank,
                "GROUP_RANK": caches.index(cache),
                "LOCAL_RANK": caches[:rank].count(cache),
                "LOCAL_WORLD_SIZE": caches.count(cache),
            }
            named = {"FSDP_TRAINER_CACHE": cache} | (shared | own if len(caches) > 1 else {})
            environment = dict(os.environ) | {name: str(value) for name, value in named.items()}
            arguments = (environment, log, str(data), overrides)
            self.ranks.append(FORKS.Process(target=_rank, args=arguments))
            self.ranks[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.kill()
            rank.join()

    def said(self):
        return self._log.read_text()

    def steps(self):
        return [int(step) for step in re.findall(r"^step (\d+)/", self.said(), re.MULTILINE)]

    def is_alive(self):
        return all(rank.is_alive() for rank in self.ranks)

    def until(self, condition, pause=0.01):
        deadline = time.monotonic() + 300
        while not condition():
            assert self.is_alive() and time.monotonic() < deadline, self.said()
            time.sleep(pause)

    def finish(self, status=0):
        with self:
            for rank in self.ranks:
                rank.join(300)
            assert {rank.exitcode for rank in self.ranks} == {status}, self.said()
        return self
