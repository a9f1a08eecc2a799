"""A run whose `out` is in object storage works in a local folder, and uploads behind training.

Each rank uploads the files that it wrote, and the manifest goes last. Nodes may or may not share
the staging folder. A lost machine cannot release a lock, so there is none: each launch writes its
own mark into the bucket, and one that finds another's mark there stops.
"""

from __future__ import annotations

import json
import logging
import re
import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from fsdp_trainer.contracts import Json, Shard
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.bucket import BucketFolder
from fsdp_trainer.storage.checkpoint.folder import RunFolder, write_file
from fsdp_trainer.storage.checkpoint.format import MANIFEST, PARTS, Checkpoint, Damaged, file_name
from fsdp_trainer.storage.checkpoint.saver import Saver
from fsdp_trainer.storage.remote import Place, Url

logger = logging.getLogger(__name__)

MIRROR_SECONDS = 60.0
MARK = ".launch"
_MARK_VERSION = 1
_NEEDED_ON_RESUME = ("config.yaml", "metrics.jsonl", "wandb.json", *PARTS)
_NOT_MIRRORED = ("checkpoints", "wandb")
_OF_A_CHECKPOINT = re.compile(rf"[a-z]+-\d{{5}}\.safetensors|({'|'.join(PARTS)})/.+")


class Superseded(UserError):
    """Another launch has taken the run over."""


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


