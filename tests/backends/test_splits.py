"""Experts and sequences split over ranks, against one process and against plain transformers."""

import json
import re
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import fsdp_trainer
from fsdp_trainer import UserError, load_recipe
from fsdp_trainer.config import capabilities
from fsdp_trainer.models.hf.causality import split_fault
from fsdp_trainer.training import builder
from fsdp_trainer.training.builder.resolve import check_model
from tests import runs
from tests.chat.helpers import write_jsonl
from tests.grids import chosen, grid
from tests.ranks import run_ranks

ROWS, LENGTH, STEPS, RATE = 5, 16, 3, 0.1
FAMILIES = {
    "mixtral": {"num_local_experts": 8, "sliding_window": 6},
    "qwen3_moe": {"num_experts": 8},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 16},
    "olmoe": {"num_experts": 8},
    "granitemoe": {"num_local_experts": 8},
}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
DEEPSEEK |= {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8}
DEEPSEEK |= {"num_key_value_heads": 4}
GPT_OSS = {"num_local_experts": 8, "head_dim": 8}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
SIZES = {"vocab_size": runs.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16}
SIZES |= {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "initializer_range": 0.1}
SIZES |= {"pad_token_id": None, "eos_token_id": 0, "router_aux_loss_coef": 0.0}

EXPERTS, CONTEXT = "backend.expert_parallel", "backend.context_parallel"
FRACTUS = {"kind": "fractus", "vocab_size": runs.VOCABULARY, "d_model": 16, "n_experts": 8}
FRACTUS |= {"expert_width": 8, "expert_rank": 4, "state_decay": 0.5}
GPT = {"kind": "gpt", "vocab_size": runs.VOCABULARY, "d_model": 32, "n_layers": 2, "n_heads": 4}
DOCUMENTS = {"data.isolate_documents": True, "data.tokenizer": "bytes"}
SAMPLES = {"eval.every": 2, "data.holdout": 0.01, "eval.tokens": 100}
TOLERANCES = {"bf16": 3e-2, "bf16_pure": 3e-2, "fp16": 5e-3}
OURS = {
    "fractus": (EXPERTS, {"model": FRACTUS, **SAMPLES}),
    "fractus-recomputed": (EXPERTS, {"model": FRACTUS, "recompute": "full"}),
    # A row goes whole to one expert, so most experts and some ranks get no token.
    "fractus-idle": (
        EXPERTS,
        {"model": FRACTUS | {"router": "chunk", "top_k": 1, "balance_weight": 0}},
    ),
    **{
        f"fractus-{name}": (EXPERTS, {"model": FRACTUS, "optim.name": name, "optim.lr": 1e-3})
        for name in ("adamw", "adamw8bit", "adafactor", "muon")
    },
    "fractus-gathered": (
        EXPERTS,
        {"model": FRACTUS, "backend.reshard": False, "optim.grokfast": 1.5, "optim.clip": 0.5},
    ),
    "gpt": (CONTEXT, {"model": GPT | {"n_kv_heads": 1}, **SAMPLES}),
    "gpt-documents": (CONTEXT, {"model": GPT, "recompute": "selective", **DOCUMENTS}),
}


def recipe(folder, out):
    return {
        "out": folder / out,
        "precision": "fp32",
        "data": {"train": folder / "ids.npy", "seq_len": LENGTH, "shuffle": False},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "clip": 0, "schedule": "constant"},
        "eval.every": 0,
        "log.every": 1,
    }


