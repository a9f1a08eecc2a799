"""The real client, online, against a mock of the server on loopback."""

import json
import subprocess
import sys

import pytest
import wandb

from fsdp_trainer.cli.main import main
from fsdp_trainer.reporting import dashboard, wandb_sink
from tests import runs
from tests.reporting.mock_wandb import ENTITY, KEY, serving
from tests.reporting.wandb_files import sessions

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic V1 style")


@pytest.fixture
def server(tmp_path, monkeypatch):
    wandb.teardown()
    with serving() as server:
        settings = {"BASE_URL": server.url, "API_KEY": KEY, "MODE": "online", "ENTITY": ENTITY}
        settings |= {"ERROR_REPORTING": "false"}
        settings |= {f"{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server
        wandb.teardown()


@pytest.fixture
def train(tmp_path):
    data = runs.write_tokens(tmp_path / "tokens.npy")
    return lambda *overrides, resume=True: (
        runs.train(data, tmp_path / "run", "log.wandb=trial", *overrides, resume=resume).out
    )


def losses(rows):
    return [(row["step"], row["train/loss"]) for row in rows]


def logged(out):
    return [(record["step"], record["loss"]) for record in runs.records(out)]


def test_a_resume_continues_the_run_even_from_an_older_step(server, train):
    out = train("train.stop_after=3", "checkpoint.every=2")
    train(resume=out / "checkpoints/step-00000002")
    ((run_id, run),) = server.runs.items()
    assert losses(server.history(run_id)) == [logged(out)[step - 1] for step in (1, 2, 3, 3, 4)]
    assert (run["project"], run["displayName"], run["exit_code"]) == ("trial", "run", 0)
    assert json.loads(run["config"])["optim"]["value"]["lr"] == 1e-2


def test_no_row_is_dropped_when_the_stored_count_is_behind_the_server(server, train):
    state = train("train.stop_after=1") / wandb_sink.STATE
    last_uploaded = state.read_text()
    train("train.stop_after=3")
    state.write_text(last_uploaded)
    out = train()
    (run_id,) = server.runs
    assert losses(server.history(run_id)) == logged(out)


@pytest.mark.parametrize("status", [503, 401])
def test_with_no_server_the_run_is_logged_offline(server, train, status, monkeypatch, tmp_path):
    monkeypatch.setattr(wandb_sink, "START_SECONDS", 1)
    theirs = wandb.init(dir=tmp_path, project="theirs", mode="offline")
    server.failure = status
    out = train()
    theirs.log({"still": "open"})
    theirs.finish()
    wandb.teardown()
    assert losses(sessions(out)[0]["rows"]) == logged(out)
    assert sessions(tmp_path)[0]["rows"][0]["still"] == "open"


@pytest.mark.slow
def test_sync_adds_an_offline_stretch_to_its_run(server, train, monkeypatch):
    train("train.stop_after=2")
    server.failure = 503
    with monkeypatch.context() as patch:
        patch.setattr(wandb_sink, "START_SECONDS", 1)
        out = train()
    wandb.teardown()
    server.failure = None
    subprocess.run([sys.executable, "-m", "wandb", "sync", "--yes"], cwd=out, check=True)
    (run_id,) = server.runs
    assert losses(server.history(run_id)) == logged(out)


def test_the_dashboard_is_saved_and_opens_again(server, capsys):
    from wandb_workspaces.workspaces import Workspace

    assert main(["dashboard", f"{ENTITY}/trial"]) == 0
    (view,) = server.views
    assert (view["entityName"], view["projectName"]) == (ENTITY, "trial")
    opened = Workspace.from_url(capsys.readouterr().out.splitlines()[-1])
    assert [section.name for section in opened.sections] == [*dashboard.CHARTS, *dashboard.TABLES]

    server.failure = 401
    assert main(["dashboard", f"{ENTITY}/trial"]) == 2
    assert "wandb login" in capsys.readouterr().err
