"""What `plan` makes of resident blocks and mapped weights, and the two mixtures on one card."""

import pytest

from fsdp_trainer import load_recipe
from fsdp_trainer.models import plain_model
from fsdp_trainer.planner.usage import GIB, MIB
from tests.planner.test_plan import planned
from tests.runs import SMALL_GPT

WIDTH, INNER, DEPTH = 1024, 2048, 12
BLOCK = 4 * WIDTH**2 + 3 * WIDTH * INNER + 2 * WIDTH
DEEP = (
    f"{SMALL_GPT} eval.every=0 model.n_layers={DEPTH} model.vocab_size=256 model.d_model={WIDTH} "
    f"model.d_ff={INNER} data.seq_len=64 train.global_batch=2 train.micro_batch=1 precision=bf16 "
    "recompute=full compile=false backend.offload=all --card rtx4080"
)


def test_resident_blocks_move_to_the_gpu_with_their_gradients_and_moments(apart):
    none, five, every = (apart(planned, f"{DEEP} backend.resident_blocks={n}") for n in (0, 5, 99))
    for answer, count in ((five, 5), (every, DEPTH)):
        for kind, size in {"weights": 4, "gradients": 4, "optimizer": 8}.items():
            moved = answer["device"]["training"][kind]
            assert moved == pytest.approx(count * size * BLOCK, rel=1e-3)
            assert answer["host"]["training"][kind] == none["host"]["training"][kind] - moved
    assert none["tok_per_s"] < five["tok_per_s"] < every["tok_per_s"]


@pytest.mark.slow
def test_fit_keeps_as_many_as_fit(apart):
    fitted = apart(planned, f"{DEEP} --fit 1.5GB")
    (count,) = (int(o.partition("=")[2]) for o in fitted["overrides"] if "resident_blocks" in o)
    assert fitted["fits"] and 0 < count < DEPTH
    assert not apart(planned, f"{DEEP} backend.resident_blocks={count + 1} --fit 1.5GB")["fits"]


QLORA = (
    "qwen3-8b-qlora eval.every=0 model.pretrained=false model.config.num_hidden_layers=8 "
    "model.config.vocab_size=256 data.seq_len=64 train.global_batch=1 adapter.rank=1 "
    "compile=false backend.offload=all --card rtx4080"
)


def test_a_host_with_less_memory_than_the_weights_reads_them_from_disk(apart):
    roomy = apart(planned, QLORA)
    packed = 8 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 12288) * 34 // 64
    assert roomy["mapped_bytes"] == pytest.approx(packed, rel=0.01)
    host = roomy["host_peak_bytes"] // MIB - 500
    small = apart(planned, f"{QLORA} --host {host}MB")
    assert small["fits"] and small["host_peak_bytes"] == host * MIB
    assert small["from_disk_bytes"] == roomy["host_peak_bytes"] - host * MIB
    seconds = 64 / small["tok_per_s"] - 64 / roomy["tok_per_s"]
    assert seconds == pytest.approx(2 * small["from_disk_bytes"] / 2e9)


@pytest.mark.parametrize(
    ("recipe", "published"),
    [("qwen3-30b-a3b-qlora", 30_532_122_624), ("gpt-oss-20b-lora", 20_914_757_184)],
)
def test_a_packaged_config_has_the_published_number_of_parameters(recipe, published):
    assert sum(p.numel() for p in plain_model(load_recipe(recipe)).parameters()) == published


@pytest.mark.slow
@pytest.mark.parametrize("fit", ["", "--fit 16GB"])
@pytest.mark.parametrize(("recipe", "host"), [("qwen3-30b-a3b-qlora", 14), ("gpt-oss-20b-lora", 8)])
def test_the_mixtures_fit_a_desktop(recipe, host, fit, apart):
    answer = apart(planned, f"{recipe} --card rtx4080 --host {host}GB {fit}")
    assert answer["fits"] and answer["host_peak_bytes"] <= host * GIB
    if "30b" in recipe:  # With every block offloaded and no expert adapted, it was 1,599.
        assert answer["from_disk_bytes"] == 0 and answer["tok_per_s"] > 1599
