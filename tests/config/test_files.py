"""Config files as editors and people save them, and the limits on them."""

import pytest
import yaml

from fsdp_trainer.config.files import MAX_BYTES, parse_yaml, read_json, typed
from fsdp_trainer.config.load import load_recipe
from tests.config.helpers import refusal

RECIPE = "# café\nout: runs/été 1\noptim:\n  lr: 1e-3\n\ntrain:\n  tokens: 10B\n"
JSON = '{\n  "zero_optimization": {"stage": 2},\n  "comment": "café // ,}"\n}\n'
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-le"),
    "blank-lines": lambda text: ("\n\n" + text.replace("\n", "  \n\n")).encode(),
    "pasted": lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0", 1).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mon réglage 1.txt"


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_encodings_and_line_ends(save, path):
    path.write_bytes(save(RECIPE))
    config = load_recipe(path)
    assert (config.out, config.optim.lr, config.train.tokens) == ("runs/été 1", 1e-3, 10**10)
    path.write_bytes(save(JSON))
    assert read_json(path) == {"zero_optimization": {"stage": 2}, "comment": "café // ,}"}


def test_yaml_conveniences(path):
    path.write_text("---\neval: &often {every: 5}\nlog:\n  <<: *often\noptim:\n# lr: 1\n...\n")
    config = load_recipe(path)
    assert (config.eval.every, config.log.every, config.optim.lr) == (5, 5, 3e-4)


def test_merges_quotes_and_tags_mean_what_they_do_in_pyyaml():
    text = """
    a: &a {x: 1, y: '2', z: !!str 3}
    b: &b {x: !!int "4", w: [null, "null", true]}
    first: {<<: [*a, *b], y: 5}
    quoted: {"<<": *a}
    """
    assert typed(parse_yaml(text, "text")) == yaml.safe_load(text)


def test_json_with_comments_and_trailing_commas(path):
    path.write_text('{ // why\n "a": [1, 2,], /* and\n why */ "b": "#", # more\n}')
    assert read_json(path) == {"a": [1, 2], "b": "#"}


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)
BAD_RECIPES = {
    "empty": (b"# nothing\n", "is empty"),
    "list": (b"- seed: 1\n", "not a mapping"),
    "deepspeed": (JSON.encode(), "then --deepspeed FILE"),
    "twice": (b"seed: 1\nseed: 2\n", ":2: seed is given twice"),
    "nested-and-dotted": (b"optim: {lr: 1}\noptim.lr: 2\n", ":2: optim.lr is given twice"),
    "documents": (b"seed: 1\n---\nseed: 2\n", "second document"),
    "tabs": (b"optim:\n\tlr: 1\n", ":2: YAML cannot be indented with tabs"),
    "bracket": (b"seed: 1\noptim: {lr: 1\n", "not valid YAML"),
    "windows-path": (b'out: "C:\\Users\\me"\n', "backslash"),
    "glob": (b"data:\n  train: *.txt\n", ":2:"),
    "latin-1": (b"seed: 1\nout: caf\xe9\n", ":2: not UTF-8"),
    "python": (b"out: !!python/object/apply:os.getcwd []\n", "not plain data"),
    "long": (b"#" * (MAX_BYTES + 1), "over 1 MiB"),
    "deep": (b"a: " + b"[" * 100_000, "levels deep"),
    "wide": (b"a: [" + b"1," * 100_000 + b"]", "values"),
    "aliases": (BOMB.encode(), "aliases expanded"),
    "merges": (b"a: &a {x: 1, y: 2}\nb: {<<: [" + b"*a," * 15_000 + b"]}", "aliases expanded"),
    "merged-word": (b"seed: 1\noptim: {<<: lr}\n", ":2: `<<` takes a mapping"),
    "template": (b"seed: 1\nout: {{name}}\n", ":2: not valid YAML"),
    "cycle": (b"a: &a [*a]\n", "alias"),
}
BAD_JSON = {
    "broken": (b'{\n"a": 1,\n"b" 2}', ":3: not valid JSON"),
    "twice": (b'{"a": 1, "a": 2}', "a is given twice"),
    "list": (b"[]", "one JSON object"),
    "empty": (b"", "is empty"),
    "only-a-comment": (b"// stage 3\n", "is empty"),
    "deep": (b'{"a":' * 100_000, "levels deep"),
    "long-number": (b'{"a": ' + b"1" * 10_000 + b"}", "too long"),
}


@pytest.mark.parametrize(("content", "said"), BAD_RECIPES.values(), ids=BAD_RECIPES)
def test_bad_recipe_is_refused_by_name(content, said, path):
    path.write_bytes(content)
    message = refusal(load_recipe, path)
    assert message.startswith(str(path))
    assert said in message


@pytest.mark.parametrize(("content", "said"), BAD_JSON.values(), ids=BAD_JSON)
def test_bad_json_is_refused_by_name(content, said, path):
    path.write_bytes(content)
    message = refusal(read_json, path)
    assert message.startswith(str(path))
    assert said in message
