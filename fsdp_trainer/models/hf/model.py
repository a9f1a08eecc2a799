"""Runs any causal language model of transformers through its own forward pass."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_trainer.contracts import (
    Batch,
    Carry,
    Export,
    Json,
    LanguageModel,
    LoadBalancer,
    Output,
    TensorSource,
)
from fsdp_trainer.distributed.sequences import active_split, cannot_split, check_heads
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.loss import Logits
from fsdp_trainer.kernels.scoring import score, skip_score
from fsdp_trainer.models.common.structure import find_blocks, matrix_flops
from fsdp_trainer.models.common.usage import Usage, trace
from fsdp_trainer.models.hf.causality import (
    isolation_fault,
    isolation_limit,
    sees_ahead,
    split_fault,
)
from fsdp_trainer.models.hf.config import HFConfig
from fsdp_trainer.models.hf.configs import (
    build_meta_model,
    config_json,
    decoder_of,
    is_whole,
    load_config,
    parse_values,
)
from fsdp_trainer.models.hf.experts import find_experts, runs_grouped, use_grouped_experts
from fsdp_trainer.models.hf.files import has_weights_here, read_config, summary
from fsdp_trainer.models.hf.folder import promised_formats
from fsdp_trainer.models.hf.head import FusedHead
from fsdp_trainer.models.hf.init import random_weights
from fsdp_trainer.models.hf.quantised import Method, method_of
from fsdp_trainer.models.hf.routers import ANY_BIASES, Routers, row_loss, unpadded
from fsdp_trainer.models.hf.saved_config import config_alone
from fsdp_trainer.models.hf.tuning import call, tune
from fsdp_trainer.models.hf.weights import Pretrained, saved_tensors
from fsdp_trainer.packed.sources import SavedParts
from fsdp_trainer.runtime.private.torch import is_fake
from fsdp_trainer.runtime.private.transformers import Conversions, fp32_patterns
from fsdp_trainer.storage import remote
from fsdp_trainer.tensors import expert_stacks

log = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len")
_STATED_LENGTH_KEYS = ("n_positions", "max_position_embeddings", "n_ctx")
_CACHE_KEYS = ("cache", "past_key_values", "cache_params")


class HFModel(LanguageModel):
    """Build it outside any meta context: it puts its parameters there, and keeps buffers real."""

    third_party = True

    def __init__(self, config: HFConfig, meta_model: Callable[..., Any] | None = None) -> None:
        """Takes a `meta_model` that makes the model without weights, when it does not come from the
        config."""
        super().__init__()
        self.config, self.casts_early = config, not config.trust_remote_code
        # Loading, drawing and probing each take a spare copy, which no backend has changed.
        self.meta_model = meta_model or partial(
            build_meta_model, load_config(config), config.trust_remote_code
        )
        self.wrapped: Any = self.meta_model()
        self._text = self.wrapped.config.get_text_config(decoder=True)
        self._accepts = set(inspect.signature(self.wrapped.forward).parameters)
        self._blocks = find_blocks(decoder_of(self.wrapped))
        overrides_size = config.path and not is_whole(config.config)
        self.has_grown_vocabulary = bool(
            config.vocab_size or (overrides_size and "vocab_size" in config.config)
        )
        self._isolates = False
        self._cache: Json | None = None
        self._uncached: Tensor | None = None

        head = self.wrapped.get_output_embeddings()
        self.vocab_size = getattr(head, "out_features", None) or self._text.vocab_size
        if not getattr(self._text, "rope_parameters", None):
            # Rotary positions go on past the trained length; a table of positions ends there.
            limits = (getattr(self._text, key, None) for key in _LENGTH_KEYS)
            self.max_length = next(filter(None, limits), None)
        stated = (getattr(self._text, key, None) for key in _STATED_LENGTH_KEYS)
        self.stated_length = next(filter(None, stated), min(self.max_length or 2048, 2048))
        if self._text is not self.wrapped.config:
            self._freeze_other_modalities(head)
        self._check_causal()
        self._routers = Routers(self.wrapped, config.balance)
        by_row = config.balance != "none" and not self._routers.has_loss
        self._row_loss = row_loss(self.wrapped) if by_row else None
        if config.balance == "rows" and self._row_loss is None:
            raise UserError(
                "model.balance=rows: needs a mixture of experts whose config has "
                "output_router_logits=true. Set that, or model.balance=auto."
            )
        if "experts_implementation" not in config.config:
            use_grouped_experts(self.wrapped)
        if config.fused_loss:
            FusedHead.adopt(head)
        tune(self.wrapped, keep_attention=config.config.get("attn_implementation") == "eager")
        self.train()

    def _freeze_other_modalities(self, head: nn.Module) -> None:
        """Freezes vision and audio towers, which get no gradient from text."""
        reached = {*decoder_of(self.wrapped).parameters(), *head.parameters()}
        for value in self.wrapped.parameters():
            value.requires_grad_(value.requires_grad and value in reached)

    def _check_causal(self) -> None:
        """Refuses an encoder, which loads as a causal model and would learn to copy tokens."""
        flags = [m.is_causal for m in self.wrapped.modules() if hasattr(m, "is_causal")]
        says_not = not getattr(self._text, "is_causal", True)
        if not says_not and (any(flags) or (not flags and getattr(self._text, "is_decoder", True))):
            return
        try:
            leaks = sees_ahead(self.meta_model)
        except (RuntimeError, ValueError, TypeError) as error:
            if not says_not and getattr(self._text, "is_decoder", True):
                log.warning("Could not confirm that the model is causal: %s.", summary(error))
                return
            leaks = True  # As its config says.
        if leaks:
            raise UserError(
                f"model.path: {type(self.wrapped).__name__} sees later tokens, so it cannot learn "
                "to predict them. For an encoder such as BERT, set model.config.is_decoder=true."
            )

    def _isolation_fault(self, length: int) -> str | None:
        if (limit := isolation_limit(self._text)) and length > limit[0]:
            return f"past data.seq_len={limit[0]} {limit[1]}"
        if "position_ids" not in self._accepts:
            return "it takes no positions"
        try:
            return None if self._isolates else isolation_fault(self.meta_model)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            return f"a trial on the CPU failed ({summary(error)})"

    def check_isolation(self, length: int = 0) -> None:
        """Refuses a model in which `Batch.positions` would not keep documents apart."""
        if cause := self._isolation_fault(length):
            raise UserError(
                f"{type(self.wrapped).__name__} cannot keep attention inside packed documents or "
                f"conversations, because {cause}. For documents, set data.isolate_documents=false."
            )
        self._isolates = True

    @cached_property
    def _split_fault(self) -> str | None:
        if self._row_loss is not None:
            return "its auxiliary loss is taken over whole rows"
        try:
            return split_fault(self.meta_model)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            return f"a trial on the CPU failed ({summary(error)})"

    def check_sequence_split(self, ranks: int, length: int) -> None:
        """Requires isolated documents too, since a stretch always comes with its positions."""
        if cause := self._split_fault or self._isolation_fault(length):
            raise cannot_split(self.wrapped, cause)
        self._isolates = True
        check_heads(self._text.num_attention_heads, ranks)

    def _run(self, batch: Batch, **options: Any) -> Any:
        if batch.positions is not None and not is_fake(batch.positions):
            self.check_isolation(batch.positions.shape[1])
        if self._row_loss is None and getattr(self._text, "output_router_logits", False):
            options["output_router_logits"] = False  # Collecting them breaks a compiled graph.
        return call(self.wrapped, batch.inputs, batch.positions, **options)

    @contextmanager
    def kv_cached_decoding(self) -> Iterator[bool]:
        has_cache = not self._accepts.isdisjoint(_CACHE_KEYS)
        self._cache = {"use_cache": True} if has_cache else None
        try:
            yield has_cache
        finally:
            self._cache = self._uncached = None

    def _next_logits(self, batch: Batch) -> Tensor:
        last = {"logits_to_keep": 1} if "logits_to_keep" in self._accepts else {}
        if self._uncached is not None:
            batch = Batch(torch.cat((self._uncached, batch.inputs), 1), None)
        output = self._run(batch, **last, **self._cache or {})
        if self._cache is not None:
            if key := next((key for key in _CACHE_KEYS if key in output), None):
                self._cache[key] = output[key]
            else:  # RecurrentGemma takes a cache but returns none, so it reads everything again.
                self._cache, self._uncached = {}, batch.inputs
        return output.logits[:, -1].float()

    def _loss(self, batch: Batch, targets: Tensor) -> tuple[Tensor, Any]:
        """Returns the loss and the output of transformers, whose logits may not be real."""
        if self._routers.only_counting and "logits_to_keep" in self._accepts:
            return skip_score(targets.device), self._run(batch, logits_to_keep=1)
        if self.config.fused_loss:
            head: FusedHead = self.wrapped.get_output_embeddings()
            return head.loss(partial(self._run, batch), targets)
        output = self._run(batch)
        return score(Logits(output.logits, None, targets)), output

    def _unpadded(self, batch: Batch) -> Tensor:
        split = active_split(self)
        targets = (split.whole if split else batch).targets
        assert targets is not None
        return split.cut(unpadded(targets)) if split else unpadded(targets)

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.targets is None:
            return Output(None, logits=self._next_logits(batch))
        with self._routers.recording() as seen:
            loss, output = self._loss(batch, batch.targets)
        result = self._routers.output(loss, seen, self._unpadded(batch)) if seen else Output(loss)
        if self._row_loss is None:
            return result
        return result._replace(aux=self._row_loss(output.router_logits, len(batch.inputs)))

    def expert_layers(self) -> Sequence[nn.Module]:
        return [layer for layer in find_experts(decoder_of(self.wrapped)) if runs_grouped(layer)]

    def load_balancer(self) -> LoadBalancer | None:
        name = type(self.wrapped).__name__
        stacks = (owner.get_parameter(key) for owner, key in expert_stacks(self).values())
        if self._routers.has_fixed_bias and any(p.requires_grad for p in stacks):
            raise UserError(
                f"model.balance: {name} balances its experts with a form of router bias that "
                "cannot be updated here. To train with the bias as it is, set model.balance=loss."
            )
        if self._routers.cannot_balance and self._row_loss is None:
            log.warning("%s has no auxiliary loss or router bias to balance its experts.", name)
        return self._routers if self._routers.has_loss or self._routers.has_bias else None

    def summarise(self, stats: Mapping[str, Tensor]) -> Json:
        return self._routers.summarise(stats)

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    @cached_property
    def _usage(self) -> Usage:
        def run(meta_model: Any, ids: Tensor) -> None:
            meta_model.set_experts_implementation("eager")
            meta_model(input_ids=ids, use_cache=False)

        return trace(self.meta_model, run)

    def elementwise_weights(self) -> Collection[str]:
        return self._usage.elementwise

    def bypassed_layers(self) -> Collection[str]:
        return self._usage.bypassed

    def _pretrained_path(self) -> str | None:
        path = self.config.path
        is_folder = path and not Path(path).expanduser().is_file()
        return path if is_folder and self.config.pretrained else None

    def initial_weights(self, seed: int) -> TensorSource:
        path = self._pretrained_path()
        return read_folder(self, path) if path else random_weights(self.meta_model, seed)

    @cached_property
    def _quantised(self) -> tuple[str, Method] | None:
        """Returns the place and the method of a quantised checkpoint that gives its weights."""
        path, other = self._pretrained_path(), self.config.init_from
        if not path or not (method := method_of(read_config(path))):
            return None
        is_same = not other or remote.place(other) == remote.place(path)
        return (path, method) if is_same else None

    @cached_property
    def _stored(self) -> Pretrained:
        assert self._quantised is not None
        return read_folder(self, self._quantised[0])

    @cached_property
    def stored_formats(self) -> Mapping[str, Any]:  # type: ignore[override]
        if self._quantised is None:
            return {}
        path, method = self._quantised
        if "_stored" in vars(self) or has_weights_here(path):
            return {name: saved.format for name, saved in self._stored.packed.items()}
        return promised_formats(self.meta_model(), method)

    def stored_parts(self) -> SavedParts | None:
        if self._quantised is None:
            return None
        vars(self).pop("stored_formats", None)
        return self._stored.parts()

    def flops_per_token(self, length: int) -> float:
        text, flops = self._text, 0.0
        for block in self._blocks or [decoder_of(self.wrapped)]:
            stacks = expert_stacks(block)
            for name, value in block.named_parameters():
                is_stack = name in stacks
                used = getattr(text, "num_experts_per_tok", 1) / len(value) if is_stack else 1
                flops += used * matrix_flops([value])
        if heads := getattr(text, "num_attention_heads", None):
            width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
            flops += 6.0 * len(self._blocks) * width * length
        head = self.wrapped.get_output_embeddings()
        return flops + (matrix_flops(head.parameters()) if head else 0.0)

    def describe(self) -> Json:
        """Returns values from which `HFConfig(config=...)` builds this model with no download."""
        return config_json(self.wrapped)

    def export(self, weights: TensorSource) -> Export:
        """Exports with no source to follow. `Source.export` is for a model that has one."""

        def describe(values: Json) -> Json:
            config = parse_values(values, self.config)
            return config_json(build_meta_model(config, self.config.trust_remote_code))

        return Export(
            config_alone(self.describe(), describe), saved_tensors(self.meta_model(), weights)
        )


def kept_in_fp32(model: LanguageModel, dtype: torch.dtype | None) -> Callable[[str], bool]:
    """Tells by its saved name whether a weight stays in fp32 when the model is in `dtype`."""
    if not isinstance(model, HFModel) or dtype in (None, torch.float32):
        return lambda key: False
    meta_model = model.meta_model()
    table, patterns = Conversions(meta_model), (*ANY_BIASES, *fp32_patterns(meta_model, dtype))
    matcher = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
    return lambda key: bool(matcher.search(table.route(key)[0]))


def read_folder(model: LanguageModel, folder: Path | str) -> Pretrained:
    """Returns a Hugging Face folder's or repository's weights, under this model's stored names.

    The first read fails unless every weight (adapters aside) is there with its shape.
    """
    if not isinstance(model, HFModel):
        return Pretrained(model, str(folder), model.vocab_size)
    return Pretrained(
        model.meta_model(), str(folder), model.vocab_size if model.has_grown_vocabulary else 0
    )
