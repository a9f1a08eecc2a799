"""Runs TRL's SFTTrainer, which packs conversations, and its DPOTrainer."""

from __future__ import annotations

from typing import Any

from datasets import load_dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.references import hf, resolved
from fsdp_trainer.bench.suite import Case
from fsdp_trainer.bench.timeline import Timeline
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import IGNORE, Json
from fsdp_trainer.runtime import hardware


def _encode(messages: list[dict[str, str]], tokenizer: Any) -> dict[str, list[int]]:
    """TRL masks only templates that mark the assistant's turns, so it is given the labels."""

    def tokens(turns: int, prompt: bool = False) -> list[int]:
        encoded = tokenizer.apply_chat_template(messages[:turns], add_generation_prompt=prompt)
        return list(encoded["input_ids"])

    ids = tokens(len(messages))
    labels = [IGNORE] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokens(turn, prompt=True))
            stop = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:stop] = ids[start:stop]
    return {"input_ids": ids, "labels": labels}


def train(case: Case, config: Config, timeline: Timeline) -> Config:
    config = resolved(config, timeline.device)
    assert config.model.kind == "hf"
    tokenizer = AutoTokenizer.from_pretrained(config.data.tokenizer or config.model.path)
    records = load_dataset("json", data_files=config.data.train, cache_dir=config.out)["train"]
    dataset = records.map(
        _encode,
        input_columns="messages",
        remove_columns="messages",
        fn_kwargs={"tokenizer": tokenizer},
    )
    length = config.data.seq_len
    # A compiled model is fastest with one shape.
    packed = {"packing": True, "max_length": length, "pad_to_multiple_of": length}
    hf.fit(
        SFTTrainer,
        SFTConfig(**hf.arguments(case, config, timeline.device) | packed | case.trainer),
        timeline,
        count_labels=True,
        model=hf.load_model(config),
        train_dataset=dataset,
        processing_class=tokenizer,
    )
    return config


def train_on_pairs(config: Config, **arguments: Any) -> list[Json]:
    """Returns the log of each step. It takes the pairs in order, and tokenises them by itself."""
    assert config.model.kind == "hf"
    settings = hf.arguments(
        Case(recipe="smollm2-dpo"), resolved(config, hardware.CPU), hardware.CPU
    )
    settings |= {
        "beta": config.objective.beta,
        "max_length": config.data.seq_len,
        "train_sampling_strategy": "sequential",
    }
    trainer = DPOTrainer(
        model=hf.load_model(config),
        args=DPOConfig(**settings | arguments),
        train_dataset=load_dataset("json", data_files=config.data.train, cache_dir=config.out)[
            "train"
        ],
        processing_class=AutoTokenizer.from_pretrained(config.model.path),
    )
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]
