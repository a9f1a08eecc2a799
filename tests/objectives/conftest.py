from types import SimpleNamespace

import pytest

from tests.objectives import textbook


@pytest.fixture(scope="session")
def given(tmp_path_factory):
    """A student, a deeper and wider teacher, and data for each objective."""
    home = tmp_path_factory.mktemp("objectives")
    return SimpleNamespace(
        home=home,
        student=textbook.save_model(home / "student", tie_word_embeddings=True),
        teacher=textbook.save_model(home / "teacher", 1, hidden_size=24, num_hidden_layers=3),
        pairs=textbook.write_pairs(home / "pairs.jsonl"),
        tokens=textbook.write_tokens(home / "tokens.npy"),
    )
