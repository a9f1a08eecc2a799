"""Measures start-up and memory by corpus size, early and late resumes, and `prepare`'s rate.

Each case runs in a fresh process, so that its peak memory is its own. With `stream` it measures
only the rate of a stream against the bare tokenizer's, in about a minute.
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from fsdp_trainer.bench.tables import save_table
from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, open_training
from fsdp_trainer.data.formats.builtin import pydoc_pieces
from fsdp_trainer.data.prepare import prepare
from fsdp_trainer.data.tokenizer import ByteTokenizer

RESULTS = Path(__file__).parent / "results"
ROWS, LENGTH, STEPS, SHARD_BYTES, MB = 16, 1024, 200, 20_000_000, 1_000_000


def documents(size):
    rng, pieces = random.Random(0), [piece.value for piece in pydoc_pieces()]
    while size > 0:
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        size -= len(text)
        yield text


def write(path, size):
    if path.suffix == "":
        path.mkdir()
        ids = np.random.default_rng(0).integers(0, 256, min(size, SHARD_BYTES) // 2, np.uint16)
        for index in range(size // ids.nbytes):
            np.save(path / f"{index}.npy", ids)
    elif path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table({"text": list(documents(size))}), path, row_group_size=1000)
    else:
        with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
            if path.suffix == ".txt":
                file.writelines(text.replace("\n", " ") for text in documents(size))
            elif path.suffix == ".csv":
                csv.writer(file).writerows([text] for text in ["text", *documents(size)])
            else:
                file.writelines(json.dumps({"text": text}) + "\n" for text in documents(size))
    return path


def source(path, tokenizer, repeat=True):
    config = DataConfig(train=str(path), seq_len=LENGTH, repeat=repeat)
    keys = {"seed": 0, "lanes": False, "epochs": None}
    return open_training(config, tokenizer=tokenizer, vocab_size=tokenizer.vocab_size, **keys)


def first_batch(path, tokenizer, cursor=None):
    began = time.perf_counter()
    data = source(path, tokenizer)
    data.fingerprint()
    if cursor is not None:
        data.seek(cursor)
    data.read(ROWS, LENGTH)
    return data, time.perf_counter() - began


def start_up(path, repeats):
    process = psutil.Process()
    idle = peak = process.memory_info().rss
    data, _ = first_batch(path, ByteTokenizer())
    for _ in range(STEPS):
        data.read(ROWS, LENGTH)
        peak = max(peak, process.memory_info().rss)
    del data
    seconds = statistics.median(first_batch(path, ByteTokenizer())[1] for _ in range(repeats))
    return seconds, (peak - idle) / 2**20


class Counting(ByteTokenizer):
    def __init__(self):
        self.characters = 0

    def encode(self, texts):
        self.characters += sum(map(len, texts))
        return super().encode(texts)


def resume(path, repeats):
    data = source(path, ByteTokenizer())
    steps = data.tokens_per_epoch() // (ROWS * LENGTH)
    cursors = []
    for step in range(steps * 9 // 10 + 1):
        if step in (steps // 100, steps * 9 // 10):
            cursors.append(data.cursor())
        data.read(ROWS, LENGTH)
    del data
    seconds, characters = [], []
    for cursor in cursors:
        tries = []
        for _ in range(repeats):
            tokenizer = Counting()
            tries.append((first_batch(path, tokenizer, cursor)[1], tokenizer.characters))
        seconds.append(statistics.median(one for one, _ in tries))
        characters.append(statistics.median(one for _, one in tries) / MB)
    return seconds, characters


def bare_rate(tokenizer, texts):
    encode = tokenizer.pretrained.backend_tokenizer.encode_batch_fast
    began, tokens = time.perf_counter(), 0
    for first in range(0, len(texts), 1000):
        tokens += sum(map(len, encode(texts[first : first + 1000], add_special_tokens=False)))
    return tokens, tokens / (time.perf_counter() - began)


def stream_rate(tokenizer, path):
    began, tokens = time.perf_counter(), 0
    data = source(path, tokenizer, repeat=False)
    while (batch := data.read(ROWS, LENGTH)) is not None:
        tokens += batch.inputs.numel()
    return tokens / (time.perf_counter() - began)


def rates(path, name):
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    tokenizer, saved = load_tokenizer(name), path.parent / "tokenizer"
    tokenizer.save(str(saved))
    tokens, own = bare_rate(tokenizer, texts)
    began = time.perf_counter()
    manifest = prepare([str(path)], str(saved), path.parent / "prepared", bos=False)
    seconds = time.perf_counter() - began
    assert sum(manifest.splits["train"].shards) == tokens + len(texts)
    return own, tokens / seconds


def streams(args):
    size, repeats = (MB, 1) if args.quick else (20 * MB, 3)
    tokenizer, texts, rows = load_tokenizer(args.tokenizer), list(documents(size)), []
    bare_rate(tokenizer, texts[:1000])  # Fills the tokenizer's cache of words.
    with tempfile.TemporaryDirectory() as folder:
        for name in ("a.jsonl", "a.parquet"):
            path = write(Path(folder, name), size)
            pairs = [
                (bare_rate(tokenizer, texts)[1], stream_rate(tokenizer, path))
                for _ in range(repeats)
            ]
            bare, ours = map(statistics.median, zip(*pairs, strict=True))
            rows.append([path.suffix, bare / MB, ours / MB, ours / bare])
            print("{}: tokenizer {:.3g}M tok/s, stream {:.3g}M tok/s, {:.0%}".format(*rows[-1]))
    save_table(
        args.out or RESULTS / "data_stream.json",
        title="Data: a stream against the bare tokenizer",
        method=(
            f"One shuffled epoch of {size // MB} MB of English "
            f"in the page cache, in batches of {ROWS} x {LENGTH}, timed from opening the file. "
            f"Against it, encode_batch_fast of {args.tokenizer} on the same texts in memory, 1,000 "
            f"at a time. The two take turns; each is the median of {repeats}. The target is 0.8."
        ),
        columns=["Format", "Tokenizer (M tok/s)", "Stream (M tok/s)", "Stream / tokenizer"],
        rows=rows,
    )


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(folder, size, repeats, tokenizer):
    def compare(what, first, second, values):
        return [what, first, values[0], second, values[1], values[1] / max(values[0], 1e-9)]

    for kind, name in (("token files", "a"), ("JSONL", "a.jsonl"), ("one-line .txt", "a.txt")):
        found = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory(dir=folder) as inner:
                found.append(alone(start_up, write(Path(inner, name), size * scale), repeats))
        seconds, memory = zip(*found, strict=True)
        sizes = f"{size // MB:,} MB", f"{size * 10 // MB:,} MB"
        yield compare(f"Start-up, {kind} (s)", *sizes, seconds)
        yield compare(f"Added memory, {kind} (MiB)", *sizes, memory)
    for name in ("a.jsonl", "a.csv", "a.parquet", "a.jsonl.gz"):
        seconds, characters = alone(resume, write(folder / name, size), repeats)
        yield compare(f"Resume, {name[1:]} (s)", "at 1%", "at 90%", seconds)
        if name == "a.jsonl":
            yield compare("Tokenised to resume (M characters)", "at 1%", "at 90%", characters)
    own, ours = alone(rates, folder / "a.jsonl", tokenizer)
    yield compare("Tokenising (M tok/s)", "tokenizer alone", "prepare", (own / MB, ours / MB))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("part", nargs="?", choices=["stream"], help="only the rate of a stream")
    parser.add_argument("--out")
    args = parser.parse_args()
    if args.part:
        streams(args)
        return
    size, repeats = (2 * MB, 1) if args.quick else (100 * MB, 5)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(Path(folder), size, repeats, args.tokenizer):
            print("{:<36}{:>16} {:<10.4g}{:>10} {:<10.4g} ratio {:.2f}".format(*row), flush=True)
            rows.append(row)
    save_table(
        args.out or RESULTS / "data.json",
        title="Data: start-up, memory, resume and prepare",
        method=(
            f"The files are in the page cache. Shuffled "
            f"batches of {ROWS} x {LENGTH} with the byte tokenizer, so that reading is not hidden "
            f"behind tokenising. Start-up and resume run from opening the data to its first "
            f"batch, as the median of {repeats}; text tokenised includes the look-ahead. Memory "
            f"is the most resident memory after any of {STEPS} batches, less the idle process. "
            f"Resume and prepare use {size // MB} MB of English. The prepare command is timed "
            f"whole, loading {args.tokenizer} included, against that tokenizer's "
            f"encode_batch_fast on texts already in memory; one run each."
        ),
        columns=["Measure", "First case", "Result", "Second case", "Result", "Second / first"],
        rows=rows,
    )


if __name__ == "__main__":
    main()
