"""Seeded properties of packing, cursors and headers."""

import json
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_trainer.data.permutation import Permutation
from fsdp_trainer.errors import UserError
from tests.data.helpers import (
    cut,
    evaluated,
    ids_of,
    jsonl,
    packed,
    sequences,
    shrink,
    training,
    validation,
)
from tests.data.test_token_files import IDS, LAYOUTS, TOKENS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@st.composite
def corpora(draw):
    """Documents from one character to several chunks long, with enough text for any batch."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    sizes = draw(st.lists(st.integers(0, 20) | st.integers(0, 900), max_size=25))
    return ["".join(rng.choice(list('ab é東🙂\n"'), size)) + "." for size in [*sizes, 99]]


@contextmanager
def saved(documents, name):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        path, ids = Path(folder, name), packed(documents)
        if name == "a.npy":
            np.save(path, ids)
        elif name == "a.txt":
            path.write_bytes("".join(documents).encode())
            ids = packed(["".join(documents)])
        else:
            path.write_bytes(jsonl(documents).encode())
        yield path, ids


names = st.sampled_from(["a.npy", "a.txt", "a.jsonl"])


@seeded
@given(st.integers(0, 9000), st.integers())
def test_a_permutation_is_one(size, key):
    order = Permutation(size, key)
    assert sorted(order[index] for index in range(size)) == list(range(size))


def test_a_permutation_is_even_and_needs_no_memory():
    firsts = np.bincount([Permutation(5, key)[0] for key in range(1000)])
    assert firsts.min() > 150 and firsts.max() < 250
    huge = Permutation(10**15, 0)
    tenths = np.bincount([huge[index] // 10**14 for index in range(2000)])
    assert tenths.min() > 150 and tenths.max() < 250


@seeded
@given(corpora(), names, st.integers(1, 5), st.integers(1, 19))
def test_packing(documents, name, rows, length):
    with saved(documents, name) as (path, ids):
        source = training(path, seq_len=length, repeat=False)
        expected = cut(ids, length)
        assert sequences(source, rows, length) == expected[: len(expected) // rows * rows]
        assert source.tokens_per_epoch() == len(expected) * length


@seeded
@given(corpora(), st.integers(1, 19))
def test_positions_restart_after_each_eos(documents, length):
    with saved(documents, "a.jsonl") as (path, _):
        batch = training(path, seq_len=length, shuffle=True, isolate_documents=True).read(5, length)
    for inputs, positions in zip(batch.inputs.tolist(), batch.positions.tolist(), strict=True):
        expected = [0]
        for token in inputs[:-1]:
            expected.append(expected[-1] + 1 if token else 0)
        assert positions == expected


@seeded
@given(corpora(), st.integers(0, 9))
def test_shuffled_token_epochs_hold_each_sequence_once(documents, seed):
    with saved(documents, "a.npy") as (path, ids):
        expected = cut(ids)
        source = training(path, shuffle=True, seed=seed)
        first, second = (sequences(source, steps=len(expected)) for _ in range(2))
    assert sorted(first) == sorted(second) == sorted(expected)
    assert first != second and first != expected


@seeded
@given(corpora(), names, st.booleans(), st.booleans(), st.lists(st.integers(0, 70), max_size=4))
def test_any_cursor_resumes_exactly(documents, name, shuffle, lanes, legs):
    keys = {"shuffle": shuffle, "lanes": lanes, "repeat": True}
    with saved(documents, name) as (path, _):
        expected = sequences(training(path, **keys), rows=3, steps=sum(legs) + 5)
        found, source = [], training(path, **keys)
        for steps in [*legs, 5]:
            found += sequences(source, rows=3, steps=steps)
            cursor = source.cursor()
            stored = json.dumps(cursor)
            source.read(3, 8)
            assert json.dumps(cursor) == stored and len(stored) < 200
            source = training(path, **keys)
            source.seek(json.loads(stored))
    assert found == expected


@seeded
@given(corpora(), names, st.booleans(), st.lists(st.sampled_from([1, 2, 4, 8]), max_size=20))
def test_a_changing_length_changes_no_step(documents, name, shuffle, lengths):
    with saved(documents, name) as (path, _):
        steady, growing = (training(path, shuffle=shuffle, repeat=True) for _ in range(2))
        for length in lengths:
            expected, batch = steady.read(3, 8), growing.read(24 // length, length)
            assert batch.inputs.shape == (24 // length, length)
            assert batch.inputs.view(3, 8).equal(expected.inputs)
            assert batch.targets.view(3, 8).equal(expected.targets)


@seeded
@given(corpora(), names, st.integers(1, 5), st.integers(1, 40), st.none() | st.integers(1, 999))
def test_validation_has_each_target_once(documents, name, rows, length, most):
    with saved(documents, name) as (path, ids):
        ids = ids[: most + 1] if most else ids
        data = validation(val=path)
        assert evaluated(data, rows, length, most) == evaluated(data, 3, length, most) == ids
        batches = list(validation(val=path, lanes=True).batches(rows, length, most))
    inputs, targets = (np.hstack([batch[part] for batch in batches]) for part in (0, 1))
    assert targets[targets != -100].tolist() == ids[1:]
    assert inputs[targets != -100].tolist() == ids[:-1]


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@settings(seeded, max_examples=250)
@given(st.sampled_from(sorted(LAYOUTS)), st.integers(0, 127), st.integers(0, 255), st.booleans())
def test_a_damaged_header_is_refused_or_harmless(name, at, byte, truncate):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        LAYOUTS[name](path, IDS)
        target = path.with_suffix(".idx") if name.startswith("megatron") else path
        data = bytearray(target.read_bytes())
        at %= 12 if name.startswith("llmc") else len(data)
        data[at:] = b"" if truncate else bytes([byte]) + data[at + 1 :]
        target.write_bytes(data)
        with suppress(UserError):
            found = ids_of(path, **TOKENS)
            # Without its magic number, a file cannot be told from one that never had a header.
            headerless = name == "nanogpt.bin" or (name.startswith("llmc") and at < 4)
            assert headerless or found == IDS.tolist()
