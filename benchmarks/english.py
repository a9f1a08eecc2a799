"""Makes a corpus of the English in five Debian packages, and a small tokenizer for it.

The packages are downloaded and unpacked, not installed, so it needs `apt-get` but no root.
"""

from __future__ import annotations

import gzip
import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

# Debian 12's names, and where each keeps its text.
PACKAGES = {
    "dict-gcide": "usr/share/dictd/*.dz",
    "dict-wn": "usr/share/dictd/*.dz",
    "linux-doc-6.1": "usr/share/doc/**/*.rst.txt",
    "python3.11-doc": "usr/share/doc/**/*.rst.txt",
    "perl-doc": "usr/share/perl/*/pod/*.pod",
}
LINES = 60
HELD_OUT = 200
VOCABULARY = 2048
END = "<|endoftext|>"


def _documents(package: str) -> Iterator[str]:
    """Cuts a package's text into pieces of `LINES` lines, without indentation or translations."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), folder], check=True)
        for path in sorted(Path(folder).glob(PACKAGES[package])):
            if "translations" in path.parts or path.is_symlink():
                continue
            raw = gzip.decompress(path.read_bytes()) if path.suffix == ".dz" else path.read_bytes()
            words = (line.split() for line in raw.decode(errors="ignore").splitlines())
            lines = [" ".join(line) for line in words if line]
            yield from ("\n".join(lines[at : at + LINES]) for at in range(0, len(lines), LINES))


def prepare(folder: Path) -> list[str]:
    """Fills the folder unless that is done, and returns the overrides that train on it."""
    train, val, tokenizer = folder / "train.jsonl", folder / "val.jsonl", folder / "tokenizer"
    if not tokenizer.exists():
        folder.mkdir(parents=True, exist_ok=True)
        texts = list(dict.fromkeys(text for name in PACKAGES for text in _documents(name)))
        random.Random(0).shuffle(texts)
        for path, part in ((val, texts[:HELD_OUT]), (train, texts[HELD_OUT:])):
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        pairs = ByteLevelBPETokenizer()
        sample = texts[HELD_OUT::10]
        pairs.train_from_iterator(sample, VOCABULARY, show_progress=False, special_tokens=[END])
        PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token=END).save_pretrained(tokenizer)
    return [f"data.train={train}", f"data.val={val}", f"data.tokenizer={tokenizer}"]
