"""DeepSpeed JSON: each entry decides, agrees, is handed on, or is refused by name."""

import json
from pathlib import Path

import pytest

from fsdp_trainer.config.deepspeed import check_run, engine_settings
from fsdp_trainer.config.load import dump_recipe, load_recipe
from tests.config.helpers import refusal

SHIPPED = Path(__file__).resolve().parents[2] / "ds_configs"
RUN = {"world_size": 2, "accumulation": 4, "total_steps": 100, "warmup_steps": 10}
RECIPE = {
    "precision": "bf16",
    "train": {"global_batch": 16, "micro_batch": 2, "steps": 100},
    "optim": {"lr": 1e-4, "clip": 0.5, "warmup": 10, "schedule": "linear", "weight_decay": 0.1},
}
# The entries that files written for HF Trainer usually have.
USUAL = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "flops_profiler": {"enabled": False, "profile_step": 1},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "steps_per_print": 2000,
}


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, stage=2):
        path = tmp_path / "ds.json"
        path.write_text(json.dumps({"zero_optimization": {"stage": stage}} | content, indent=1))
        return load_recipe(RECIPE, overrides, deepspeed=path)

    return load


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("suffix", ["", "_offload"])
def test_shipped_files(stage, suffix):
    config = load_recipe(RECIPE, deepspeed=SHIPPED / f"zero{stage}{suffix}.json")
    offload = "none" if not suffix else "all" if stage == 3 else "optimizer"
    assert (config.backend.name, config.backend.offload) == (f"zero{stage}", offload)
    settings = engine_settings(config, hidden_size=100, **RUN)
    assert "auto" not in json.dumps(settings)
    assert settings["zero_optimization"]["stage"] == stage
    assert ("offload_optimizer" in settings["zero_optimization"]) == (offload != "none")
    assert ("offload_param" in settings["zero_optimization"]) == (offload == "all")


def test_every_auto_is_resolved_and_tuning_is_kept(load):
    settings = engine_settings(load(USUAL), hidden_size=100, **RUN)
    assert settings == {
        "fp16": {"enabled": False, "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "overlap_comm": True,
            "sub_group_size": 10**9,
            "reduce_bucket_size": 10_000,
            "stage3_prefetch_bucket_size": 9_000,
            "stage3_param_persistence_threshold": 1_000,
        },
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.5,
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 2000,
    }
    assert isinstance(settings["zero_optimization"]["sub_group_size"], int)


def test_without_a_file_clipping_is_still_stated():
    config = load_recipe(RECIPE, ["backend.name=zero1", "optim.clip=0", "train.global_batch=15"])
    settings = engine_settings(config, hidden_size=8, **RUN)
    assert settings["gradient_clipping"] == 0
    assert settings["train_batch_size"] == 2 * 4 * 2


