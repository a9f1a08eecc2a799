"""Both splits, with each other and with every other feature, against plain PyTorch."""

import itertools
import json
import re
import traceback
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from functorch.compile import make_boxed_func
from peft import LoraConfig, inject_adapter_in_model
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from fsdp_trainer import load_recipe
from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.distributed.sequences import SequenceSplit
from fsdp_trainer.kernels import documents
from fsdp_trainer.tensors import derive_seed, named_parameters
from fsdp_trainer.training import builder, loop
from tests import runs
from tests.backends.test_splits import planned
from tests.backends.test_streaming import as_on_a_gpu
from tests.grids import chosen
from tests.objectives.textbook import write_pairs
from tests.ranks import run_ranks

# No layout divides the rows, and no split divides their length.
ROWS, LENGTH, STEPS, RATE, BALANCE, EXPERT_COUNT = 5, 15, 3, 0.1, 0.5, 8
TOKENS = 60
MIXTRAL = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 64}
MIXTRAL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXTRAL |= {"num_local_experts": EXPERT_COUNT, "router_aux_loss_coef": BALANCE}
MIXTRAL |= {"initializer_range": 0.1}
FRACTUS = {"kind": "fractus", "vocab_size": runs.VOCABULARY, "d_model": 16, "n_experts": 8}
FRACTUS |= {"expert_width": 8, "expert_rank": 4, "router": "chunk", "top_k": 1, "balance_weight": 0}
GPT = {"kind": "gpt", "vocab_size": runs.VOCABULARY, "d_model": 32, "n_layers": 2, "n_heads": 4}
ATTENTION, STACKS = ["q_proj", "v_proj", "o_proj"], ["gate_up_proj", "down_proj"]
ADAPTER = {"rank": 4, "alpha": 8, "tokens": []}

PLAIN = {
    "full": {},
    "documents": {"data.isolate_documents": True, "data.tokenizer": "bytes"},
    "lora": {"adapter": ADAPTER | {"kind": "lora", "targets": ATTENTION + STACKS}},
    "dora": {"adapter": ADAPTER | {"kind": "dora", "targets": ATTENTION}},
    "growing": {"train.length_growth": True, "data.seq_len": 24},
}
"""What is trained, where transformers, peft and torch's SGD give the expected numbers."""
ALONE = {
    "qlora": {"adapter": ADAPTER | {"kind": "lora", "base": "nf4"}},
    "fp8": {"precision": "fp8"},
    "mezo": {"gradient": {"mode": "mezo", "eps": 1e-2}, "optim.momentum": 0, "optim.lr": 1e-3},
    "adafactor": {"optim.name": "adafactor", "optim.lr": 1e-3},
    "muon": {"optim.name": "muon", "optim.lr": 1e-3},
    "distill": {"objective.kind": "distill", "objective.label_weight": 0.5},
    "dpo": {"objective.kind": "dpo", "data.tokenizer": "bytes", "data.seq_len": 32},
    # A row goes whole to one expert, so some ranks get no token.
    "fractus": {"model": FRACTUS},
    "gpt": {"model": GPT | {"n_kv_heads": 1}, **PLAIN["documents"]},
}
"""Here one process gives them. Other tests compare that with each feature's own oracle."""
# Of the loss and the gradient's norm, and of each weight's change.
TOLERANCES = {"fp8": (3e-2, 0.5), "mezo": (1e-3, 1e-3), "muon": (1e-3, 5e-2)}


def layout(experts=1, context=1, **backend):
    sizes = {"expert_parallel": experts, "context_parallel": context}
    return {"backend": {"name": "fsdp2", **sizes, **backend}}


class Case(NamedTuple):
    trains: str
    settings: dict
    resumed: dict | None = None
    """The settings of the last step, which starts from a checkpoint."""
    graphs: int = 0
    """The most that may be compiled, for all blocks, steps and routings together."""
    compiler: str = "aot_eager"


