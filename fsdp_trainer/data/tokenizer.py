"""Loads the byte tokenizer and Hugging Face's, and tells whether two are the same."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fsdp_trainer.contracts import Json, Tokenizer
from fsdp_trainer.data import byte_files
from fsdp_trainer.errors import UserError
from fsdp_trainer.storage import remote

BYTES = "bytes"
# A tokenizer's folder is often a model's, whose weights need not be downloaded.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")
_CONFIGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json")
_USUAL_ENDS = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>"}
_PROBE = "The Quick fox didn't jump,  12345 times!\n\n\tdef naïve(x): return 'Straße 東京 🙂'\n"


class ByteTokenizer:
    vocab_size = 256
    eos_id = 0
    bos_id: int | None = None
    adds_bos = False

    @cached_property
    def pretrained(self) -> Any:
        """Returns the same tokenizer for transformers, which renders chat templates."""
        from tokenizers import Tokenizer as Core
        from transformers import PreTrainedTokenizerFast

        core = Core.from_str(json.dumps(byte_files.json_files()["tokenizer.json"]))
        config = byte_files.json_files()["tokenizer_config.json"]
        del config["tokenizer_class"]
        return PreTrainedTokenizerFast(tokenizer_object=core, **config)

    def encode(self, texts: Sequence[str]) -> list[Any]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        # A model's vocabulary may be larger than ours; 0xFF decodes as the replacement character.
        return bytes(min(int(one), 0xFF) for one in ids).decode(errors="replace")

    def save(self, folder: str) -> None:
        byte_files.write(Path(folder))
        if "pretrained" in vars(self):  # It may have been given a chat template.
            _save(self.pretrained, folder)


def _from_lone_file(file: str) -> Any:
    """The `tokenizers` library saves this file alone, and it does not say which token is EOS."""
    from transformers import PreTrainedTokenizerFast

    pretrained = PreTrainedTokenizerFast(tokenizer_file=file)
    ends = sorted(pretrained.get_added_vocab().keys() & _USUAL_ENDS)
    if len(ends) != 1:
        config = os.path.join(os.path.dirname(file), "tokenizer_config.json")
        raise UserError(
            f"data.tokenizer: {file} does not say which token ends a document.\nWith the file "
            f'named tokenizer.json, write {{"eos_token": "THAT TOKEN"}} to {config}.'
        )
    pretrained.eos_token = ends[0]
    return pretrained


def _save(pretrained: Any, folder: str) -> None:
    try:
        pretrained.save_pretrained(folder)
    except Exception as error:
        # The Rust library raises a plain Exception for a full disk.
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


class HFTokenizer:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self.pretrained = (
                _from_lone_file(name)
                if os.path.isfile(name)
                else AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
            )
        except UserError:
            raise
        except Exception as error:  # The Rust parser raises plain Exception.
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            remedy = "Give `bytes`, a Hugging Face name, or a folder with tokenizer files."
            if "trust_remote_code" in str(error):
                cause = "it comes with code of its own, which runs only on request."
                remedy = "If you trust it, set model.trust_remote_code=true (--trust-remote-code)."
            raise UserError(f"data.tokenizer: cannot load {name}: {cause}\n{remedy}") from error
        self._backend = getattr(self.pretrained, "backend_tokenizer", None)
        if self._backend is not None:
            # A saved tokenizer may carry these, and would then cut every document short.
            self._backend.no_truncation()
            self._backend.no_padding()
        ids = set(self.pretrained.get_vocab().values())
        # Given only a model's config, transformers makes a tokenizer with no words.
        if len(ids - set(self.pretrained.all_special_ids)) < 2:
            raise UserError(f"data.tokenizer: {name} has no tokenizer files. Name one that does.")
        self.vocab_size = max(ids) + 1
        ends = (getattr(self.pretrained, f"{role}_token_id") for role in ("eos", "sep", "bos"))
        eos_id = next((one for one in ends if one is not None), None)
        if eos_id is None:
            raise UserError(
                f"data.tokenizer: {name} has no token to end a document with.\n"
                "Set eos_token in its tokenizer_config.json."
            )
        self.eos_id: int = eos_id
        # Flags such as add_bos_token are often absent or wrong, so the tokenizer is tried.
        plain, marked = self.encode([_PROBE])[0].tolist(), self.pretrained.encode(_PROBE)
        self.adds_bos = marked[: len(plain)] != plain and marked[1 : len(plain) + 1] == plain
        self.bos_id: int | None = marked[0] if self.adds_bos else self.pretrained.bos_token_id

    def encode(self, texts: Sequence[str]) -> list[Any]:
        if self._backend is None:
            rows = (self.pretrained.encode(text, add_special_tokens=False) for text in texts)
        else:
            encoded = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
            rows = (one.ids for one in encoded)
        return [np.array(row, np.int32) for row in rows]

    def decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.decode([int(one) for one in ids], clean_up_tokenization_spaces=False)

    def save(self, folder: str) -> None:
        _save(self.pretrained, folder)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Tokenizer:
    """Loads `bytes`, a Hugging Face name, or a folder that a tokenizer was saved to."""
    if remote.is_url(name):
        url = remote.Url.parse(name.removesuffix("/tokenizer.json"))
        name = str(remote.local(url, lambda file: not file.endswith(_WEIGHTS)))
    path = Path(name).expanduser()
    if path.name == "tokenizer.json" and path.is_file():
        path = path.parent
    if name == BYTES or byte_files.holds_bytes(path):
        tokenizer = ByteTokenizer()
        if name != BYTES and (path / "chat_template.jinja").is_file():
            tokenizer.pretrained = HFTokenizer(str(path), False).pretrained
        return tokenizer
    if (path / "tokenizer.json").is_file() and not any((path / one).exists() for one in _CONFIGS):
        path /= "tokenizer.json"
    if path.suffix == ".json" and path.is_file():
        return HFTokenizer(str(path), False)
    if not path.is_dir() and name.startswith(("/", ".", "~")):
        raise UserError(f"data.tokenizer: {name} is not a folder. Check the path.")
    return HFTokenizer(str(path) if path.is_dir() else name, trust_remote_code)


def chat_settings(tokenizer: Any) -> tuple[Any, Json] | None:
    """Returns what opening conversations sets in a tokenizer, for ranks that do not open them."""
    if (pretrained := getattr(tokenizer, "__dict__", {}).get("pretrained")) is None:
        return None
    stops = {key: ids for key, ids in pretrained.init_kwargs.items() if key == "end_of_turn_ids"}
    return pretrained.chat_template, stops


def apply_chat_settings(tokenizer: Any, settings: tuple[Any, Json] | None) -> None:
    if settings is not None:
        tokenizer.pretrained.chat_template, stops = settings
        tokenizer.pretrained.init_kwargs.update(stops)


def choose_bos(tokenizer: Tokenizer, bos: Literal["auto"] | bool) -> int | None:
    """Returns the id to put before each document, as `data.bos` asks."""
    if bos is True and tokenizer.bos_id is None:
        raise UserError("data.bos=true (--bos), but the tokenizer has no BOS token. Use `auto`.")
    return tokenizer.bos_id if (tokenizer.adds_bos if bos == "auto" else bos) else None


def identity(tokenizer: Tokenizer) -> str:
    """Hashes what every id means and how text is split, whatever the name or place."""
    facts = (
        tokenizer.vocab_size,
        tokenizer.eos_id,
        tokenizer.decode(range(tokenizer.vocab_size)),
        tokenizer.encode([_PROBE])[0].tolist(),
    )
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
