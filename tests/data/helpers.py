"""Short ways to open data, with the byte tokenizer unless another is given."""

import json

import numpy as np

from fsdp_trainer.config.data import DataConfig
from fsdp_trainer.data import load_tokenizer, open_training, open_validations

BYTES = load_tokenizer("bytes")


def training(
    path=None,
    *,
    tokenizer=BYTES,
    vocab=256,
    seed=0,
    lanes=False,
    epochs=None,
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
    )


def validation(*, tokenizer=BYTES, vocab=256, lanes=False, **keys):
    paths = {key: str(keys[key]) for key in ("train", "val") if key in keys}
    config = DataConfig(**{**keys, **paths})
    return open_validations(config, tokenizer=tokenizer, vocab_size=vocab, lanes=lanes).get("")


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


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def texts_of(path, **keys):
    """The documents that training reads, in order."""
    source, ids = training(path, **{**keys, "seq_len": 1}), []
    while (batch := source.read(1, 1)) is not None:
        ids.append(int(batch.inputs))
    return bytes(ids).decode().split("\0")


def word_tokenizer(folder, adds_bos):
    """The word `w5` is id 5. EOS is `w0`, and BOS is `w1`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{index}": index for index in range(256)}, "w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="w1", eos_token="w0")
    tokenizer.save_pretrained(folder)
    return str(folder)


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
    patch.setattr(plain, "_LOOKBACK", 16)
    patch.setattr(documents, "WINDOW", 1500)
    patch.setattr(documents, "CHUNK", 200)
    patch.setattr(documents, "SAMPLE", 3000)
    patch.setattr(tokens, "MOST_THREADS", 1)  # So that a recording tokenizer sees them in order.
    for name in ("ORDERED_ROUND", "SHUFFLED_ROUND", "LANE_ROUND", "LEAST_LANE"):
        patch.setattr(packing, name, 100)
