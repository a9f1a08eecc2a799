"""Trains fractus's direct form in a plain loop, with torch's SGD or AdamW."""

from __future__ import annotations

import numpy as np
import torch

from benchmarks.references import resolved
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.check import fractus_direct
from fsdp_trainer.config.schema import Config
from fsdp_trainer.models import plain_model
from fsdp_trainer.tensors import read_whole


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    device, config = timeline.device, resolved(config, timeline.device)
    source, optim = plain_model(config).initial_weights(config.seed), config.optim
    weights = {
        name: read_whole(source, name).to(device, copy=True).requires_grad_()
        for name in source.shapes
    }
    optimizer = (
        torch.optim.SGD(weights.values(), optim.lr, optim.effective_momentum, fused=case.fused)
        if optim.name == "sgd"
        else torch.optim.AdamW(
            weights.values(), optim.lr, optim.betas, optim.eps, weight_decay=0, fused=case.fused
        )
    )
    # Each row reads on through its own part of the file, since it carries a state.
    tokens = torch.from_numpy(np.load(str(config.data.train))).to(device, torch.int64)
    rows, length = config.train.global_batch, config.data.seq_len
    lanes = tokens[: len(tokens) // rows * rows].view(rows, -1)
    windows = lanes.unfold(1, length + 1, length).unbind(1)[: config.train.steps]
    batches = [(window[:, :-1], window[:, 1:]) for window in windows]
    autocast = torch.bfloat16 if config.precision == "bf16" else None
    timeline.built()
    for loss, _, norm in fractus_direct.train(
        weights, config.model, batches, optimizer, clip=optim.clip or torch.inf, autocast=autocast
    ):
        timeline.step(loss, grad_norm=norm)
    return config
