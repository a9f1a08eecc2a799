"""The special tokens of a chat template, for exports and adapters. `tokenizer` is transformers'."""

from __future__ import annotations

from typing import Any

from fsdp_trainer.data.chat.template import ChatTemplate, read_template


def stop_token_ids(tokenizer: Any) -> list[int]:
    """The tokens at which generation should stop under the tokenizer's template."""
    source = tokenizer.chat_template
    return ChatTemplate(tokenizer, source).end_of_turn_ids() if source else []


def template_token_ids(tokenizer: Any, template: str | None = None) -> list[int]:
    """The added tokens that the template may print. `template` is `data.chat_template`."""
    source = read_template(template) if template else tokenizer.chat_template
    return ChatTemplate(tokenizer, source).token_ids() if source else []
