"""Balancing through the whole trainer, against transformers on the whole batch in one process."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsdp_trainer.contracts import IGNORE, Batch
from fsdp_trainer.errors import UserError
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.model import HFModel
from tests import runs
from tests.export.helpers import IDS, ROWS, config_of, export, reopen, save, tensors_of, train
from tests.export.test_architectures import ARCHITECTURES
from tests.grids import chosen, grid
from tests.ranks import run_ranks

STEPS, BATCH, RATE, WEIGHT = 2, 3, 0.1, 2.0
WITH_LOSS = ("mixtral", "qwen3_moe", "gpt_oss")
FAMILIES = (*WITH_LOSS, "deepseek_v3")
# Of 3 rows, the second rank has one. With one a micro-batch, it then repeats a row at no weight.
ON_RANKS = [
    (family, backend, micro)
    for family in ("mixtral", "deepseek_v3")
    for backend, micro in (("ddp", 1), ("fsdp2", 1), ("fsdp2", 2), ("zero2", 1), ("zero3", 1))
]
QUICK = [("mixtral", "ddp", 1), ("mixtral", "zero3", 1), ("deepseek_v3", "fsdp2", 1)]
QUICK += [("deepseek_v3", "zero2", 1)]
SETTINGS = {
    "train.steps": STEPS,
    "train.global_batch": BATCH,
    "train.micro_batch": 1,
    "optim.name": "sgd",
    "optim.lr": RATE,
    "optim.momentum": 0,
    "optim.weight_decay": 0,
    "optim.clip": 0,
    "optim.schedule": "constant",
    "log.every": 1,
    "compile": False,
}


def plain_loop(base, balance=True):
    model, records, chosen = reopen(base, experts_implementation="eager"), [], {}
    layers = [module for module in model.modules() if hasattr(module, "experts")]
    for layer in layers:
        layer.experts.register_forward_pre_hook(lambda m, args: chosen.update({m: args[1]}))
    has_loss = balance and hasattr(model, "router_aux_loss_coef")
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch in ROWS.split(BATCH)[:STEPS]:
        output = model(batch[:, :-1], use_cache=False, output_router_logits=has_loss)
        loss = F.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
        aux = WEIGHT * output.aux_loss if has_loss else torch.zeros(())
        (loss + aux).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        loads = [c.flatten().bincount(minlength=len(m.down_proj)) for m, c in chosen.items()]
        for layer, load in zip(layers, loads, strict=True):
            if balance and not has_loss:
                layer.gate.e_score_correction_bias += 1e-3 * (load.float().mean() - load).sign()
        used = min(int((load > 0).sum()) for load in loads)
        records.append([loss.item(), aux.item(), norm.item(), used, *sum(loads).tolist()])
    return records, model.state_dict()


def assert_follows(run, wanted):
    got = [
        [r["loss"], r.get("aux_loss", 0), r["grad_norm"], r["experts_used"], *r["expert_histogram"]]
        for r in runs.records(run)
    ]
    np.testing.assert_allclose(got, wanted[0], rtol=1e-4)
    out = export(run)
    torch.testing.assert_close(reopen(out).state_dict(), wanted[1], rtol=0, atol=2e-5)
    assert config_of(out) == config_of(run.parent / "base")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("balance")
    for family in FAMILIES:
        weight = {"router_aux_loss_coef": WEIGHT} if family in WITH_LOSS else {}
        save(home / family / "base", family, **ARCHITECTURES[family], **weight)
        np.save(home / family / "ids.npy", IDS)
    return home


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("micro", "recompute"), [(3, "none"), (2, "full")])
def test_one_process_at_any_micro_batch(home, family, micro, recompute):
    changes = SETTINGS | {"train.micro_batch": micro, "recompute": recompute}
    train(home / family, changes | {"train.stop_after": 1}, f"micro-{micro}")
    run = train(home / family, changes, f"micro-{micro}", resume=True).out
    assert_follows(run, plain_loop(home / family / "base"))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_nothing_is_balanced_if_it_is_off(home, family):
    run = train(home / family, SETTINGS | {"model.balance": "none"}, "unbalanced").out
    assert_follows(run, plain_loop(home / family / "base", balance=False))


def test_a_skipped_step_and_frozen_experts_leave_the_bias(home):
    model = HFModel(HFConfig(path=str(home / "deepseek_v3/base")))
    bias = model.wrapped.model.layers[1].mlp.gate.e_score_correction_bias
    stats = {"expert_counts": torch.tensor([[5, 1, 3, 3]] * 2)}
    for skipped, wanted in ((True, [0.0] * 4), (False, [-1e-3, 1e-3, 0.0, 0.0])):
        model.load_balancer().update(stats, torch.tensor(skipped))
        assert bias.tolist() == pytest.approx(wanted)
    assert model.requires_grad_(False).load_balancer() is None


def test_padding_is_not_counted_but_a_prompt_is(home):
    theirs = reopen(home / "mixtral/base", experts_implementation="eager")
    ours = HFModel(HFConfig(fused_loss=False), lambda: reopen(home / "mixtral/base"))
    ids = ROWS[:2]
    real = torch.arange(ids.shape[1]) < torch.tensor([[5], [9]])
    targets = ids.masked_fill(~real, IGNORE)
    targets[:, :3] = IGNORE
    output = ours(Batch(ids, targets))
    wanted = WEIGHT * theirs(ids, attention_mask=real, output_router_logits=True).aux_loss
    gates = (model.model.layers[0].mlp.gate.weight for model in (ours.wrapped, theirs))
    results = zip((output.aux / 2, wanted), gates, strict=True)
    torch.testing.assert_close(*((aux, torch.autograd.grad(aux, gate)) for aux, gate in results))
    assert set(output.stats["expert_counts"].sum(1).tolist()) == {14 * theirs.num_experts_per_tok}


@pytest.mark.parametrize("family", ["ernie4_5_moe", "afmoe"])
def test_a_bias_that_is_a_parameter_moves_against_the_load(tmp_path, family):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    save(tmp_path / "base", family, **sizes, num_dense_layers=1, moe_layer_start_index=1)
    model, chosen = reopen(tmp_path / "base", experts_implementation="eager"), []
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    model(ROWS[:BATCH, :-1])
    load = chosen[0].flatten().bincount(minlength=4).float()
    run = train(tmp_path, SETTINGS | {"train.steps": 1}).out
    saved = tensors_of(export(run, "--dtype", "bf16"))
    (bias,) = (value for name, value in saved.items() if name.endswith("_bias"))
    assert bias.any()
    torch.testing.assert_close(bias.flatten(), 1e-3 * (load.mean() - load).sign())


def test_a_bias_that_cannot_be_updated_is_refused_where_experts_train():
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_layers": 1, "ffn_hidden_size": 8}
    experts = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2}
    config = {"model_type": "longcat_flash", **sizes, **experts}
    with pytest.raises(UserError, match="model.balance=loss"):
        (model := HFModel(HFConfig(config=config))).load_balancer()
    assert model.requires_grad_(False).load_balancer() is None
    assert HFModel(HFConfig(config=config, balance="loss")).load_balancer() is None


def test_a_collapse_is_announced_once(home, caplog):
    np.save(home / "mixtral/same.npy", np.full_like(IDS, 7))
    train(home / "mixtral", SETTINGS | {"data.train": str(home / "mixtral/same.npy")}, "same")
    assert caplog.text.count("one layer used only 2 of its 12 experts") == 1


def _train_on_ranks(home, cases):
    for family, backend, micro in cases:
        changes = {"backend.name": backend, "train.micro_batch": micro, "recompute": "full"}
        train(home / family, SETTINGS | changes, f"{backend}-{micro}")


@pytest.fixture(scope="module")
def trained(request, home):
    run_ranks(_train_on_ranks, 2, home, chosen(request, "family", "backend", "micro"))
    return home


@pytest.mark.parametrize(("family", "backend", "micro"), grid(ON_RANKS, QUICK))
def test_two_ranks(trained, family, backend, micro):
    assert_follows(trained / family / f"{backend}-{micro}", plain_loop(trained / family / "base"))
