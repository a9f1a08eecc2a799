"""A config is copied into logs, checkpoints and wandb, so it may hold no credential.

Recipes that hold one are refused, and what we write or print is scrubbed as well.
"""

import re
from typing import Any

HIDDEN = "REDACTED"

_IN_TEXT = re.compile(
    r"(?<=s3://)[^/\s@:]+:[^\s@]+(?=@)"  # An AWS secret may hold slashes.
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|(?<![A-Za-z0-9])A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"
    r"|(?<![A-Za-z0-9])hf_[A-Za-z0-9]{30,}"
    r"|(?<![A-Za-z0-9])wandb_v1_\w{30,}"
)
_IN_QUERY = re.compile(
    r"([?&][\w-]{0,40}(?:token|key|secret|password|signature|sig|credential)=)[^&\s]+", re.I
)
# Not every `*_token`: a model's config names its eos_token and pad_token.
_NAME = re.compile(
    r"token|(.*_)?((hf|hub|auth|access|api|session)_token|(api|access|secret)_?key|secret|password)",
    re.I,
)


def scrub_text(text: str) -> str:
    return _IN_QUERY.sub(rf"\g<1>{HIDDEN}", _IN_TEXT.sub(HIDDEN, text))


def scrub(value: Any) -> Any:
    """A copy of plain data with every credential hidden."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _NAME.fullmatch(str(key)) else scrub(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [scrub(item) for item in value]
    return scrub_text(value) if isinstance(value, str) else value