BOTH, EARLY = layout(2, 2), {"optim.in_backward": True, "train.micro_batch": ROWS}
OFFLOADED = {"recompute": "offload"}
COMPILED = {"compile": True, "train.micro_batch": ROWS}
QUICK = {
    2: {
        "both": Case("documents", BOTH | OFFLOADED),
        "lora": Case("lora", BOTH),
        "streamed": Case("full", layout(2, 2, offload="all") | EARLY),
    },
    4: {"both, then hybrid": Case("full", BOTH, layout(2, 4, shard_size=2))},
}
SLOW = {
    2: {
        **{name: Case(name, BOTH) for name in ("dora", "growing", "qlora", "fp8", "mezo")},
        "experts, lora": Case("lora", layout(2) | OFFLOADED, layout(1, 2) | OFFLOADED),
        "experts, in backward": Case("adafactor", layout(2) | EARLY),
        "experts, streamed": Case("full", layout(2, offload="all") | OFFLOADED),
        "resident": Case("qlora", layout(2, 2, offload="all", resident_blocks=1)),
        "sequences, streamed": Case("dora", layout(1, 2, offload="all")),
        "sequences, replicas": Case("gpt", layout(1, 2, shard_size=1)),
        **{f"experts, {name}": Case(name, layout(2)) for name in ("distill", "dpo")},
        "compiled, sequences": Case("gpt", layout(1, 2) | COMPILED | OFFLOADED, graphs=1),
        "compiled, idle": Case("fractus", layout(2) | COMPILED | {"recompute": "full"}, graphs=1),
        # The first block's input needs no gradient.
        "compiled, dora": Case("dora", BOTH | COMPILED | {"recompute": "selective"}, graphs=2),
        "compiled, qlora": Case("qlora", BOTH | COMPILED, graphs=2),
        # The reference is scored without gradients, and a length may happen to equal another size.
        "compiled, dpo": Case("dpo", layout(2) | COMPILED, graphs=4),
        "inductor": Case("documents", BOTH | COMPILED | OFFLOADED, graphs=1, compiler="inductor"),
    },
    4: {
        "more experts": Case("documents", layout(4, 2), layout(2, 4)),
        "all four do both": Case("lora", layout(4, 4) | OFFLOADED, layout()),
        "hybrid": Case("full", layout(2, 2, shard_size=2, reshard=False), layout(4)),
        "hybrid, muon": Case("muon", layout(2, 2, shard_size=2)),
        "hybrid, streamed": Case("full", layout(2, 2, shard_size=2, offload="all")),
        "sharded, streamed": Case("adafactor", layout(2, 2, offload="all") | EARLY),
        "qlora": Case("qlora", BOTH),
    },
}


def batch_of(trains, step, rows, length):
    """Rows keep different numbers of targets, and the first keeps none."""
    generator = torch.Generator().manual_seed(step)
    tokens = (torch.rand(rows, length + 1, generator=generator) ** 3 * TOKENS).long()
    kept, places = (
        torch.randint(1, length + 1, (rows, 1), generator=generator),
        torch.arange(length),
    )
    kept[0], kept[-1] = 0, length
    begins = torch.rand(rows, length, generator=generator) < 0.2
    positions = places - (places * begins).cummax(1).values
    targets = tokens[:, 1:].where(places < kept, IGNORE)
    return Batch(tokens[:, :-1], targets, positions if trains in ("documents", "gpt") else None)


def first_adapter(name, shape):
    """Fresh adapters are half zeros, which block some gradients."""
    drawn = 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(name)))
    return drawn + ("magnitude" in name)


def factor(stack, letter):
    return stack.replace(".experts.", f".experts.lora_{letter}_")


