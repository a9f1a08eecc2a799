"""Rows hold each conversation once and whole, with little padding."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_trainer.data.chat.encoder import Example
from fsdp_trainer.data.chat.packing import Counts, pack


def example(ids, trained):
    return Example(np.array(ids, np.int32), np.array(trained, bool))


def numbered(lengths):
    """Every token of a conversation is its number."""
    return [example([n] * size, [0] + [1] * (size - 1)) for n, size in enumerate(lengths)]


def test_rows_and_counts():
    examples = [
        example([1, 2, 3], [0, 0, 1]),
        example([9] * 8, [0] + [1] * 7),
        example([4, 5, 6, 7, 8], [0, 1, 0, 1, 0]),
        example([9, 9], [0, 0]),
        example([], []),
        example([10, 11, 12, 13], [0, 0, 1, 1]),
    ]
    rows, counts = pack(examples, 7)
    assert [[part.tolist() for part in row[:3]] for row in rows] == [
        [[1, 2, 3, 10, 11, 12, 13], [-100, 3, -100, -100, 12, 13, -100], [0, 0, 1, 0, 0, 0, 1]],
        [[4, 5, 6, 7, 8], [5, -100, 7, -100, -100], [0, 0, 0, 0, 1]],
    ]
    assert counts == Counts(
        packed=3, too_long=1, untrained=2, tokens=12, trained_tokens=5, padding=2, longest=8
    )
    assert (counts + counts).summary() == (
        "6 conversations are packed with 14.3% padding, and 10 of their 24 tokens are trained on. "
        "Skipped 2 too long for data.seq_len (the longest has 8 tokens). "
        "Skipped 4 with nothing to train on."
    )


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 20), max_size=40))
def test_each_conversation_that_fits_is_in_one_row(lengths):
    rows, _ = pack(numbered(lengths), 16)
    assert all(len(row.inputs) <= 16 and row.ends[-1] for row in rows)
    found = [
        part.tolist()
        for row in rows
        for part in np.split(row.inputs, np.flatnonzero(row.ends)[:-1] + 1)
    ]
    assert sorted(found) == [[n] * size for n, size in enumerate(lengths) if size <= 16]


def test_long_tailed_lengths_leave_under_one_percent_of_padding():
    lengths = np.random.default_rng(0).lognormal(5.8, 0.9, 1000).astype(int) + 2
    rows, _ = pack(numbered(lengths), 2048)
    assert lengths[lengths <= 2048].sum() > 0.99 * 2048 * len(rows)
