"""Sets up boto3's client, which retries each request by itself.

Keys and the endpoint come from the AWS library's own settings, and never pass through a config.
"""

from __future__ import annotations

import logging
import os
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from fsdp_trainer.errors import UserError

logger = logging.getLogger(__name__)

PART_BYTES = 16 << 20

# The user's environment and profile overrule these.
_DEFAULTS = {
    # The standard mode gives up on a bare 429, and its threads share a quota of 100 retries.
    "retry_mode": "legacy",
    "max_attempts": "10",  # The pauses between them add up to about four minutes.
    # Some stores reject the newer checksums. A checkpoint has SHA-256s of its own.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


def _read_keys_again(keys: Any, response: Any, request_dict: Any, **_: Any) -> int | None:
    """Has a refused request sent once more, with what the credentials file holds by now."""
    from botocore.session import Session

    # The reply to a HEAD has no body, so only its status can say that a token has expired.
    refused = response is not None and response[0].status_code in (400, 401, 403)
    if not refused or request_dict["context"].get("keys_read_again"):
        return None
    request_dict["context"]["keys_read_again"] = True
    if found := Session().get_credentials():
        keys.access_key, keys.secret_key, keys.token = found.get_frozen_credentials()[:3]
    return 0


def _note_reply(response_dict: Any, exception: Exception | None, context: Any, **_: Any) -> None:
    context["status"] = None if exception else response_dict["status_code"]


def _announce_retry(request: Any, **_: Any) -> None:
    if "status" not in request.context:
        return
    status = request.context["status"]
    if status not in (400, 401, 403):
        cause = f"the server answered {status}" if status else "the server did not answer"
        logger.warning(
            "%s %s: %s. Trying again.", request.method, urlsplit(request.url).path, cause
        )


def _copy_any_version(params: dict[str, Any], **_: Any) -> None:
    # SeaweedFS refuses the ETag that it gave an object of several parts.
    params.pop("CopySourceIfMatch", None)


@cache
def _client(process: int, retry: bool) -> Any:
    try:
        import boto3
        from botocore.config import Config
        from botocore.credentials import Credentials
        from botocore.session import Session
    except ImportError as error:
        raise UserError(
            's3:// paths need the extra `s3`. In the checkout, run: pip install ".[s3]"'
        ) from error
    session = Session()
    settings = {
        name: os.environ.get(f"AWS_{name.upper()}") or session.get_scoped_config().get(name, value)
        for name, value in _DEFAULTS.items()
    }
    mode, attempts = settings.pop("retry_mode"), int(settings.pop("max_attempts"))
    retries = {"mode": mode, "total_max_attempts": attempts if retry else 1}
    config = Config(retries=retries, max_pool_connections=32, **settings)
    made = boto3.Session(botocore_session=session).client("s3", config=config)
    # The subclasses, which hold a role's or a login's keys, renew themselves.
    if type(keys := session.get_credentials()) is Credentials:
        made.meta.events.register("needs-retry.s3", partial(_read_keys_again, keys))
    made.meta.events.register("response-received.s3", _note_reply)
    made.meta.events.register("request-created.s3", _announce_retry)
    made.meta.events.register("before-parameter-build.s3.UploadPartCopy", _copy_any_version)
    return made


def client(retry: bool = True) -> Any:
    """Returns this process's own client, since connections do not survive a fork."""
    return _client(os.getpid(), retry)


def in_parts() -> Any:
    """Returns the settings of a transfer, in which a part that fails is repeated alone."""
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(
        multipart_threshold=PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_concurrency=8,
        num_download_attempts=10,  # For a reply that breaks off.
        preferred_transfer_client="classic",  # The other one has none of our client's settings.
    )
