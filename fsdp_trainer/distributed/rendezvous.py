"""Lets a launcher's ranks meet at MASTER_ADDR and MASTER_PORT.

Ranks that torchrun restarts may get the same store, with the last attempt's addresses and failure
still in it. Each node counts its own restarts, so that count cannot tell attempts apart. Instead
each rank draws a ticket, and rank 0 answers it with the number of the attempt.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from fsdp_trainer.distributed import launcher
from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

_NOTICE_SECONDS = 20.0
_USUAL_TIMEOUT = timedelta(minutes=30)


def ranks_named(ranks: Sequence[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"{noun} {', '.join(map(str, ranks[:8]))}{more}"


def address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def in_launchers_store() -> bool:
    """Returns whether torchrun holds the store. If not, rank 0 does."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _lead(store: dist.Store, size: int, seconds: float) -> tuple[int, list[int]]:
    attempt, answered, missing = store.add("attempts", 1), 0, list(range(1, size))
    began, noticed = time.monotonic(), False
    while missing and (waited := time.monotonic() - began) < seconds:
        if waited > _NOTICE_SECONDS and not noticed:
            logger.info("Waiting for %s to join at %s.", ranks_named(missing), address())
            noticed = True
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"ticket/{ticket}", str(attempt))
        answered = drawn
        time.sleep(0.02)
        missing = [rank for rank in missing if not store.check([f"{attempt}/joined/{rank}"])]
    store.set(f"{attempt}/missing", json.dumps(missing))
    return attempt, missing


def _follow(store: dist.Store, rank: int) -> tuple[int, list[int]]:
    attempt = int(store.get(f"ticket/{store.add('tickets', 1)}"))
    store.set(f"{attempt}/joined/{rank}", "")
    return attempt, json.loads(store.get(f"{attempt}/missing"))


def meet(size: int, minutes: float) -> tuple[dist.Store, int]:
    """Returns an empty store that all ranks have reached, and this one's rank."""
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        value = os.environ.get(name, "")
        if not (value if name == "MASTER_ADDR" else value.isdecimal() and int(value) < 1 << 16):
            raise UserError(f"WORLD_SIZE is set, but not by a launcher: {name} is {value!r}.")
    rank, patience = int(os.environ["RANK"]), timedelta(minutes=minutes) or _USUAL_TIMEOUT
    try:
        tcp = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=rank == 0 and not in_launchers_store(),
            timeout=patience + timedelta(seconds=10),  # So that rank 0 says who is missing.
            wait_for_workers=False,
            multi_tenant=True,
        )
        store = dist.PrefixStore("fsdp-trainer", tcp)
        attempt, missing = (
            _follow(store, rank) if rank else _lead(store, size, patience.total_seconds())
        )
    except RuntimeError as error:
        raise UserError(
            f"Rank {rank} could not meet the others at {address()}: "
            f"{str(error).splitlines()[0].rstrip('.')}.\n"
            "MASTER_ADDR must be rank 0's node, and MASTER_PORT a free port on it."
        ) from error
    if missing:
        time.sleep(1)  # The others have yet to read that.
        raise UserError(
            f"Of {size} ranks, {ranks_named(missing)} did not join at {address()} within "
            f"{patience.total_seconds() / 60:g} minutes (train.hang_minutes). See their output."
        )
    tcp.set_timeout(_USUAL_TIMEOUT)
    return dist.PrefixStore(str(attempt), store), rank


def warn_of_launchers_store() -> None:
    if launcher.ELASTIC and in_launchers_store():
        logger.warning(
            "A node that joins later will hang in torchrun. Start every torchrun with "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, as launch/torchrun.sh does."
        )