class StagedFolder(BucketFolder):
    _local_path = staticmethod(remote.working_folder)

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._mark = self.path / MARK
        self._sent: dict[Path, tuple[int, int]] = {}
        self._mirroring = threading.Lock()

    # Starting

    def join(self, world: World) -> None:
        self._finish_upload(world)
        world.first(self._pull)

    def _is_ours(self, retry: bool = True) -> bool:
        """Returns whether the bucket's latest launch had its rank 0 in this staging folder."""
        with suppress(remote.Missing, FileNotFoundError):
            return self._mark.read_bytes() == remote.read(self.place / MARK, retry)
        return False

    def _unsent(self) -> Checkpoint | None:
        staged = sorted(self.checkpoints.glob(f"step-*/{MANIFEST}"))
        if staged and self._is_ours():
            with suppress(Damaged):
                checkpoint = Checkpoint.open(staged[-1].parent)
                if not self._url(staged[-1]).exists():
                    return checkpoint
        return None

    def _intact(self, unsent: Checkpoint) -> Iterator[str]:
        here = Checkpoint(self.draft(unsent.step), unsent.manifest)
        for name in unsent.manifest["files"]:
            with suppress(Damaged):
                here.verify([name])
                yield name

    def _finish_upload(self, world: World) -> None:
        """Finishes the upload of the last launch, if these nodes still hold all of its files."""
        leads = world.local_rank == 0
        unsent = next(filter(None, world.each(lambda: self._unsent() if leads else None)), None)
        if unsent is None:
            return
        held = world.each(lambda: list(self._intact(unsent)) if leads else [])
        holders = {name: rank for rank, names in enumerate(held) for name in names}
        if holders.keys() != unsent.manifest["files"].keys():
            logger.warning("Step %d was not uploaded, and a part of it is lost.", unsent.step)
            return
        logger.info("Uploading step %d, which the last launch left unfinished.", unsent.step)
        mine = [name for name, rank in holders.items() if rank == world.rank]
        # Rank 0 of that launch has the manifest and the metrics, and may have another rank now.
        first = world.each(lambda: leads and self._is_ours()).index(True)
        self._upload(unsent.step, mine, world, first)

    def _pull(self) -> None:
        """Files of our own last launch are kept, since they are newer than the bucket's."""
        if self._is_ours():
            return
        with remote.caching():
            _delete(self._mark)
            for path in self._mirrored():
                _delete(path)
            for name in _NEEDED_ON_RESUME:
                url = self.place / name
                for one in [url] if url.is_file() else [url / key for key in remote.objects(url)]:
                    path = remote.working_folder(one)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    remote.download(one, path)
                    self._sent[path] = _stamp(path)

    def claim(self) -> None:
        _delete(self.checkpoints)  # First, or the new mark would vouch for what is left there.
        mark = json.dumps({"version": _MARK_VERSION, "launch": secrets.token_hex(16)})
        remote.write(self.place / MARK, mark.encode())
        write_file(self._mark, mark)

    def _require_ours(self, retry: bool = True) -> None:
        if not self._is_ours(retry):
            raise Superseded(
                f"out: another launch has taken over {self.place}, or it was deleted, so this one "
                "saves nothing more there."
            )

    # The small files

    def _url(self, path: Path) -> Url:
        return self.place / path.relative_to(self.path).as_posix()

    def _mirrored(self) -> list[Path]:
        names = self.path.glob("[!.]*")
        return [p for p in names if p.name not in _NOT_MIRRORED and p.suffix != ".tmp"]

    def _mirror(self, retry: bool = True) -> None:
        with self._mirroring:
            self._require_ours(retry)
            for top in self._mirrored():
                for path in filter(Path.is_file, [top, *top.rglob("*")]):
                    if self._sent.get(path) != (stamp := _stamp(path)):
                        remote.upload(path, self._url(path), retry)
                        self._sent[path] = stamp

    def _try_to_mirror(self) -> None:
        try:
            self._mirror(retry=False)
        except UserError as error:
            logger.warning("The metrics were not uploaded. %s", str(error).partition("\n")[0])

    @contextmanager
    def mirroring(self, world: World) -> Iterator[None]:
        if world.rank:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
            for path in self.path.glob(f"*-rank{world.rank}.*"):
                remote.upload(path, self._url(path))
            return
        ended = threading.Event()

        def keep_mirroring() -> None:
            while not ended.wait(MIRROR_SECONDS):
                self._try_to_mirror()

        self._mirror()
        threading.Thread(target=keep_mirroring, name="mirror", daemon=True).start()
        try:
            yield
        except Exception:
            self._try_to_mirror()  # They may show why the run failed.
            raise
        finally:
            ended.set()
        self._mirror()

    # Checkpoints

    def draft(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def commit(self, step: int) -> None:
        """Does nothing: a staged checkpoint counts only after `upload`."""

    def _upload(self, step: int, mine: Sequence[str], world: World, first: int = 0) -> None:
        draft, leads = self.draft(step), world.rank == first

        def send_mine() -> None:
            for name in mine:
                remote.upload(draft / name, self._url(draft / name))

        def commit() -> None:
            self._mirror()  # So that the metrics reach as far as the checkpoint does.
            remote.upload(draft / MANIFEST, self._url(draft / MANIFEST))
            remote.write(self._url(self._has_saved), b"")

        try:
            world.each(self._require_ours if leads else lambda: None)
            world.each(send_mine)
            world.each(commit if leads else lambda: None)
        except Superseded:
            raise
        except UserError as error:
            raise UserError(
                f"{error}\nEarlier checkpoints are untouched, and step {step} is kept in {draft}. "
                "On the same machines, --resume uploads it and carries on."
            ) from error

    def upload(self, step: int, keep: int, world: World) -> None:
        """Every rank calls this once the staged checkpoint is whole."""
        mine = [path.name for path in self.draft(step).glob(file_name("*", world.rank))]
        if world.rank == 0:
            mine += Checkpoint.open(self.draft(step)).part_files()
        self._upload(step, mine, world)
        world.first(lambda: self.prune(keep))
        if world.local_rank == 0:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            self.drop_copies()

    def prune(self, keep: int) -> None:
        if surplus := self.surplus(keep):
            self._require_ours()
            for url, files in self._steps().values():
                if url in surplus:
                    self._remove(url, files)

    def _remove(self, url: Url, names: Sequence[str]) -> None:
        # The manifest first, so that a half-deleted checkpoint is never taken for a damaged one.
        for name in sorted(names, key=lambda name: name != MANIFEST):
            remote.remove(url / name)

    def rewind(self, step: int) -> None:
        self._require_ours()
        for saved, (url, files) in reversed(self._steps().items()):
            if MANIFEST not in files:
                self._remove(url, list(filter(_OF_A_CHECKPOINT.fullmatch, files)))
            elif saved > step:
                self._move_aside(url, files)

    def set_aside(self, path: Path) -> None:
        url = self._url(path)
        if names := [""] if url.is_file() else list(remote.objects(url)):
            self._move_aside(url, names)
        _delete(path)

    def _move_aside(self, url: Url, names: Sequence[str]) -> None:
        targets = (self.place / "set-aside" / f"{url.name}{f'.{n}' if n else ''}" for n in count())
        target = next(one for one in targets if not one.exists())
        for name in sorted(names, key=lambda name: name == MANIFEST):
            remote.copy(url / name, target / name)
        self._remove(url, names)
        logger.info("Moved %s to %s.", url, target)


class UploadingSaver(Saver):
    """Holds one checkpoint at a time: a save waits for the upload of the one before."""

    _folder: StagedFolder

    def save(self, progress: Json, sections: Mapping[str, Sequence[Shard]], keep: int) -> None:
        super().save(progress, sections, keep=0)
        self._writing = self._thread.submit(self._upload, self._writing, progress["step"], keep)

    def _upload(self, writing: Future[None] | None, step: int, keep: int) -> None:
        if writing is not None:
            writing.result()
        self._folder.upload(step, keep, self._world)


def out_folder(place: Place) -> RunFolder:
    return StagedFolder(place) if isinstance(place, Url) else RunFolder(place)


def saver_for(folder: RunFolder) -> type[Saver]:
    return UploadingSaver if isinstance(folder, StagedFolder) else Saver