def cases(folder):
    """Each case's key for the axis, and its settings."""
    found = dict(OURS)
    for family in FAMILIES:
        model = {"model.path": folder / family}
        found |= {f"{family}-{axis}": (axis, model) for axis in (EXPERTS, CONTEXT)}
    mixtral = {"model.path": folder / "mixtral"}
    found["mixtral-documents"] = (CONTEXT, mixtral | DOCUMENTS)
    found["mixtral-lora"] = (CONTEXT, mixtral | {"adapter.kind": "lora", "adapter.dropout": 0})
    for axis, precision in product((EXPERTS, CONTEXT), ("bf16", "bf16_pure", "fp16")):
        found[f"{precision}-{axis}"] = (axis, mixtral | {"precision": precision})
    for axis, mode in product((EXPERTS, CONTEXT), ("selective", "full")):
        found[f"{mode}-{axis}"] = (axis, mixtral | {"recompute": mode})
    balanced = {**mixtral, "model.config.router_aux_loss_coef": 0.5}
    chats = {"data.train": folder / "chats.jsonl", "data.chat_template": folder / "chat.jinja"}
    chats |= {"data.tokenizer": "bytes", "model.vocab_size": 300}
    sampled = SAMPLES | {"data.tokenizer": "bytes", "eval.prompt": "a", "eval.sample_tokens": 2}
    deepseek = {"model.path": folder / "deepseek_v3", **sampled}
    for axis in (EXPERTS, CONTEXT):
        found[f"balanced-{axis}"] = (axis, balanced)
        found[f"chats-{axis}"] = (axis, balanced | chats)
        found[f"router-bias-{axis}"] = (axis, deepseek)
    return found | {"expert-biases": (EXPERTS, {"model.path": folder / "gpt_oss"})}


NAMES = list(cases(Path()))
ON_TWO = ["fractus", "fractus-idle", "fractus-muon", "gpt", "mixtral-lora", f"chats-{CONTEXT}"]
ON_TWO += [f"{name}-{EXPERTS}" for name in ("balanced", "router-bias", "bf16")]
ON_FOUR = [("fractus", 2), (f"balanced-{CONTEXT}", 2)]


def split_runs(folder, world_size, wanted):
    """The first step is one process's and the last is unsplit, so checkpoints go in and out."""
    for name, size in wanted:
        axis, settings = cases(folder)[name]
        run = recipe(folder, f"{name}-{size}-of-{world_size}")
        first = folder / name / "checkpoints/step-00000001"
        split = {axis: size, "train.stop_after": 2}
        fsdp_trainer.train(run, settings | split, resume=first)
        fsdp_trainer.train(run, settings | {"backend.name": "fsdp2"}, resume=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    runs.write_tokens(folder / "ids.npy")
    (folder / "chat.jinja").write_text(TEMPLATE)
    chats = [{"prompt": "x" * (1 + n % 8), "completion": "yz"} for n in range(60)]
    write_jsonl(folder / "chats.jsonl", chats)
    for family, own in (FAMILIES | {"deepseek_v3": DEEPSEEK, "gpt_oss": GPT_OSS}).items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | own)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    return folder


def one_process(folder, name):
    if not (folder / name).exists():
        fsdp_trainer.train(recipe(folder, name), cases(folder)[name][1] | {"checkpoint.every": 1})
    return folder / name


def launch(folder, world_size, wanted):
    for name, _ in wanted:
        one_process(folder, name)
    run_ranks(split_runs, world_size, folder, world_size, wanted)
    return folder


@pytest.fixture(scope="module")
def two(request, folder):
    return launch(folder, 2, [(case, 2) for case in chosen(request, "case")])


@pytest.fixture(scope="module")
def four(request, folder):
    return launch(folder, 4, chosen(request, "name", "size"))


def assert_like_one_process(folder, name, size, world_size):
    split, alone = folder / f"{name}-{size}-of-{world_size}", folder / name
    allowed = TOLERANCES.get(name.partition("-")[0], 1e-4)
    np.testing.assert_allclose(runs.curve(split), runs.curve(alone), allowed, err_msg=name)
    ours, expected = ([r["val_loss"] for r in runs.records(run, "eval")] for run in (split, alone))
    assert ours == pytest.approx(expected, allowed)
    ours, expected = ([r["text"] for r in runs.records(run, "sample")] for run in (split, alone))
    assert ours == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_the_one_process_that_is_compared_with_is_plain_transformers(folder, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / family)
    optimizer, expected = torch.optim.SGD(model.parameters(), RATE, momentum=0.9), []
    ids = torch.from_numpy(np.load(folder / "ids.npy").astype(np.int64))
    for rows in ids.unfold(0, LENGTH + 1, LENGTH).split(ROWS)[:STEPS]:
        loss = F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        expected.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_allclose(
        runs.curve(one_process(folder, f"{family}-{EXPERTS}")), expected, 1e-4
    )


