"""Seeded property tests of overrides."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_trainer.config.keys import all_keys
from fsdp_trainer.config.load import dump_recipe, load_recipe
from fsdp_trainer.errors import UserError
from tests.config.helpers import from_command

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

TEXT = st.text("abc XYZ019é漢/.,:#=-_*&!%'\"\\[]{}~\n\t", min_size=1).filter(
    lambda text: "://" not in text and text != "~"
)
VALUES = st.fixed_dictionaries(
    {},
    optional={
        "seed": st.integers(0, 2**62),
        "out": TEXT,
        "eval.prompt": TEXT,
        "data.train": TEXT,
        "data.val": TEXT,
        "data.shuffle": st.booleans(),
        "train.steps": st.integers(1, 10**15),
        "optim.lr": st.floats(0, 1e30),
        "optim.name": st.sampled_from(["sgd", "muon"]),
        "model.n_layers": st.integers(1, 100),
        "backend.name": st.sampled_from(["ddp", "zero3"]),
        "backend.offload": st.sampled_from(["none", "all"]),
    },
)


@seeded
@given(VALUES, st.randoms(use_true_random=False))
def test_overrides_arrive_in_any_order_and_touch_nothing_else(values, random):
    words = [f"{key}={value}" for key, value in values.items()]
    random.shuffle(words)
    config = from_command("gpt-124m", *words)
    assert {key: config.at(key) for key in values} == values
    dropped = {"train.tokens": None} if "train.steps" in values else {}
    assert config == load_recipe("gpt-124m").changed(values | dropped)


@seeded
@given(VALUES)
def test_saved_config_reads_back_equal(tmp_path_factory, values):
    config = load_recipe({}, values)
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    path.write_text(dump_recipe(config), encoding="utf-8")
    assert load_recipe(path) == config


@seeded
@given(st.integers(1, 10**6), st.sampled_from([("k", 3), ("M", 6), ("B", 9), ("e10", 10)]))
def test_counts_are_exact(hundredths, unit):
    text = f"{hundredths // 100}.{hundredths % 100:02}{unit[0]}"
    config = load_recipe({}, [f"train.tokens={text}"])
    assert config.train.tokens == hundredths * 10 ** (unit[1] - 2)


@settings(seeded, max_examples=500)
@given(
    st.sampled_from(sorted(all_keys())),
    st.sampled_from(["", "", ".x", ".", "x"]),
    TEXT | st.sampled_from(["", "1e999", "-0", "[]", "{}", "[[1]]", "{a: {b: 1}}", "true", "auto"]),
)
def test_any_override_gives_a_config_or_a_short_message(key, suffix, text):
    try:
        config = load_recipe("qwen3-1.7b-dora", [f"{key}{suffix}={text}"])
    except UserError as error:
        assert 0 < len(str(error)) < 600
    else:
        assert load_recipe(config) == config
