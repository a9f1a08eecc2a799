"""Runs litgpt's pretraining loop, `litgpt.pretrain.fit`, on its own form of a Llama model."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning import Fabric
from litgpt import GPT, pretrain
from litgpt import Config as Shape
from litgpt.args import EvalArgs, TrainArgs
from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama

from benchmarks.references import Sequences, hf, resolved
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.schema import Config
from fsdp_trainer.errors import UserError

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "bf16_pure": "bf16-true"}


def _model(config: Config) -> Any:
    source = hf.load_model(config)
    llama = source.config
    if llama.model_type != "llama":
        raise UserError(f"runner: litgpt converts Llama models, and this is {llama.model_type}.")
    shape = Shape(
        block_size=config.data.seq_len,
        vocab_size=llama.vocab_size,
        padded_vocab_size=llama.vocab_size,
        n_layer=llama.num_hidden_layers,
        n_embd=llama.hidden_size,
        n_head=llama.num_attention_heads,
        n_query_groups=llama.num_key_value_heads,
        head_size=llama.head_dim,
        intermediate_size=llama.intermediate_size,
        rope_base=llama.rope_parameters["rope_theta"],
        norm_eps=llama.rms_norm_eps,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    weights: dict[str, torch.Tensor] = {}
    copy_weights_hf_llama(shape, {}, weights, source.state_dict())
    model = GPT(shape)
    model.load_state_dict(weights)
    if llama.tie_word_embeddings:
        model.transformer.wte.weight = model.lm_head.weight
    return model


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    config = resolved(config, timeline.device)
    optim, rows, length = config.optim, config.train.micro_batch, config.data.seq_len

    class TimedFabric(Fabric):
        def backward(self, *args: Any, **kwargs: Any) -> None:
            super().backward(*args, **kwargs)
            timeline.micro_batch()

        def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
            self.norm = super().clip_gradients(*args, **kwargs)

        def log_dict(self, metrics: dict[str, Any], step: int) -> None:
            timeline.step(metrics["loss"], grad_norm=float(self.norm))

    fabric = TimedFabric(
        accelerator=timeline.device.type, devices=1, precision=_PRECISIONS[config.precision]
    )
    model = _model(config)
    model = fabric.setup(torch.compile(model) if config.compile else model)
    adamw = torch.optim.AdamW(
        model.parameters(), optim.lr, optim.betas, optim.eps, weight_decay=0, fused=case.fused
    )
    sequences, count = Sequences(config), (case.warmup + case.steps) * config.train.global_batch
    pairs = (sequences.rows(first, rows) for first in range(0, count, rows))
    batches = [fabric.to_device(torch.cat((x, y[:, -1:]), 1)) for x, y in pairs]
    arguments = TrainArgs(
        save_interval=None,
        global_batch_size=config.train.global_batch,
        micro_batch_size=rows,
        max_tokens=count * length,
        max_norm=optim.clip or torch.inf,
        lr_warmup_steps=0,
        min_lr=optim.lr,
    )
    state = {"model": model, "optimizer": fabric.setup_optimizers(adamw)}
    state |= {"iter_num": 0, "step_count": 0}
    timeline.built()
    # It always begins with a validation, which would compile the whole model a second time.
    with patch.object(pretrain, "validate"):
        out, no_eval = Path(str(config.out)), EvalArgs(final_validation=False)
        pretrain.fit(fabric, 1, state, batches, None, out, None, arguments, no_eval)
    return config
