import itertools
import os
import uuid
from types import SimpleNamespace

import pytest

from fsdp_trainer.storage.s3 import _client
from tests import runs
from tests.storage import server


@pytest.fixture(scope="package")
def port(tmp_path_factory):
    """SeaweedFS's."""
    if "WEED" not in os.environ:
        pytest.skip("needs SeaweedFS: run `make test-s3` or `make test-soak`")
    (port,) = server.free_ports(1)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.settings(port).items():
            patch.setenv(name, value)
        with server.seaweed(os.environ["WEED"], tmp_path_factory.mktemp("seaweed"), port):
            yield port


@pytest.fixture(scope="package")
def s3(port):
    return server.client(port, server.ADMIN)


@pytest.fixture
def bucket(s3):
    """A prefix of this test's own."""
    return server.Prefix(s3, uuid.uuid4().hex)


@pytest.fixture
def sign_in(monkeypatch):
    def change(port, keys=server.TRAINER):
        for name, value in server.settings(port, keys).items():
            monkeypatch.setenv(name, value)
        _client.cache_clear()

    return change


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Each call leaves behind all that was staged or downloaded, and gives the new cache."""
    numbers = itertools.count()

    def move():
        monkeypatch.setenv("FSDP_TRAINER_CACHE", str(cache := tmp_path / f"cache{next(numbers)}"))
        return cache

    return move


@pytest.fixture
def pauses(monkeypatch):
    """What botocore would have slept between its tries."""
    pytest.importorskip("boto3", reason="needs the extra `s3`")
    slept = []
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=slept.append))
    return slept


@pytest.fixture
def gate(port, sign_in, new_machine, monkeypatch, pauses):
    """The trainer's requests pass through it."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    new_machine()
    with server.Gate(port) as gate:
        sign_in(gate.server_port)
        yield gate
        gate.shutdown()


@pytest.fixture(scope="package")
def data(port, tmp_path_factory):
    return runs.write_tokens(tmp_path_factory.mktemp("data") / "tokens.npy")
