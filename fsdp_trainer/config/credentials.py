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
# Errors of HTTP libraries often quote a query without its host.
_QUERY = re.compile(r"""(https?://[^\s?]+\?|(?<=\S)\?(?=[\w.%\[\]-]+=))([^\s"]*[^\s"':,.)])""")
_HARMLESS = re.compile(
    r"((download|dl|raw|inline|alt|export|format|output|ref|rev|revision|version|config|split)"
    r"=[\w./-]{0,40})?",
    re.I,
)
_SECRET_NAME = re.compile(r"(token|key|secret|password|signature|sig|credential)$", re.I)
# Not every `*_token`: a model's config names its eos_token and pad_token.
_NAME = re.compile(
    r"token|(.*_)?((hf|hub|auth|access|api|session)_token|(api|access|secret)_?key|secret|password)",
    re.I,
)


def _scrub_field(field: str, public_queries: bool) -> str:
    name, equals, _ = field.partition("=")
    named_as_secret = equals and _SECRET_NAME.search(name)
    if _HARMLESS.fullmatch(field) or (public_queries and not named_as_secret):
        return field
    # A token may be the whole field, and base64 ends in equals signs.
    return f"{name}={HIDDEN}" if "=" in field.rstrip("=") else HIDDEN


def scrub_text(text: str, public_queries: bool = False) -> str:
    """Hides credentials, and every value in a URL's query that is not known to be harmless.

    With `public_queries`, it hides only those values whose names are a secret's.
    """

    def query(match: re.Match[str]) -> str:
        fields = match[2].split("&")
        return match[1] + "&".join(_scrub_field(field, public_queries) for field in fields)

    return _QUERY.sub(query, _IN_TEXT.sub(HIDDEN, text))


def scrub(value: Any, public_queries: bool = False) -> Any:
    """Returns a copy of plain data with every credential hidden."""
    if isinstance(value, dict):
        return {
            key: HIDDEN
            if isinstance(item, str) and _NAME.fullmatch(str(key))
            else scrub(item, public_queries)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [scrub(item, public_queries) for item in value]
    return scrub_text(value, public_queries) if isinstance(value, str) else value
