"""Names the commit of a model on the Hub, and opens it again after its branch has moved on."""

from __future__ import annotations

from pathlib import Path

from fsdp_trainer.contracts import Json
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf import files
from fsdp_trainer.storage import remote


def pin(name: str | None) -> Json:
    """Returns the repository, its commit and the model's files, or nothing for a path."""
    if not name or remote.is_url(name) or Path(name).expanduser().exists():
        return {}
    weights = files.weight_files(name)
    folder = weights[0].parent  # The Hub's cache names a snapshot after its commit.
    index = [path.name for path in folder.glob("*.index.json")]
    names = {"config.json", *index, *(path.name for path in weights), *files.other_files(name)}
    return {"name": name, "commit": folder.name, "files": sorted(names)}


def snapshot(pinned: Json) -> Path:
    """Returns the folder of what `pin` gave.

    Only files that are not in the cache are downloaded.
    """
    from huggingface_hub import hf_hub_download

    name, commit = pinned["name"], pinned["commit"]
    try:
        found = {file: hf_hub_download(name, file, revision=commit) for file in pinned["files"]}
    except Exception as error:  # Its HTTP client raises types of its own.
        raise UserError(
            f"model.path: the adapters were trained on commit {commit} of {name}, which cannot be "
            f"fetched: {files.summary(error)}.\nGive a copy of it with model.path=PATH."
        ) from error
    return Path(found["config.json"]).parent
