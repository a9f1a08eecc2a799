"""Writes checkpoints. All ranks write into a hidden folder, which one rename then commits."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from fsdp_trainer.config.schema import CheckpointConfig
from fsdp_trainer.contracts import Json, Shard
from fsdp_trainer.distributed.world import World
from fsdp_trainer.errors import UserError
from fsdp_trainer.runtime import hardware
from fsdp_trainer.runtime.job_memory import job_memory
from fsdp_trainer.storage.checkpoint.folder import RunFolder, sync, write_file, writing
from fsdp_trainer.storage.checkpoint.format import (
    MANIFEST,
    PARTS,
    assign,
    file_name,
    manifest_text,
    receipts,
)
from fsdp_trainer.storage.tensor_files import write_tensors

_REMEDY = "Earlier checkpoints are untouched. Free disk space, then continue with --resume."

Files = dict[str, dict[str, Tensor]]


class Saver:
    def __init__(
        self,
        folder: RunFolder,
        world: World,
        config: CheckpointConfig,
        identity: Json,
        omitted: Container[str] = (),
    ) -> None:
        """`identity` is the part of the manifest that is the same at every step."""
        self._omitted = omitted
        self._folder, self._config, self._identity = folder, config, identity
        self._world = world.for_thread()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._parts: list[Path] = []

    def save(self, progress: Json, sections: Mapping[str, Sequence[Shard]], keep: int) -> None:
        self.wait()
        shards = {
            (section, shard.name): shard
            for section, each in sections.items()
            for shard in each
            if shard.name not in self._omitted
        }
        offers = [(*key, s.shape, s.start, s.stop) for key, s in shards.items()]
        tensors = assign(self._world.gather(offers))
        files: Files = defaultdict(dict)
        for (section, name), shard in shards.items():
            mine = file_name(section, self._world.rank)
            if [shard.start, shard.stop, mine] in tensors[section][name]["pieces"]:
                files[mine][name] = shard.data
        contents = {**self._identity, "progress": progress, "tensors": tensors}
        if self._in_background(files):
            copies = {
                file: {name: data.to(hardware.CPU, copy=True) for name, data in each.items()}
                for file, each in files.items()
            }
            self._writing = self._thread.submit(self._write, contents, copies, keep)
        else:
            self._write(contents, files, keep)

    def _in_background(self, files: Files) -> bool:
        if self._config.background != "auto":
            return self._config.background
        size = sum(data.nbytes for each in files.values() for data in each.values())
        # A background save copies the state to host memory, which a CPU run needs for training.
        roomy = 2 * size * self._world.local_size < job_memory().available
        return not self._world.any(self._world.device == hardware.CPU or not roomy)

    def _write(self, contents: Json, files: Files, keep: int) -> None:
        step = contents["progress"]["step"]
        draft = self._folder.draft(step)

        def write_mine() -> Json:
            written = {}
            with writing(draft, _REMEDY):
                draft.mkdir(parents=True, exist_ok=True)
                for name, tensors in files.items():
                    digest = write_tensors(draft / name, tensors)
                    written[name] = {"bytes": (draft / name).stat().st_size, "sha256": digest}
            return written

        def commit(by_rank: list[Json]) -> None:
            written = {name: receipt for each in by_rank for name, receipt in each.items()}
            with writing(draft, _REMEDY):
                self._copy_parts(draft)
                written |= receipts(draft, PARTS)
                write_file(draft / MANIFEST, manifest_text({**contents, "files": written}))
                self._folder.commit(step)
                self._folder.prune(keep)

        try:
            by_rank = self._world.each(write_mine)
            self._world.first(lambda: commit(by_rank))
        except UserError:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def take_parts(self) -> None:
        """Rank 0 calls this once the run folder has the files that each checkpoint copies."""
        found = (path for part in PARTS for path in (self._folder.path / part).rglob("*"))
        self._parts = [path.relative_to(self._folder.path) for path in found if path.is_file()]

    def _copy_parts(self, draft: Path) -> None:
        """Copies them rather than links them, or one edit would damage every checkpoint."""
        for name in self._parts:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._folder.path / name, draft / name)
            sync(draft / name)

    def prune(self, keep: int) -> None:
        self.wait()

        def prune() -> None:
            with writing(self._folder.checkpoints):
                self._folder.prune(keep)

        self._world.first(prune)

    def poll(self) -> None:
        """Raises the error of a background write that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
