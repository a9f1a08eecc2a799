import math
import random

import pytest

from fsdp_trainer.bench.page import suite_tables
from fsdp_trainer.bench.results import Pairing, regressions
from tests.bench.made_up import GIB, case, entry, made_run

FULL = {"status": "out of memory", "reason": "over the cap"}


def rows(table, **cases):
    found = suite_tables({"cases": {f"g/{name}": one for name, one in cases.items()}}, "g")[table]
    return [dict(zip(found.columns, row, strict=True)) for row in found.rows]


def test_speed_is_the_median_over_all_runs_without_warm_up():
    one = case(made_run([60, 1, 2]), made_run([9, 4]))
    assert (one.speed, one.spread, one.warmup_seconds) == (50, 0.75, 60)


def took_turns(mine, theirs):
    runs = (made_run([9, *seconds]) | {"turns": "a"} for seconds in (mine, theirs))
    return Pairing(*map(case, runs))


def test_pairing_cancels_a_slowdown_that_both_sides_share():
    pair = took_turns([1, 2, 4, 1], [1.15, 2.3, 4.6, 1.15])
    assert pair.subject.spread == 0.5
    assert (pair.speed, *pair.interval) == pytest.approx([1.15] * 3)


def test_the_interval_is_students_on_the_logarithms():
    pair = took_turns([1, 1, 1], [math.exp(x) for x in (0.1, 0.2, 0.3)])
    margin = 4.303 * 0.1 / math.sqrt(3)
    assert pair.interval == pytest.approx((math.exp(0.2 - margin), math.exp(0.2 + margin)))


@pytest.mark.parametrize("pairs", [3, 6, 12])
def test_the_interval_holds_the_true_ratio_95_times_in_100(pairs):
    noise, held, pair = random.Random(0), 0, took_turns([1] * pairs, [1] * pairs)
    for _ in range(1000):
        for side, seconds in ((pair.subject, 1), (pair.base, 1.3)):
            for step in side.runs[0]["steps"]:
                step["seconds"] = seconds * noise.lognormvariate(0, 0.1)
        low, high = pair.interval
        held += low < 1.3 < high
    assert 930 < held < 975


def test_cases_that_alternate_runs_give_one_pair_a_run():
    mine = case(*(made_run([9, 1, 1, 50]) for _ in range(3)))
    theirs = case(*(made_run([9, seconds]) for seconds in (1, 2, 4)))
    assert Pairing(mine, theirs).ratios == [1, 2, 4]
    assert Pairing(mine, theirs).speed == pytest.approx(2)


def test_conversations_count_their_trained_tokens():
    run = made_run([9, 2, 2])
    for step, trained in zip(run["steps"], (50, 30, 40), strict=True):
        step["trained"] = trained
    assert case(run, data="chat").speed == 20


def test_a_rate_for_a_larger_batch_counts_the_optimizer_once():
    run = made_run([60 + 2 + 2 + 2 + 8], micro=[[60, 2, 2, 2]])
    one = case(run, warmup=0, steps=1, rate_for=16)
    assert one.rates == pytest.approx([16 * 25 / (16 * 2 + 8)] * 3)
    assert one.warmup_seconds == 60


def test_a_known_card_is_also_held_against_its_rated_peak():
    run = made_run([9, 2]) | {"device": "NVIDIA H100 80GB HBM3", "flops_per_token": 989e12 / 200}
    (row,) = rows("cases", ours=entry(run, set={"precision": "bf16"}))
    assert row["MFU of rated peak"] == "25%"


def test_ratios_budgets_and_one_ceiling_for_all():
    cases = {
        "ours": entry(made_run([9, 2], ceiling=6e4), budget_gib=2),
        "plain": entry(made_run([9, 4], peak=5 * GIB), runner="plain", budget_gib=2),
        "large": entry(FULL, runner="plain"),
    }
    (ratios,) = rows("comparisons", **cases)
    assert [ratios[key] for key in ("Speed", "Peak memory", "Less idle")] == ["2.00×", "40%", "25%"]
    ours, plain, large = rows("cases", **cases)
    assert (ours["MFU"], ours["Budget"], plain["Budget"]) == ("50%", "within 2 GiB", "OVER 2 GiB")
    assert large["Result"] == "out of memory: over the cap"


@pytest.mark.parametrize("loss", [4.01, None])
def test_no_ratio_is_given_when_first_losses_differ(loss):
    plain = entry(made_run([9, 4], loss=loss), runner="plain")
    (ratios,) = rows("comparisons", ours=entry(made_run([9, 2])), plain=plain)
    assert ratios["Speed"] == "does not count"


def test_cost_is_set_beside_what_flops_and_bytes_predict():
    longer = entry(
        made_run([9, 30], peak=3 * GIB), predict=True, against=["base"], set={"data.seq_len": 2525}
    )
    (row,) = rows("comparisons", base=entry(made_run([9, 2])), longer=longer)
    assert (row["Time of a step"][:6], row["FLOPs of a step"]) == ("15.00×", "101.00×")
    assert row["Added memory"] == "+1,024 MiB"
    assert row["Added bytes, predicted"] == f"+{2500 * 2 * 4 * (160 + 4 * 48) / 2**20:.0f} MiB"


@pytest.mark.parametrize(
    ("run", "found"),
    [
        (made_run([9, 1.04, 1.04]), None),
        (made_run([9, 1.1, 1.1]), "down from 100"),
        (made_run([9, 0.9, 1.1, 1.3]), None),
        (made_run([9, 1, 1], peak=3 * GIB), "up from 2.00 GiB"),
        (FULL, "now out of memory"),
    ],
)
def test_only_a_change_beyond_the_noise_is_a_regression(run, found):
    messages = list(regressions(case(run), case(made_run([9, 1, 1]))))
    assert [found in message for message in messages] == ([True] if found else [])