def plain(folder, trains):
    """Returns the curve, and the first and last weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "mixtral", experts_implementation="eager"
    )
    if "adapter" in PLAIN[trains]:
        lora = LoraConfig(r=4, lora_alpha=8, target_modules=ATTENTION, use_dora=trains == "dora")
        inject_adapter_in_model(lora, model)
    weights, curve = named_parameters(model), []
    stacks = {n: w for n, w in weights.items() if trains == "lora" and n.endswith(tuple(STACKS))}
    for name, stack in stacks.items():
        experts, outputs, inputs = stack.shape
        weights[factor(name, "A")] = torch.empty(experts, 4, inputs, requires_grad=True)
        weights[factor(name, "B")] = torch.empty(experts, outputs, 4, requires_grad=True)
    for name, weight in weights.items():
        if ".lora_" in name:
            weight.data = first_adapter(name, weight.shape)
    first = {name: weight.detach().clone() for name, weight in weights.items()}
    trained = [weight for weight in weights.values() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, RATE, momentum=0.9)
    growing = [(8 * ROWS, 3), (4 * ROWS, 6), (2 * ROWS, 12)]
    for step, shape in enumerate(growing if trains == "growing" else [(ROWS, LENGTH)] * STEPS):
        inputs, targets, positions = batch_of(trains, step, *shape)
        places = torch.arange(inputs.shape[1])
        positions = places.expand_as(inputs) if positions is None else positions
        distance = places[:, None] - places
        seen = ((distance >= 0) & (distance <= positions[..., None]))[:, None]
        merged = {
            name.removeprefix("model."): stack
            + 2 * weights[factor(name, "B")] @ weights[factor(name, "A")]
            for name, stack in stacks.items()
        }
        options = {"output_router_logits": True, "use_cache": False}
        out = torch.func.functional_call(model.model, merged, (inputs, seen, positions), options)
        logits = model.lm_head(out.last_hidden_state)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        aux = load_balancing_loss_func(out.router_logits, EXPERT_COUNT, 2, targets != IGNORE)
        (loss + BALANCE * aux).backward()
        curve.append((loss.item(), torch.nn.utils.get_total_norm([w.grad for w in trained]).item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve, first, {name: weight.detach() for name, weight in weights.items()}


def shards_of(run):
    return [(s.name, s.start, s.data.flatten().clone()) for s in run.backend.weights()]


def train(folder, out, trains, settings, resume=False):
    """Returns this rank's parts of the first and last weights."""
    recipe = {
        "out": out,
        "precision": "fp32",
        "compile": False,
        "model": {"kind": "hf", "path": str(folder / "mixtral")},
        "data": {"train": folder / "ids.npy", "seq_len": LENGTH},
        "train": {"steps": STEPS, "global_batch": ROWS, "micro_batch": 2},
        "optim": {"name": "sgd", "lr": RATE, "clip": 0, "schedule": "constant"},
        "eval": {"every": 0},
        "log": {"every": 1},
    }
    own = dict((PLAIN | ALONE)[trains])
    recipe["model"] = own.pop("model", recipe["model"])
    if trains == "distill":
        own["objective.teacher"] = recipe["model"]["path"]
    if trains == "dpo":
        recipe["data"] |= {"train": folder / "pairs.jsonl", "holdout": 0}
    config = load_recipe(recipe, own | {"optim.in_backward": False} | settings)
    offloads = config.backend.offload == "all" or config.recompute == "offload"
    with as_on_a_gpu() if offloads else nullcontext(), builder.training(config, resume) as run:
        for shard in run.backend.weights():
            if ".lora_" in shard.name and not resume:
                values = first_adapter(shard.name, shard.shape).flatten()
                shard.data.view(-1).copy_(values[shard.start : shard.stop])
        first, steps = shards_of(run), itertools.count(run.progress.step)
        if trains != "dpo":
            run.data.read = lambda rows, length: batch_of(trains, next(steps), rows, length)
        loop.train(run)
        return first, shards_of(run)


def alone(folder, trains):
    out = folder / f"alone-{trains}"
    weights = train(folder, out, trains, {})
    return runs.curve(out), *({name: data for name, _, data in shards} for shards in weights)