@pytest.mark.parametrize("case", grid(NAMES, ON_TWO))
def test_two_ranks_match_one_process(two, case):
    assert_like_one_process(two, case, 2, 2)


def test_most_experts_of_the_idle_case_get_no_token(folder):
    assert runs.records(one_process(folder, "fractus-idle"))[1]["experts_used"] <= ROWS


@pytest.mark.parametrize(("name", "size"), grid(product(NAMES, (2, 4)), ON_FOUR))
def test_four_ranks_match_one_process_with_and_without_sharding(four, name, size):
    assert_like_one_process(four, name, size, 4)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (f"{EXPERTS}=3", "must divide the number of ranks"),
        (f"{EXPERTS}=2 backend.name=zero3", "Use backend.name=fsdp2"),
        (f"{EXPERTS}=2 {CONTEXT}=3", f"{CONTEXT}=3 must divide the number of ranks"),
        (f"{EXPERTS}=4 backend.shard_size=2", "must divide the 2 ranks of backend.shard_size"),
        (f"{CONTEXT}=2 gradient.mode=zbp", f"later tokens. Set {CONTEXT}=1"),
        (f"{CONTEXT}=4", "must divide the model's 2 heads"),
        (f"{EXPERTS}=2", "no stacked experts"),
        (f"{CONTEXT}=2 model.kind=fractus model.vocab_size=9", "cannot split a sequence"),
    ],
)
def test_what_cannot_be_split_is_refused(overrides, said):
    config = load_recipe(runs.tiny("x"), ["backend.name=fsdp2", *overrides.split()])
    with pytest.raises(UserError, match=said):
        capabilities.check(config, 4)
        check_model(builder.build_model(config), config)


@pytest.mark.parametrize(
    ("family", "own", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "also meet outside attention"),
        ("gemma2", {"head_dim": 8}, "its attention is not one"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(family, own, cause):
    sizes = {key: value for key, value in SIZES.items() if not re.search("moe|expert|router", key)}
    config = load_recipe(
        {"model.kind": "hf", "model.config": {"model_type": family, **sizes, **own}}
    )
    with pytest.raises(UserError, match=f"cannot split a sequence, because .*{cause}"):
        builder.build_model(config).check_sequence_split(2, LENGTH)


def test_a_model_that_ignores_the_positions_it_is_given_is_refused():
    def blank():
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model("llama", **SIZES)
            model = transformers.AutoModelForCausalLM.from_config(config)
        model.model.rotary_emb = type(model.model.rotary_emb)(config)
        return model

    def deaf():
        model = blank()
        model.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
        )
        return model

    assert split_fault(blank) is None
    assert "position_ids" in split_fault(deaf)


def planned(*words):
    command = [*runs.PROGRAM, "plan", *words, "--card", "h100", "--world-size", "2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_a_plan_shows_what_each_split_saves():
    experts = ["fractus-1b", "backend.name=fsdp2", "train.global_batch=4"]
    sent = [planned(*experts, f"{EXPERTS}={n}")["sent_bytes_per_step"] for n in (1, 2)]
    assert sent[1] <= sent[0] / 4
    long = ["gpt-124m", "backend.name=fsdp2", "data.seq_len=16384", "train.micro_batch=1"]
    plans = [planned(*long, "compile=false", f"{CONTEXT}={n}") for n in (1, 2)]
    whole, half = (plan["device"]["training"]["activations"] for plan in plans)
    assert half <= 0.6 * whole
