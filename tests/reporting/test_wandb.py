"""The real client, offline."""

import json
import time

import pytest
import wandb

from fsdp_trainer.cli.main import main
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Record
from fsdp_trainer.reporting import dashboard, open_sinks
from fsdp_trainer.reporting.document import Table
from fsdp_trainer.reporting.wandb_sink import WandbSink, log_tables
from tests.reporting.wandb_files import sessions

VALUES = dict.fromkeys(
    ["grad_norm", "lr", "skipped", "aux_loss", "tok_per_s", "mfu", "peak_mem_bytes", "data_wait"], 1
)


pytestmark = pytest.mark.filterwarnings("ignore:Pydantic V1 style")


@pytest.fixture(scope="module", autouse=True)
def private_client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


def train(step):
    values = {"tokens": 10 * step, "loss": 1 / step, "expert_histogram": [3, 0, 5], **VALUES}
    return Record("train", step, values | {"experts_used": 2})


def log(folder, first_step, *records):
    config = Config(seed=7, log={"wandb": "trial"})
    for sink in open_sinks(folder, config, first_step=first_step, total_steps=3):
        for record in records:
            sink.write(record)
        sink.close()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Three steps, then a resume from the first."""
    folder = tmp_path_factory.mktemp("run")
    evaluation = Record("eval", 3, {"tokens": 30, "val_loss": 2.5})
    sample = Record("sample", 3, {"tokens": 30, "prompt": "To be", "text": " or not"})
    log(folder, 0, train(1), train(2), train(3), evaluation, sample)
    time.sleep(1)  # The client names its folders by the second.
    log(folder, 1, train(2))
    wandb.teardown()
    return sessions(folder)


def test_config_metrics_histograms_and_samples_arrive(resumed):
    first = resumed[0]
    assert (first["project"], first["config"]["seed"]) == ("trial", 7)
    assert "tokens" in first["axes"]
    rows = first["rows"]
    assert [(row["tokens"], row["train/loss"]) for row in rows[:2]] == [(10, 1), (20, 0.5)]
    assert rows[0]["train/expert_histogram.values"] == [3, 0, 5]
    assert rows[3]["eval/val_loss"] == 2.5
    assert first["tables"][0]["data"] == [[3, "To be", " or not"]]


def test_a_resume_from_an_older_step_continues_the_run_and_loses_no_row(resumed):
    first, second = resumed
    assert second["id"] == first["id"]
    assert [row["step"] for row in second["rows"]] == [2]
    assert second["rows"][0]["_step"] > first["rows"][-1]["_step"]


def test_the_dashboard_charts_keys_that_runs_log(resumed):
    logged = {key.partition(".")[0] for row in resumed[0]["rows"] for key in row}
    layout = dashboard.workspace("team", "trial")
    panels = [panel for section in layout.sections for panel in section.panels]
    charted = {getattr(key, "name", key) for p in panels for key in getattr(p, "y", ())}
    assert "train/loss" in charted
    assert charted <= logged


def test_the_dashboard_needs_a_server_and_an_entity(capsys, monkeypatch):
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    assert main(["dashboard", "team/trial"]) == 2
    assert "WANDB_MODE=offline" in capsys.readouterr().err
    assert main(["dashboard", "trial"]) == 2
    assert "ENTITY/PROJECT" in capsys.readouterr().err


def test_benchmark_tables_arrive(tmp_path):
    log_tables(tmp_path, "trial", "smoke", {}, {"cases": Table(["Case", "tok/s"], [["a", "5"]])})
    wandb.teardown()
    (session,) = sessions(tmp_path)
    assert "bench/cases._type" in session["rows"][0]
    assert session["tables"][0]["data"] == [["a", "5"]]


def test_a_project_that_wandb_refuses_does_not_stop_a_run(tmp_path, caplog):
    sink = WandbSink(tmp_path, "no/slashes", {}, 0)
    sink.write(train(1))
    sink.close()
    assert "Training goes on without it" in caplog.text


def test_a_failure_while_logging_is_reported_once(tmp_path, caplog, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("no space left")

    (tmp_path / "wandb.json").write_text(json.dumps({"version": 99}))
    sink = WandbSink(tmp_path, "trial", {}, 5)
    assert "version 99 is newer" in caplog.text
    monkeypatch.setattr(wandb.Run, "log", full)
    sink.write(train(6))
    sink.write(train(7))
    sink.close()
    assert caplog.text.count("no space left") == 1