@pytest.mark.parametrize(
    ("content", "entry", "override"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping", "optim.clip=1"),
        ({"train_batch_size": 32}, "train_batch_size", "train.global_batch=32"),
        ({"train_micro_batch_size_per_gpu": 1}, "train_micro_batch", "train.micro_batch=1"),
        ({"gradient_accumulation_steps": 8}, "gradient_accumulation", "train.global_batch=32"),
        ({"fp16": {"enabled": True}}, "fp16.enabled", "precision=fp16"),
        ({"bf16": {"enabled": False}}, "bf16.enabled", "precision=fp32"),
        ({"optimizer": {"type": "SGD"}}, "optimizer.type", "optim.name=sgd"),
        ({"optimizer": {"params": {"lr": 3e-5}}}, "optimizer.params.lr", "optim.lr=3e-05"),
        ({"optimizer": {"params": {"betas": [0.9, 0.999]}}}, "betas", "optim.betas=0.9,0.999"),
        ({"optimizer": {"params": {"eps": 1e-6}}}, "eps", "optim.eps=1e-06"),
        ({"optimizer": {"params": {"weight_decay": 0}}}, "weight_decay", "optim.weight_decay=0"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler.type", "optim.schedule=constant"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "warmup_num", "optim.warmup=5"),
        ({"scheduler": {"params": {"total_num_steps": 50}}}, "total_num", "train.steps=50"),
    ],
)
def test_contradiction_names_an_override_that_settles_it(content, entry, override, load):
    def start(*overrides):
        config = load(content, *overrides)
        check_run(config, 2, config.train.steps, int(config.optim.warmup))

    message = refusal(start)
    assert entry in message
    assert message.endswith(f"or pass {override}")
    start(override)


def test_all_contradictions_come_at_once(load):
    message = refusal(load, {"gradient_clipping": 2, "train_batch_size": 4}, "backend.name=zero3")
    assert message.endswith("backend.name=zero2 train.global_batch=4 optim.clip=2")


def test_batch_sizes_that_no_override_can_reconcile(load):
    config = load({"train_batch_size": 16, "gradient_accumulation_steps": 2})
    assert "takes 4 with 2 rank(s)" in refusal(engine_settings, config, hidden_size=8, **RUN)


@pytest.mark.parametrize(
    ("content", "precision"),
    [
        ({"fp16": {"enabled": True}}, "fp16"),
        ({"bfloat16": {"enabled": "true"}}, "bf16"),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": False}}, "fp32"),
        ({"fp16": {"enabled": False}, "bf16": {"enabled": "auto"}}, "auto"),
    ],
)
def test_file_decides_an_open_precision(content, precision, load):
    assert load(content, "precision=auto").precision == precision


def zero(**entries):
    return {"zero_optimization": {"stage": 3} | entries}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (zero(offload_optimizer={"device": "nvme"}), "NVMe"),
        (zero(zero_quantized_weights=True), "zero_quantized_weights cannot be true. ZeRO++"),
        (zero(zero_hpz_partition_size=8), "zero_hpz_partition_size"),
        (zero(mics_shard_size=2), "MiCS"),
        (zero(stage=4), "stage cannot be 4"),
        (zero(stage=True), "stage cannot be true"),
        (zero(stage="auto"), "set backend.name"),
        (zero(overlap_com=True), "Did you mean zero_optimization.overlap_comm?"),
        (zero(reduce_bucket_size=-1), "reduce_bucket_size cannot be -1"),
        (zero(reduce_bucket_size=float("nan")), "reduce_bucket_size cannot be"),
        (zero(offload_param={"device": "cpu"}), "Offload both"),
        (zero(stage=2, offload_param={"device": "cpu"}), "needs stage 3"),
        (zero(stage=0, cpu_offload=True), "not 0"),
        ({"zero_optimization": True}, "must be an object"),
        ({"amp": {"enabled": True}}, "AMP"),
        ({"activation_checkpointing": {"partition_activations": True}}, "recompute=full"),
        ({"tensor_parallel": {"autotp_size": 2}}, "Tensor parallelism is not supported"),
        ({"sequence_parallel_size": 2}, "sequence_parallel_size is unknown"),
        ({"compile": {"deepcompile": True}}, "DeepCompile"),
        (zero(reduce_bucket_size=1e15), "The limit is 100,000,000,000"),
        ({"fp16": {"initial_scale_power": 1e9}}, "The limit is 64"),
        (zero(max_reuse_distance=0, stage3_max_reuse_distance=1), "given twice"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type cannot be 'Lamb'"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "adam_w_mode"),
        ({"scheduler": {"params": {"warmup_type": "log"}}}, "warmup_type cannot be 'log'"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(content, said, load):
    message = refusal(load, content)
    assert "ds.json: " in message
    assert said in message


def test_deepspeeds_field_names_mean_what_they_mean_to_deepspeed(load):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    names = ("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold")
    given = {
        n: 7 + at for at, n in enumerate((*names, "max_live_parameters", "max_reuse_distance"))
    }
    config = load(zero(**given, gather_16bit_weights_on_model_save=True))
    passed = engine_settings(config, hidden_size=8, **RUN)["zero_optimization"]
    assert DeepSpeedZeroConfig(**passed) == DeepSpeedZeroConfig(stage=3, **given)


def test_entries_that_do_nothing_in_deepspeed_are_named_and_not_passed_on(load, caplog):
    on_host = {"device": "cpu", "nvme_path": "/nvme", "buffer_count": 4}
    monitor = {"monitor_config": {"enabled": True}, "comms_config": {"verbose": False}}
    config = load(zero(offload_optimizer=on_host) | monitor | {"zero_force_ds_cpu_optimizer": True})
    assert "nvme_path" in caplog.text and "monitor_config.enabled" in caplog.text
    passed = json.dumps(engine_settings(config, hidden_size=8, **RUN))
    assert config.backend.offload == "optimizer"
    assert not any(word in passed for word in ("nvme", "buffer_count", "monitor", "force"))


def test_a_compile_section_turns_compilation_on(load):
    section = {"compile": {"disable": False, "backend": "inductor"}}
    assert load(section).compile is True
    assert load({"compile": {"disable": True}}).compile == "auto"
    assert refusal(load, section, "compile=false").endswith("or pass compile=true")


def test_stage_and_offload_meet_the_overrides(load, caplog):
    assert load({}, "backend.offload=optimizer").backend.offload == "optimizer"
    assert load({}, "backend.name=zero1", stage="auto").backend.name == "zero1"
    assert load(zero(stage=2, cpu_offload=True)).backend.offload == "optimizer"
    assert "backend.offload=optimizer" in refusal(load, USUAL, "backend.offload=none")
    assert "Keep one" in refusal(load, {}, "backend.name=fsdp2")
    assert load({"steps_per_print": 1}, stage=0).backend.name == "ddp"
    assert "no effect: steps_per_print" in caplog.text


def test_saved_run_loads_again_and_on_other_backends(load, tmp_path):
    config = load(USUAL)
    (tmp_path / "config.yaml").write_text(dump_recipe(config))
    assert load_recipe(tmp_path) == config
    assert load_recipe(tmp_path, ["backend.offload=all"]).backend.offload == "all"
    for moved, name in [
        (load_recipe(tmp_path, ["backend.name=ddp"]), "ddp"),
        (load_recipe(tmp_path, ["backend.name=fsdp2"]), "fsdp2"),
        (load_recipe(tmp_path, fsdp="full_shard"), "fsdp2"),
        (load_recipe(tmp_path, deepspeed=SHIPPED / "zero1.json"), "zero1"),
    ]:
        assert (moved.backend.name, moved.backend.offload) == (name, "none")
        assert "optimizer" not in moved.backend.deepspeed
