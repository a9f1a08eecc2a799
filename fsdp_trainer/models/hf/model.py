"""The `hf` kind: any causal language model of transformers, run through its own forward pass."""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from fsdp_trainer.config.models import HFConfig
from fsdp_trainer.contracts import Batch, Carry, Export, Json, LanguageModel, Output, TensorSource
from fsdp_trainer.errors import UserError
from fsdp_trainer.kernels.loss import logits_loss
from fsdp_trainer.models.common.structure import find_blocks, matrix_flops
from fsdp_trainer.models.hf.causality import isolation_fault, sees_ahead
from fsdp_trainer.models.hf.configs import (
    blank_model,
    config_json,
    decoder_of,
    load_config,
    summary,
)
from fsdp_trainer.models.hf.folders import Folder, saved_tensors
from fsdp_trainer.models.hf.head import FusedHead
from fsdp_trainer.models.hf.init import random_weights
from fsdp_trainer.models.hf.tuning import call, tune

log = logging.getLogger(__name__)

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len")


class HFModel(LanguageModel):
    """Build it outside any meta context: it puts its parameters there, and keeps buffers real."""

    foreign = True

    def __init__(self, config: HFConfig, blank: Callable[..., Any] | None = None) -> None:
        """`blank` makes the model without weights, when it does not come from the config."""
        super().__init__()
        self.config = config
        # Loading, drawing and probing each take a spare copy, which no backend has changed.
        self.blank = blank or partial(blank_model, load_config(config), config.trust_remote_code)
        self.wrapped: Any = self.blank()
        self._text = self.wrapped.config.get_text_config(decoder=True)
        self._accepts = set(inspect.signature(self.wrapped.forward).parameters)
        self._blocks = find_blocks(decoder_of(self.wrapped))
        self._isolates = False

        head = self.wrapped.get_output_embeddings()
        self.vocab_size = getattr(head, "out_features", None) or self._text.vocab_size
        if not getattr(self._text, "rope_parameters", None):
            # Rotary positions go on past the trained length; a table of positions ends there.
            limits = (getattr(self._text, key, None) for key in _LENGTH_KEYS)
            self.max_length = next(filter(None, limits), None)
        if self._text is not self.wrapped.config:
            self._freeze_other_modalities(head)
        self._check_causal()
        self._balance = self._balance_loss()
        if config.fused_loss:
            FusedHead.adopt(head)
        tune(self.wrapped)
        self.train()

    def _freeze_other_modalities(self, head: nn.Module) -> None:
        """Text never reaches a vision or audio tower, so those weights get no gradient."""
        reached = {*decoder_of(self.wrapped).parameters(), *head.parameters()}
        for value in self.wrapped.parameters():
            value.requires_grad_(value.requires_grad and value in reached)

    def _check_causal(self) -> None:
        """Encoders load as causal models too, and would learn to copy the next token."""
        flags = [m.is_causal for m in self.wrapped.modules() if hasattr(m, "is_causal")]
        says_not = not getattr(self._text, "is_causal", True)
        if not says_not and (any(flags) or (not flags and getattr(self._text, "is_decoder", True))):
            return
        try:
            leaks = sees_ahead(self.blank)
        except (RuntimeError, ValueError, TypeError) as error:
            log.warning("Could not confirm that the model is causal: %s.", summary(error))
            return
        if leaks:
            raise UserError(
                f"model.path: {type(self.wrapped).__name__} sees later tokens, so it cannot learn "
                "to predict them. For an encoder such as BERT, set model.config.is_decoder=true."
            )

    def _balance_loss(self) -> Callable[[tuple[Tensor, ...]], Tensor] | None:
        """The routers' weighted auxiliary loss, which transformers adds only on request."""
        model = self.wrapped
        weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
        if not getattr(self._text, "output_router_logits", False):
            if weight:
                log.warning(
                    "The routers' balance loss is off, as in this model's config. "
                    "Set model.config.output_router_logits=true to train with it."
                )
            return None
        balance = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        if balance is None or weight is None or not hasattr(model, "num_experts_per_tok"):
            raise UserError(
                f"model.config.output_router_logits: {type(model).__name__} has no balance loss "
                "of the usual form. Set it to false to train without one."
            )
        experts, top = model.num_experts, model.num_experts_per_tok
        return lambda logits: weight * balance(logits, experts, top)

    def check_isolation(self) -> None:
        """Refuse a model in which `Batch.positions` would not keep documents apart."""
        if self._isolates:
            return
        cause: str | None = "it takes no positions"
        if "position_ids" in self._accepts:
            try:
                cause = isolation_fault(self.blank)
            except (RuntimeError, ValueError, TypeError) as error:
                cause = f"a trial on the CPU failed ({summary(error)})"
        if cause:
            raise UserError(
                f"data.isolate_documents: {type(self.wrapped).__name__} cannot keep attention "
                f"inside documents, because {cause}. Set it to false."
            )
        self._isolates = True

    def _run(self, batch: Batch, **options: Any) -> Any:
        if batch.positions is not None and not is_fake(batch.positions):
            self.check_isolation()
        return call(self.wrapped, batch.inputs, batch.positions, **options)

    def forward(self, batch: Batch, carry: Carry | None = None) -> Output:
        if batch.targets is None:
            last = {"logits_to_keep": 1} if "logits_to_keep" in self._accepts else {}
            return Output(None, logits=self._run(batch, **last).logits[:, -1].float())
        if self.config.fused_loss:
            head = self.wrapped.get_output_embeddings()
            loss, output = head.loss(partial(self._run, batch), batch.targets)
        else:
            output = self._run(batch)
            loss = logits_loss(output.logits, batch.targets)
        if self._balance is None:
            return Output(loss)
        # Row by row, so that the result does not depend on how a batch is split.
        rows = len(batch.inputs)
        layers = [t.float().reshape(rows, -1, t.shape[-1]) for t in output.router_logits]
        by_row = [self._balance(tuple(t[row] for t in layers)) for row in range(rows)]
        return Output(loss, torch.stack(by_row).sum())

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def initial_weights(self, seed: int) -> TensorSource:
        path = self.config.path
        if path and self.config.pretrained and not Path(path).expanduser().is_file():
            return read_folder(self, path)
        return random_weights(self.blank, seed)

    def flops_per_token(self, length: int) -> float:
        text, flops = self._text, 0.0
        for block in self._blocks or [decoder_of(self.wrapped)]:
            for name, value in block.named_parameters():
                is_stack = value.ndim == 3 and "experts" in name
                used = getattr(text, "num_experts_per_tok", 1) / len(value) if is_stack else 1
                flops += used * matrix_flops([value])
        if heads := getattr(text, "num_attention_heads", None):
            width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
            flops += 6.0 * len(self._blocks) * width * length
        head = self.wrapped.get_output_embeddings()
        return flops + (matrix_flops(head.parameters()) if head else 0.0)

    def describe(self) -> Json:
        """`HFConfig(config=this, pretrained=False)` builds the same model, with no download."""
        return config_json(self.wrapped)

    def export(self, weights: TensorSource) -> Export:
        return Export(self.describe(), saved_tensors(self.blank(), weights))


def read_folder(model: LanguageModel, folder: Path | str) -> TensorSource:
    """A Hugging Face folder's or repository's weights, under this model's stored names.

    The first read fails unless every weight (adapters aside) is there with its shape.
    """
    return Folder(model.blank() if isinstance(model, HFModel) else model, str(folder))
