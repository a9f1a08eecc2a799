"""Writes a run's folder at its start: its recipe, and copies of what it needs from elsewhere."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdp_trainer.config.load import dump_recipe
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.folder import RunFolder, write_file, writing
from fsdp_trainer.storage.checkpoint.format import (
    BASE,
    MANIFEST,
    PARTS,
    SOURCE,
    Checkpoint,
    manifest_text,
    receipts,
)
from fsdp_trainer.training.builder.base_model import base_copy
from fsdp_trainer.training.builder.resolve import Resolved
from fsdp_trainer.training.builder.source_files import new_source, run_source
from fsdp_trainer.training.builder.stored import trusts

logger = logging.getLogger(__name__)


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft, so that the folder appears whole or not at all."""
    draft = path.with_name(f".{path.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    yield draft
    draft.rename(path)


def write_run_folder(
    folder: RunFolder,
    resolved: Resolved,
    resumed: Checkpoint | None,
    previous: Checkpoint | None,
    base: Checkpoint | None,
) -> None:
    """Nothing is written until the run is known to start, so a refused one leaves no trace."""
    with writing(folder.path):
        folder.claim()
        _clear(folder, resolved)
        if resumed is not None:
            _take_over(folder, resumed)
        folder.rewind(resumed.step if resumed else 0)
        write_file(folder.recipe, dump_recipe(resolved.recorded))
        _copy_tokenizer(folder, resolved)
        _copy_source(folder, resolved, resumed or previous)
        if base is not None and not (folder.place / BASE / MANIFEST).exists():
            with _new_folder(folder.path / BASE) as draft:
                _copy_model(base, draft)


def _clear(folder: RunFolder, resolved: Resolved) -> None:
    """Sets aside what is there, which may be the user's own or come from an attempt with other
    settings.
    """
    config = resolved.config
    if not folder.holds_a_run():
        folder.set_aside(folder.recipe)
    if not folder.has_ever_saved():
        if config.data.chat_template and config.data.tokenizer == str(folder.place / "tokenizer"):
            raise UserError(
                "out: holds data.tokenizer where the run would keep its own copy, with "
                "data.chat_template. Choose another folder."
            )
        in_use = (config.data.tokenizer, getattr(config.model, "path", None))
        for name in (*PARTS, BASE):
            if str(folder.place / name) not in (*in_use, config.model.init_from):
                folder.set_aside(folder.path / name)


def _take_over(folder: RunFolder, resumed: Checkpoint) -> None:
    """Later checkpoints copy their parts from the run folder, so it gets those of this one."""
    if resumed.run is not None and not folder.holds_a_run():
        with suppress(FileNotFoundError):
            metrics = remote.local_if_there(resumed.run / folder.metrics.name)
            shutil.copyfile(metrics, folder.metrics)
    for name in PARTS:
        part = resumed.part(name)
        if part and receipts(part.parent, [name]) != receipts(folder.path, [name]):
            with _new_folder(folder.path / name) as draft:
                shutil.copytree(part, draft)
                folder.set_aside(folder.path / name)


def _copy_tokenizer(folder: RunFolder, resolved: Resolved) -> None:
    data = resolved.config.data
    built_in = data.tokenizer == "bytes" and not data.chat_template
    if resolved.tokenizer and not built_in and not folder.tokenizer.exists():
        with _new_folder(folder.tokenizer) as draft:
            draft.mkdir()
            resolved.tokenizer.save(str(draft))


def _copy_source(folder: RunFolder, resolved: Resolved, earlier: Checkpoint | None) -> None:
    """Copy what an export needs of the source. An adapter run needs all of it, so keeps none."""
    config, trusted = resolved.config, trusts(resolved.config.model)
    if config.adapter.kind != "none" or folder.source.exists():
        return
    try:
        if earlier is not None and (earlier.holds_its_parts or earlier.part(SOURCE)):
            source = run_source(earlier, trusted)
        else:
            source = new_source(config, trusted, resolved.stored)
    except UserError as error:
        # Only an old run that kept no copy can have lost its source, and it must still go on.
        logger.warning("The source model is gone, so exports will lack its other files. %s", error)
        return
    if source is not None:
        with _new_folder(folder.source) as draft:
            source.keep(draft)


def _copy_model(checkpoint: Checkpoint, target: Path) -> None:
    """Copies the checkpoint without its optimizer.

    On one file system, its weights take no more space.
    """
    target.mkdir()
    files = {}
    for name in checkpoint.section("weights").files:
        original, copy = remote.local(checkpoint.folder / name), target / Path(name).name
        try:
            os.link(original, copy)
        except OSError:
            shutil.copyfile(original, copy)
        files[name] = checkpoint.manifest["files"][name]
    for name in PARTS:
        if part := checkpoint.part(name):
            shutil.copytree(part, target / name)
    if own_base := base_copy(checkpoint):
        _copy_model(own_base, target / BASE)
    tensors = {"weights": checkpoint.manifest["tensors"]["weights"]}
    contents = {"tensors": tensors, "files": files | receipts(target, PARTS)}
    write_file(target / MANIFEST, manifest_text(checkpoint.manifest | contents))
