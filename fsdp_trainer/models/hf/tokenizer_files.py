"""Writes the tokenizer files and stop tokens of an export."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fsdp_trainer.contracts import Json, Tokenizer

_CONFIG = "tokenizer_config.json"
_VOCABULARY = (
    "tokenizer.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
)
_SETTINGS = (_CONFIG, "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*")


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, contents: Json) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _meaning(folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    """Returns how it splits text, and its other settings: the same however its files were saved."""
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception:  # The Rust parser raises plain Exception.
        return object(), object()
    backend = json.loads(loaded.backend_tokenizer.to_str()) if loaded.is_fast else {}
    splitting = [backend.get(key) for key in ("normalizer", "pre_tokenizer", "model")]
    splitting += [loaded.get_vocab(), loaded("").input_ids]
    return splitting, (loaded.chat_template, loaded.special_tokens_map)


def _make_portable(path: Path) -> None:
    """Rewrites the tokenizer's config for older readers.

    transformers 4 knows neither 5's name for the generic class nor its list of extra tokens.
    """
    config = _read(path)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    _write(path, {k: v for k, v in config.items() if k not in ("is_local", "local_files_only")})


def _add_stop_tokens(folder: Path, ids: list[int]) -> None:
    path, model = folder / "generation_config.json", _read(folder / "config.json")
    model = {**(model.get("text_config") or {}), **model}
    config = _read(path) or {
        k: model.get(k) for k in ("bos_token_id", "eos_token_id", "pad_token_id")
    }
    stated = config.get("eos_token_id")
    stops = [stated] if isinstance(stated, int) else stated or []
    if added := [one for one in dict.fromkeys(ids) if one not in stops]:
        _write(path, {**config, "eos_token_id": stops + added})


def write_tokenizer(folder: Path, tokenizer: Tokenizer, trust_remote_code: bool) -> None:
    """Writes the run's tokenizer. The source's files in `folder` stay as far as it is the same."""
    with TemporaryDirectory(dir=folder.parent) as temporary:
        tokenizer.save(temporary)
        saved = Path(temporary)
        stops = list(_read(saved / _CONFIG).get("end_of_turn_ids", ()))
        same_vocabulary = same_settings = False
        if _matching(folder, _VOCABULARY):
            ours, theirs = _meaning(saved, trust_remote_code), _meaning(folder, trust_remote_code)
            same_vocabulary, same_settings = ours[0] == theirs[0], ours == theirs
            stops += [] if same_settings else [tokenizer.eos_id]
        if not same_settings:
            for path in _matching(
                folder, _SETTINGS if same_vocabulary else _SETTINGS + _VOCABULARY
            ):
                path.unlink()
            _make_portable(saved / _CONFIG)
            shutil.copytree(saved, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if (folder / "config.json").exists():
        _add_stop_tokens(folder, stops)
