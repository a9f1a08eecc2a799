import io
import json
import math
import sys

import pytest

import fsdp_trainer
from fsdp_trainer.config.schema import Config
from fsdp_trainer.contracts import Record
from fsdp_trainer.errors import UserError
from fsdp_trainer.reporting import open_sinks
from fsdp_trainer.reporting.console import ConsoleSink
from fsdp_trainer.reporting.jsonl import JsonlSink


def train(step, **values):
    return Record("train", step, {"tokens": step * 10, "loss": 1 / step, **values})


def write(sink, *records):
    for record in records:
        sink.write(record)
    sink.close()


def lines(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_every_line_is_strict_json(tmp_path):
    write(JsonlSink(tmp_path, 0), train(1, loss=math.nan, loads=[1.0, math.inf]))
    assert lines(tmp_path) == [
        {"kind": "train", "step": 1, "tokens": 10, "loss": None, "loads": [1.0, None]}
    ]


def test_a_resume_forgets_later_steps_and_a_torn_line(tmp_path):
    evaluation = Record("eval", 2, {"tokens": 20, "val_loss": 3.0})
    write(JsonlSink(tmp_path, 0), train(1), train(2), evaluation, train(3))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "tr')
    write(JsonlSink(tmp_path, 2), evaluation, train(3, loss=9.0))
    found = [(line["kind"], line["step"]) for line in lines(tmp_path)]
    assert found == [("train", 1), ("train", 2), ("eval", 2), ("train", 3)]
    assert lines(tmp_path)[-1]["loss"] == 9.0


def test_a_folder_that_cannot_be_made_is_the_users_mistake(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot be written"):
        JsonlSink(tmp_path / "file" / "run", 0)


def test_default_sinks_print_and_store(tmp_path, capsys):
    for sink in open_sinks(tmp_path, Config(), first_step=0, total_steps=4):
        write(sink, train(2))
    assert "step 2/4  loss 0.5000" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_plain_lines_leave_the_first_step_out_of_the_time_left():
    stream, clock = io.StringIO(), iter([0, 100, 102])
    sink = ConsoleSink(0, 32, stream, clock.__next__)
    write(sink, train(1), train(2, tok_per_s=1234.5, peak_mem_bytes=3 << 29, skipped=1))
    last = stream.getvalue().splitlines()[-1]
    assert last.endswith("1,234 tok/s  1.50 GiB  0:01:00 left  1 skipped")
    assert "\x1b" not in stream.getvalue()


def test_a_terminal_gets_one_line_redrawn_and_its_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    stream = Terminal()
    sample = Record("sample", 1, {"tokens": 10, "prompt": "[red]", "text": "a\x1b[2Jb"})
    write(ConsoleSink(0, 2, stream), train(1), sample, train(2))
    shown = stream.getvalue()
    assert "\x1b[2K" in shown[shown.index("step 1/2") : shown.index("step 2/2")]
    assert "[red]a\\x1b[2Jb" in shown
    assert "\x1b[?25h" in shown[shown.rindex("step 2/2") :]


def test_a_closed_pipe_does_not_stop_a_run():
    class Closed(io.StringIO):
        attempts = 0

        def write(self, text):
            self.attempts += 1
            raise BrokenPipeError

    stream = Closed()
    write(ConsoleSink(0, 2, stream), train(1), train(2))
    assert stream.attempts == 2


def rollback(step):
    return Record("rollback", step, {"tokens": 0, "reason": "<b>why</b>"})


def test_a_rollback_takes_in_the_records_that_it_drops(tmp_path):
    first, second = map(train, range(1, 5)), map(train, (3, 4))
    write(JsonlSink(tmp_path, 0), *first, rollback(3), *second, rollback(2), train(2))
    found = [
        (r["kind"], r["step"], [d["step"] for d in r.get("dropped", ())]) for r in lines(tmp_path)
    ]
    rollbacks = [("rollback", 2, [3, 4]), ("rollback", 2, [2, 3, 4])]
    assert found == [("train", 1, []), *rollbacks, ("train", 2, [])]


def test_tensorboard_shows_each_step_once_after_a_resume_and_a_rollback(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = Config().changed({"log.tensorboard": True})
    later = [train(3, loss=7), train(4, loss=7), rollback(4), train(4, loss=8, **{"time/data": 2})]
    for first_step, records in ((0, [train(step) for step in (1, 2, 3)]), (2, later)):
        sinks = open_sinks(tmp_path, config, first_step=first_step, total_steps=4)
        for sink in sinks:
            write(sink, *records)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(1, 1), (2, 0.5), (3, 7), (4, 8)]
    assert events.Scalars("time/data")[0].value == 2
    assert events.Tensors("rollback/text_summary")[0].tensor_proto.string_val == [b"    <b>why</b>"]


def test_tensorboard_that_is_not_installed_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UserError, match="pip install tensorboard"):
        fsdp_trainer.train("demo", ["log.tensorboard=true", f"out={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()
