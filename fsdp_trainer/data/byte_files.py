"""Writes the byte tokenizer in the formats that transformers and llama.cpp read."""

import json
from pathlib import Path

from fsdp_trainer.contracts import Json

# llama.cpp turns every space into this character before it looks tokens up.
_SPACE = "\u2581"
# To keep its own three bytes in transformers, that character is replaced by their tokens' names,
# each as a word. A ">" starts a new word, so that such a name in a text is not taken for one.
_ESCAPES = {_SPACE: _SPACE * 2, " ": f"{_SPACE} ", ">": " >", _SPACE * 2: " <0xE2> <0x96> <0x81> "}
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # SentencePiece's types of piece.


def _byte_model(space: str = _SPACE) -> Json:
    """ASCII stands for itself and the rest falls back to bytes, so only NUL can mean EOS."""
    vocab = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab[space] = vocab.pop(" ")
    return {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def json_files() -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": 0, "content": "\0", "special": True, **flags}],
            "normalizer": {
                "type": "Sequence",
                "normalizers": [_replace(old, new) for old, new in _ESCAPES.items()],
            },
            "pre_tokenizer": {"type": "CharDelimiterSplit", "delimiter": " "},
            "decoder": {
                "type": "Sequence",
                "decoders": [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}],
            },
            "model": _byte_model() | {"ignore_merges": True},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "\0",
            "add_bos_token": False,
            "add_prefix_space": False,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }


def _sentencepiece() -> bytes:
    """llama.cpp's converter takes a Qwen3's vocabulary of bytes only from this protobuf.

    The pieces past 255 are never used, but SentencePiece opens no model without them.
    """

    def field(number: int, value: bytes) -> bytes:
        return bytes([number << 3 | 2, len(value)]) + value

    ids = _byte_model()["vocab"]
    names = sorted(ids, key=ids.get)
    pieces = [("</s>", _CONTROL), *((n, _NORMAL if len(n) == 1 else _BYTE) for n in names[1:])]
    pieces += [("<unk>", _UNKNOWN), *((f"<0x{byte:02X}>", _BYTE) for byte in range(128))]
    vocabulary = (
        field(1, field(1, text.encode()) + bytes([3 << 3, kind])) for text, kind in pieces
    )
    trainer = b"\x18\x02\x98\x02\x01"  # model_type=BPE, byte_fallback=true
    normalizer = b"\x18\x00\x20\x00"  # add_dummy_prefix=false, remove_extra_whitespaces=false
    return b"".join(vocabulary) + field(2, trainer) + field(3, normalizer)


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in json_files().items():
        (folder / name).write_text(json.dumps(content, indent=1))
    (folder / "tokenizer.model").write_bytes(_sentencepiece())


def holds_bytes(folder: Path) -> bool:
    file = folder / "tokenizer.json"
    try:
        if file.stat().st_size > 1 << 16:
            return False
        saved = json.loads(file.read_bytes())
        # The first release wrote a space as itself.
        same = any(saved["model"].items() >= _byte_model(space).items() for space in (_SPACE, " "))
        return same and len(saved["added_tokens"]) == 1
    except (OSError, ValueError, KeyError, TypeError):
        return False
