"""The least that a gradient method needs around it: a plain model, a backend and a sweep."""

import torch

from fsdp_trainer.contracts import Batch, MicroBatch, StepPlan, Totals, Update
from fsdp_trainer.models.gpt.config import GPTConfig
from fsdp_trainer.models.gpt.model import GPT
from fsdp_trainer.tensors import whole_shard
from tests.weights import materialise

SHAPE = {"vocab_size": 32, "d_model": 16, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}


def build(kind=GPT, config=GPTConfig, gain=1.0, **shape):
    """`gain` scales the blocks' matrices, so that the branches matter beside the skips."""
    with torch.device("meta"):
        model = kind(config(**SHAPE | shape))
    materialise(model, model.initial_weights(0))
    for param in model.model.layers.parameters():
        if param.ndim == 2:
            param.detach().mul_(gain)
    return model


def tokens(rows=4, length=8, documents=False):
    ids = torch.randint(32, (rows, length + 1), generator=torch.Generator().manual_seed(1))
    positions = torch.stack([torch.arange(length) % (3 + row) for row in range(rows)])
    return Batch(ids[:, :-1], ids[:, 1:], positions if documents else None)


def stage(step=1, rates=(0.0,), progress=0.0):
    return StepPlan(step, progress, rates[0], rates, 4, 8, 4)


class PlainBackend:
    """Leaves the gradients on the model."""

    def __init__(self, model):
        self.model = model

    def forward(self, micro):
        return self.model(micro.batch)

    def backward(self, micro, stage):
        output = self.model(micro.batch)
        micro.objective(output).backward()
        return output

    def update(self, stage):
        return Update(torch.tensor(0.0), torch.tensor(False))

    def weights(self):
        return [whole_shard(name, param) for name, param in self.model.named_parameters()]

    def weights_changed(self):
        self.model.weights_changed()


def sweep_over(batch, micro_rows=None):
    rows = micro_rows or len(batch.inputs)
    weight = 1 / batch.targets.numel()

    def accumulate(function):
        loss = 0.0
        for at in range(0, len(batch.inputs), rows):
            torch.manual_seed(at)
            part = batch.map(lambda tensor, at=at: tensor[at : at + rows])
            loss += function(MicroBatch(part, loss_weight=weight, first_row=at)).loss.detach()
        return Totals(loss * weight, None, {}, None)

    return accumulate


def take_grads(model):
    grads = {name: param.grad for name, param in model.named_parameters()}
    model.zero_grad()
    return grads


def true_grads(model, batch):
    (model(batch).loss / batch.targets.numel()).backward()
    return take_grads(model)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors.values()])


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())
