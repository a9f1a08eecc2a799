"""Reads a run folder in object storage. A checkpoint there counts once it has a manifest."""

from __future__ import annotations

import shutil
from collections import defaultdict

from fsdp_trainer.storage import remote
from fsdp_trainer.storage.checkpoint.folder import STEP, RunFolder
from fsdp_trainer.storage.checkpoint.format import MANIFEST
from fsdp_trainer.storage.remote import Place, Url


class BucketFolder(RunFolder):
    place: Url

    def __init__(self, url: Url) -> None:
        super().__init__(self._local_path(url))
        self.place = url

    _local_path = staticmethod(remote.copy_of)

    def _steps(self) -> dict[int, tuple[Url, list[str]]]:
        """Returns each checkpoint's prefix and files, whole or not, oldest first."""
        prefix, files = self.place / self.checkpoints.name, defaultdict(list)
        for folder, _, name in (key.partition("/") for key in remote.objects(prefix)):
            if match := STEP.fullmatch(folder):
                files[int(match[1]), folder].append(name)
        return {step: (prefix / folder, files[step, folder]) for step, folder in sorted(files)}

    def saved(self) -> list[Place]:
        return [url for url, files in self._steps().values() if MANIFEST in files]

    def has_ever_saved(self) -> bool:
        return bool(self.saved()) or (self.place / self._has_saved.name).exists()

    def fetch(self) -> None:
        remote.local_if_there(self.place / self.metrics.name)

    def drop_copies(self) -> None:
        """Deletes copies of pruned checkpoints, with which following a live run would fill the
        disk.
        """
        copies = remote.copy_of(self.place / self.checkpoints.name)
        for path in set(copies.glob("step-*")) - set(map(remote.copy_of, self.saved())):
            shutil.rmtree(path, ignore_errors=True)


def run_folder(place: Place) -> RunFolder:
    return BucketFolder(place) if isinstance(place, Url) else RunFolder(place)