def run_case(folder, out, case):
    graphs = []

    def backward(graph, _):
        """A routing that is computed again may differ from the one whose sizes were exchanged."""
        assert not re.search("aten.(sort.stable|topk)", graph.code)
        return make_boxed_func(graph)

    def compiler(graph, inputs):
        graphs.append(graph)
        options = {"bw_compiler": backward} if case.compiler == "aot_eager" else {}
        return torch._dynamo.lookup_backend(case.compiler)(graph, inputs, **options)

    torch.compiler.reset()
    stop = {"train.stop_after": STEPS - 1} if case.resumed else {}
    with patch.object(torch, "compile", partial(torch.compile, backend=compiler)):
        _, last = train(folder, out, case.trains, case.settings | stop)
    if case.resumed:
        _, last = train(folder, out, case.trains, case.resumed, resume=True)
    return len(graphs), last


def run_cases(folder, size, cases):
    results = {}
    for name, case in cases.items():
        try:
            results[name] = run_case(folder, folder / f"{name} on {size}", case)
        except Exception:
            results[name] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combined")
    runs.write_tokens(folder / "ids.npy")
    write_pairs(folder / "pairs.jsonl")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("mixtral", **MIXTRAL)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "mixtral")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    known = {}

    def of(trains):
        if trains not in known:
            known[trains] = (plain if trains in PLAIN else alone)(folder, trains)
        return known[trains]

    return of


@pytest.fixture(scope="module")
def results(folder, request):
    """Runs all the selected cases for a number of ranks in one launch."""
    known = {}

    def on(size):
        if size not in known:
            names = [name for ranks, name in chosen(request, "ranks", "case") if ranks == size]
            cases = {name: (QUICK[size] | SLOW[size])[name] for name in names}
            known[size] = run_ranks(run_cases, size, folder, size, cases)
        return known[size]

    return on


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        pytest.param(size, name, marks=marks)
        for cases, marks in ((QUICK, ()), (SLOW, pytest.mark.slow))
        for size in cases
        for name in cases[size]
    ],
)
def test_loss_gradient_norm_and_weights(folder, expected, results, ranks, case):
    given = (QUICK[ranks] | SLOW[ranks])[case]
    found = [each[case] for each in results(ranks)]
    for failure in (each for each in found if isinstance(each, str)):
        pytest.fail(failure, pytrace=False)
    curve, first, last = expected(given.trains)
    of_curve, of_weights = TOLERANCES.get(given.trains, (1e-4, 1e-3))
    np.testing.assert_allclose(runs.curve(folder / f"{case} on {ranks}"), curve, of_curve)
    for graphs, shards in found:
        assert min(1, given.graphs) <= graphs <= given.graphs
        assert {name for name, *_ in shards} == last.keys()
        for name, start, data in shards:
            before, after = (weights[name].flatten().double() for weights in (first, last))
            error = (data - after[start : start + len(data)]).norm()
            assert error <= of_weights * (after - before).norm() + 1e-7 * before.norm(), name


@pytest.mark.slow
def test_fit_splits_a_lone_long_row_over_the_ranks_that_split_the_experts(tmp_path):
    model = MIXTRAL | {"model_type": "mixtral", "hidden_size": 1024, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(model))
    found = planned(
        *("demo", "model.kind=hf", f"model.path={tmp_path}/config.json", "eval.every=0"),
        *("data.seq_len=65536", "train.global_batch=1", "backend.expert_parallel=2"),
        *("recompute=none", "backend.offload=none", "backend.reshard=true", "--fit", "80GB"),
    )
    assert found["fits"] and "backend.context_parallel=2" in found["overrides"]


def test_padding_keeps_the_hosts_copy_of_the_positions():
    """Or attention would read them back from a GPU in every layer."""
    positions = torch.tensor([[0, 1, 2, 0, 1]])
    on_device = documents.to_device(positions, torch.device("meta"))
    split = SequenceSplit(SimpleNamespace(size=lambda: 4, rank=lambda: 1), documents.padded)
    split.own_stretch(Batch(on_device, on_device, on_device))
    for lookback in (split.whole.positions, documents.within(split.whole.positions, 8)):
        assert documents.is_known(lookback)
        assert documents._on_host(lookback).lookback.tolist() == [[0, 1, 2, 0, 1, 0, 0, 0]]
