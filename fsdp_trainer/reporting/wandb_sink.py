"""Logs to wandb. A failure in wandb gives a warning and never stops training.

wandb drops a row whose step is not above the last one, as after a resume from an older checkpoint.
So its step only counts rows, the count lives in the run folder, and charts are against tokens.
"""

from __future__ import annotations

import json
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_trainer.config.credentials import scrub, scrub_text
from fsdp_trainer.reporting.text import is_number
from fsdp_trainer.runtime.private.wandb import release_run_id

if TYPE_CHECKING:
    from fsdp_trainer.contracts import Record
    from fsdp_trainer.reporting.document import Table

log = logging.getLogger(__name__)

STATE = "wandb.json"
START_SECONDS = 30.0
_VERSION = 1
_MAX_BINS = 512
_PERFORMANCE = {"tok_per_s", "mfu", "peak_mem_bytes", "data_wait", "elapsed_s", "time"}


@contextmanager
def _warn_on_error(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("wandb: %s. %s", scrub_text(str(error)).rstrip("."), consequence)


def _start(
    folder: Path, project: str, config: Mapping[str, Any], run_id: str, **options: Any
) -> Any:
    import wandb

    settings = wandb.Settings(
        # The command line and the console may hold credentials, so neither is captured.
        console="off",
        x_disable_meta=True,
        x_disable_machine_info=True,
        # Records carry memory and utilisation already.
        x_disable_stats=True,
        quiet=True,
        init_timeout=START_SECONDS,
        login_timeout=START_SECONDS,
        finish_timeout=60,
    )
    options.update(
        id=run_id,
        project=project,
        dir=folder,
        config=scrub(dict(config)),
        settings=settings,
        reinit="create_new",
    )
    wanted = wandb.setup().settings.mode != "disabled"
    with _warn_on_error(
        f"Logging offline instead; upload it later with `wandb sync`, in {folder}."
    ):
        run = wandb.init(**options)
        if run.disabled and wanted:
            run.finish()
            raise TimeoutError("nobody answered its request to log in")
        return run
    release_run_id(run_id)
    return wandb.init(**options, mode="offline")


def _histogram(counts: Sequence[float]) -> Any:
    import wandb

    width = -(-len(counts) // _MAX_BINS)
    starts = list(range(0, len(counts), width))
    bins = [sum(counts[start : start + width]) for start in starts]
    return wandb.Histogram(np_histogram=(bins, [*starts, len(counts)]))


class WandbSink:
    def __init__(
        self, folder: Path, project: str, config: Mapping[str, Any], first_step: int
    ) -> None:
        self._path = folder / STATE
        self._state: dict[str, Any] = {"version": _VERSION, "id": secrets.token_hex(6), "rows": 0}
        self._run: Any = None
        self._working = False
        if first_step and self._path.exists():
            with _warn_on_error(f"{self._path} is unusable, so this is a new wandb run."):
                self._state = self._read_state()
        with _warn_on_error("Training goes on without it."):
            self._write_state()
            name = folder.resolve().name
            self._run = _start(
                folder, project, config, self._state["id"], name=name, resume="allow"
            )
            if self._run.resumed:
                # A bucket's copy of the count is behind the server if the last machine was lost.
                self._run.log({}, commit=False)  # Until a row is begun, `step` is 0.
                self._state["rows"] = max(self._state["rows"], self._run.step - 1)
            self._run.define_metric("*", step_metric="tokens")
            self._working = True

    def _read_state(self) -> dict[str, Any]:
        state = json.loads(self._path.read_text())
        if state["version"] > _VERSION:
            raise ValueError(f"format version {state['version']} is newer than this program")
        return {"version": _VERSION, "id": str(state["id"]), "rows": int(state["rows"])}

    def _write_state(self) -> None:
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(self._state))
        draft.replace(self._path)

    def _row(self, record: Record) -> dict[str, Any]:
        import wandb

        values = dict(record.values)
        row = {"step": record.step, "tokens": values.pop("tokens")}
        if record.kind == "sample":
            cells = [record.step, values["prompt"], values["text"]]
            return row | {"samples": wandb.Table(["step", "prompt", "text"], [cells])}
        for key, value in values.items():
            name = f"{'perf' if key.partition('/')[0] in _PERFORMANCE else record.kind}/{key}"
            if isinstance(value, int | float):
                row[name] = value
            elif isinstance(value, list | tuple) and value and all(map(is_number, value)):
                row[name] = _histogram(value)
        return row

    def write(self, record: Record) -> None:
        if not self._working:
            return
        self._working = False
        with _warn_on_error("Training goes on without it."):
            # Save the count first: after a crash, wandb accepts a gap but drops a repeated step.
            self._state["rows"] += 1
            self._write_state()
            self._run.log(self._row(record), step=self._state["rows"], commit=True)
            self._working = True

    def close(self) -> None:
        run, self._run, self._working = self._run, None, False
        if run is not None:
            with _warn_on_error("Upload what is missing with `wandb sync`."):
                run.finish()


def log_tables(
    folder: Path, project: str, name: str, config: Mapping[str, Any], tables: Mapping[str, Table]
) -> None:
    """Logs one wandb run that holds a benchmark's tables, as `bench/<key>`."""
    with _warn_on_error("The tables were not logged."):
        import wandb

        run = _start(folder, project, config, secrets.token_hex(6), name=name, job_type="bench")
        try:
            run.log(
                {
                    f"bench/{key}": wandb.Table(list(table.columns), list(map(list, table.rows)))
                    for key, table in tables.items()
                }
            )
        finally:
            run.finish()
