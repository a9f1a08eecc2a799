"""Short ways to open data, with the byte tokenizer unless another is given."""

import json

import numpy as np

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, open_training, open_validation

BYTES = load_tokenizer("bytes")


def training(
    path=None,
    *,
    tokenizer=BYTES,
    vocab=256,
    seed=0,
    lanes=False,
    epochs=None,
    hold_out=True,
    version=2,
    **keys,
):
    config = DataConfig(**{"train": path and str(path), "seq_len": 8, "shuffle": False, **keys})
    return open_training(
        config,
        tokenizer=tokenizer,
        vocab_size=vocab,
        seed=seed,
        lanes=lanes,
        epochs=epochs,
        hold_out=hold_out,
        version=version,
    )


def validation(*, tokenizer=BYTES, vocab=256, lanes=False, **keys):
    paths = {key: str(keys[key]) for key in ("train", "val") if key in keys}
    config = DataConfig(**{**keys, **paths})
    return open_validation(config, tokenizer=tokenizer, vocab_size=vocab, lanes=lanes)


def sequences(source, rows=1, length=8, steps=10**9):
    """Each with its last target, until the data ends."""
    found = []
    while steps and (batch := source.read(rows, length)) is not None:
        steps -= 1
        for inputs, targets in zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True):
            assert inputs[1:] == targets[:-1]
            found.append(inputs + targets[-1:])
    return found


def cut(ids, length=8):
    """The design's rule: sequence i is tokens i*T to i*T + T."""
    return [list(ids[at : at + length + 1]) for at in range(0, len(ids) - length, length)]


def evaluated(data, rows=4, length=64, most=None):
    """The first input and every target, which without lanes is the data itself."""
    batches = list(data.batches(rows, length, most))
    targets = np.concatenate([batch.targets.numpy().ravel() for batch in batches])
    return [int(batches[0].inputs[0, 0]), *targets[targets != -100].tolist()]


def ids_of(path, **keys):
    return evaluated(validation(val=path, **keys), rows=16, length=1024)


def packed(documents):
    return list(b"".join(text.encode() + b"\0" for text in documents))


def jsonl(documents, column="text"):
    return "".join(json.dumps({column: text}, ensure_ascii=False) + "\n" for text in documents)


def numbered(count):
    return [f"doc {index} é{'xy ' * (index % 7)}." for index in range(count)]


def shrink(patch):
    """Many blocks, windows, chunks and rounds in a few kilobytes."""
    from fsdp_trainer.data import documents, packing, tokens
    from fsdp_trainer.data.formats import base, json_records, plain, tables

    for module in (base, plain, json_records):
        patch.setattr(module, "BLOCK", 128)
    for module in (base, tables):
        patch.setattr(module, "LARGE", 1024)
    patch.setattr(plain, "_REACH", 16)
    patch.setattr(documents, "WINDOW", 1500)
    patch.setattr(documents, "CHUNK", 200)
    patch.setattr(documents, "SAMPLE", 3000)
    patch.setattr(tokens, "MOST_THREADS", 1)  # So that a recording tokenizer sees them in order.
    for name in ("ORDERED_ROUND", "SHUFFLED_ROUND", "LANE_ROUND", "LEAST_LANE"):
        patch.setattr(packing, name, 100)
