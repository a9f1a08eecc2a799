"""Transfers through a store that fails in the ways that real ones do."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter

import pytest
from botocore.response import StreamingBody
from urllib3.exceptions import SSLError

from fsdp_trainer import UserError
from fsdp_trainer.data import files
from fsdp_trainer.storage import remote, s3
from tests import runs
from tests.storage import server
from tests.storage.mock_s3 import BREAK_OFF, HANG_UP, LOSE_REPLY, Store

MIB = 1 << 20
URL = remote.Url.parse("s3://runs/big")


@pytest.fixture
def store(pauses, tmp_path, monkeypatch, sign_in, new_machine):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    new_machine()
    with Store(tmp_path / "store") as store:
        sign_in(store.server_port)
        yield store
    s3._client.cache_clear()


@pytest.fixture
def big(tmp_path, monkeypatch):
    """A file of three parts, of the smallest size that S3 allows."""
    monkeypatch.setattr(s3, "PART_BYTES", 5 * MIB)
    (path := tmp_path / "big").write_bytes(os.urandom(11 * MIB))
    return path


def one_in_five():
    turns, faults = itertools.count(1), itertools.cycle([500, 429, HANG_UP, 503, BREAK_OFF])

    def rule(request, headers):
        if next(turns) % 5:
            return None
        fault = next(faults)
        return (
            502 if fault == BREAK_OFF and not (request.method == "GET" and request.part) else fault
        )

    return rule


@pytest.mark.parametrize(
    ("width", "layers", "part", "least"),
    [
        (256, 3, 5 * MIB, 25 * MIB),
        pytest.param(1024, 7, s3.PART_BYTES, 1 << 30, marks=pytest.mark.slow),
    ],
    ids=["25 MiB", "1 GiB"],
)
def test_a_checkpoint_goes_up_and_down_and_no_part_that_succeeded_is_sent_twice(
    store, tmp_path, new_machine, monkeypatch, width, layers, part, least
):
    monkeypatch.setattr(s3, "PART_BYTES", part)
    store.rule = one_in_five()
    shape = (f"model.d_model={width}", f"model.d_ff={3 * width}", f"model.n_layers={layers}")
    data = runs.write_tokens(tmp_path / "tokens.npy")
    runs.train(data, "s3://runs/a", *shape, "train.stop_after=1", "compile=false")
    cache = new_machine()
    copy = remote.local(remote.place("s3://runs/a/checkpoints/step-00000001"))

    receipts = json.loads((copy / "manifest.json").read_text())["files"]
    for name, receipt in receipts.items():
        with (copy / name).open("rb") as file:
            assert hashlib.file_digest(file, "sha256").hexdigest() == receipt["sha256"]
    shutil.rmtree(cache)
    sizes = [receipt["bytes"] for receipt in receipts.values()]
    assert sum(sizes) >= least
    served, failed = (
        Counter({one: n for one, n in each.items() if one.part and one.key.endswith("tensors")})
        for each in (store.served, store.failed)
    )
    parts = sum(-(-size // part) for size in sizes)
    assert set(served.values()) == {1}
    assert Counter(one.method for one in served) == {"PUT": parts, "GET": parts}
    assert {one.method for one in failed} == {"PUT", "GET"}
    requests = store.served.total() + store.failed.total()
    assert store.failed.total() == requests // 5
    again = Counter(one.method for one in failed.elements())
    print(f"{sum(sizes):,} bytes, {parts} parts each way, {requests} requests; failed: {again}")


def test_a_reply_that_breaks_off_is_asked_for_again(store, big):
    remote.upload(big, URL)
    store.rule = lambda one, _: BREAK_OFF if one.part and one not in store.failed else None
    assert remote.read(URL) == big.read_bytes()
    assert files.read_range(str(URL), 7, 100) == big.read_bytes()[7:107]
    assert store.failed.total() == 4


def test_a_range_whose_encryption_fails_on_the_way_is_asked_for_again(store, monkeypatch):
    remote.write(URL, b"text")
    read, faults = StreamingBody.read, [SSLError("decryption failed or bad record mac")]

    def failing_once(*args):
        if faults:
            raise faults.pop()
        return read(*args)

    monkeypatch.setattr(StreamingBody, "read", failing_once)
    assert files.read_range(str(URL), 1, 3) == b"ext" and not faults


def test_a_request_that_keeps_failing_is_tried_for_minutes_by_one_loop(store, pauses, caplog):
    remote.write(URL, b"text")
    store.rule = lambda one, _: 500 if one.method == "GET" else None
    with pytest.raises(UserError, match="s3://runs/big: cannot be read.*InternalError"):
        files.read_range(str(URL), 0, 4)
    assert store.failed.total() == 10 and len(pauses) == 9
    assert caplog.text.count("GET /runs/big: the server answered 500. Trying again.") == 9
    with pytest.raises(UserError):
        remote.read(URL, retry=False)
    assert store.failed.total() == 11


def test_an_empty_object_and_one_that_changes_under_its_reader(store):
    remote.write(URL, b"")
    assert remote.read(URL) == remote.local(URL).read_bytes() == b""
    remote.write(URL, b"old")
    with files.open_raw(str(URL)) as file:
        remote.write(URL, b"new")
        with pytest.raises(UserError, match="PreconditionFailed"):
            file.read()


def test_refreshed_credentials_are_read_again_in_the_middle_of_an_upload(
    store, big, tmp_path, monkeypatch
):
    def issue(token):
        key, secret = server.TRAINER
        lines = (f"aws_access_key_id={key}", f"aws_secret_access_key={secret}")
        file.write_text("\n".join(["[default]", *lines, f"aws_session_token={token}"]))
        valid[:] = [token]

    def rule(request, headers):
        if request.part == "2" and valid == ["first"]:
            issue("second")
        return None if headers["X-Amz-Security-Token"] in valid else 400

    file, valid, store.rule = tmp_path / "credentials", [], rule
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    issue("first")
    remote.upload(big, URL)
    assert store.read("big") == big.read_bytes()
    assert store.failed and set(store.served.values()) == {1}
    issue("third")
    assert URL.is_file()
    valid.clear()
    with pytest.raises(UserError, match="(?s)ExpiredToken.*AWS credentials"):
        remote.write(URL, b"")


def test_a_lost_reply_to_the_completion_is_survived(store, big):
    store.rule = lambda one, _: LOSE_REPLY if one.completes and not store.failed else None
    remote.upload(big, URL)
    assert store.read("big") == big.read_bytes()
    assert store.failed.total() == 1 and set(store.served.values()) == {1}


def test_an_older_object_is_not_taken_for_an_upload_that_the_store_forgot(store, big):
    remote.upload(big, URL)
    store.rule = lambda one, _: store.uploads.clear() if one.completes else None
    with pytest.raises(UserError, match="cannot be written.*NoSuchUpload") as caught:
        remote.upload(big, URL)
    assert not isinstance(caught.value, remote.Missing)


def test_a_store_that_rejects_the_newer_checksums_works(store, big, monkeypatch):
    def rule(request, headers):
        return 403 if "checksum" in str(headers).lower() else None

    store.rule = rule
    remote.write(URL, b"small")
    assert remote.read(URL) == b"small"
    remote.upload(big, URL)
    assert remote.local(URL).read_bytes() == big.read_bytes() and not store.failed

    # A bucket with Object Lock needs them, so the user's setting wins.
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    s3._client.cache_clear()
    with pytest.raises(UserError, match="SignatureDoesNotMatch"):
        remote.write(URL, b"small")
