"""Runs transformers' Trainer. A case's settings become its arguments, and `trainer` adds others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.initialization import no_init_weights

from benchmarks.references import Sequences, resolved
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import IGNORE
from fsdp_trainer.models import plain_model
from fsdp_trainer.models.hf.configs import load_config
from fsdp_trainer.tensors import fill, whole_shard


class _Rows(IterableDataset[dict[str, Tensor]]):
    def __init__(self, config: Config, count: int) -> None:
        self._sequences, self._count = Sequences(config), count

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for index in range(self._count):
            inputs, targets = self._sequences.rows(index, 1)
            # `labels` alone would be shifted again, and lose the last position's target.
            yield {"input_ids": inputs[0], "labels": targets[0], "shift_labels": targets[0]}


def load_model(config: Config) -> Any:
    spec = config.model
    assert spec.kind == "hf"
    dtype = torch.bfloat16 if config.precision == "bf16_pure" else torch.float32
    if spec.path and spec.pretrained and not spec.path.endswith(".json"):
        model = AutoModelForCausalLM.from_pretrained(
            spec.path, config=load_config(spec), dtype=dtype
        )
    else:
        weights = plain_model(config).initial_weights(config.seed)
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(load_config(spec), dtype=dtype)
        model.tie_weights()
        fill([whole_shard(name, value) for name, value in model.named_parameters()], weights)
    if (adapter := config.adapter).kind == "none":
        return model
    import peft

    settings = peft.LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=adapter.kind == "dora",
        target_modules=list(adapter.targets) or "all-linear",
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, settings)


def arguments(case: Case, config: Config, device: torch.device) -> dict[str, Any]:
    optim = config.optim
    newer = hasattr(TrainingArguments, "activation_checkpointing")
    adamw = "adamw_torch_fused" if case.fused else "adamw_torch"
    return {
        "output_dir": config.out,
        "max_steps": config.train.steps,
        "per_device_train_batch_size": config.train.micro_batch,
        "gradient_accumulation_steps": config.train.global_batch // config.train.micro_batch,
        "optim": adamw if optim.name == "adamw" else optim.name,
        "learning_rate": optim.lr,
        "lr_scheduler_type": "constant",
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip,
        "bf16": config.precision == "bf16",
        f"{'activation' if newer else 'gradient'}_checkpointing": config.recompute == "full",
        "torch_compile": config.compile,
        "use_liger_kernel": case.runner == "liger",
        "use_cpu": device.type == "cpu",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def fit(trainer: Any, args: Any, timeline: Timeline, *, count_labels: bool, **parts: Any) -> None:
    """Runs a Trainer class on the timeline's clock."""
    trained: list[Tensor] = []

    class Timed(trainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if count_labels:
                trained.append((inputs["labels"][:, 1:] != IGNORE).sum())
            loss = super().training_step(model, inputs, *args, **kwargs)
            timeline.micro_batch()
            return loss

    class Steps(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            timeline.built()

        def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
            if "loss" in logs:
                counted = {"trained": int(sum(trained))} if count_labels else {}
                trained.clear()
                timeline.step(logs["loss"], grad_norm=logs.get("grad_norm"), **counted)

    # Given several cards, Trainer would spread a larger batch over all of them.
    args._n_gpu = min(args.n_gpu, 1)
    Timed(args=args, callbacks=[Steps()], **parts).train()


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    config = resolved(config, timeline.device)
    args = TrainingArguments(**arguments(case, config, timeline.device) | case.trainer)
    rows = _Rows(config, (case.warmup + case.steps) * config.train.global_batch)
    fit(Trainer, args, timeline, count_labels=False, model=load_model(config), train_dataset=rows)
    return config
