"""Format versions of `metrics.jsonl`, `events.jsonl`, `samples.jsonl` and `probe --json`."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from processes import column, lines

import atoll
from atoll.diagnose.probe_results import ProbeResult
from atoll.diagnose.report.run_summary import read_run_summary
from atoll.planning.hardware.probed import read_probe
from atoll.training.telemetry.logger import read_lines

TESTS = Path(__file__).parents[1]
LOGS = ("metrics.jsonl", "events.jsonl", "samples.jsonl")
NEWER = '{"format": 2, "step": {"of": "another shape"}}\n'


@pytest.mark.parametrize("stored", ["logs-unversioned", "logs-1"])
def test_stored_logs_are_read_whole(stored):
    run = TESTS / "diagnose/stored" / stored
    summary = read_run_summary(run)
    assert not [warning for warning in summary.warnings if "damaged" in warning]
    assert summary.metrics.rewards == pytest.approx({1: 4 / 7, 2: 5 / 14})
    assert summary.metrics.eval_rewards == pytest.approx({0: 5 / 7, 2: 5 / 7})
    assert len(summary.events) == 7
    assert [group.step for group in summary.samples] == [1, 1, 2, 2]
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [0, 1, 2, 2]


def test_every_line_has_the_format_and_none_is_a_header(train):
    run = train(steps=2, holdout=1)
    for name, key in (("metrics.jsonl", "step"), ("events.jsonl", "kind")):
        written = [json.loads(text) for text in (run / name).read_text().splitlines()]
        assert written and all(line["format"] == 1 and key in line for line in written)


def test_a_run_whose_logs_have_no_format_resumes(train):
    options = {"schedule": "constant", "warmup": 0}
    run = train(steps=2, **options)
    before = lines(run)
    for log in run.glob("*.jsonl"):
        log.write_text(log.read_text().replace(', "format": 1', ""))
    assert not lines(run, "format")
    train(steps=3, **options)
    assert lines(run)[:2] == before and column(run, "step") == [1, 2, 3]


@pytest.mark.parametrize("name", LOGS)
def test_a_newer_log_is_refused_and_left_as_it_is(name, train, command):
    run = train(steps=1)
    with (run / name).open("a") as file:
        file.write(NEWER)
    before = {path: path.read_bytes() for path in run.glob("*.jsonl")}
    with pytest.raises(atoll.UserError, match=f"{name} has format 2, and this atoll reads format 1. Upgrade"):
        train(steps=2)
    assert f"{name} has format 2" in command("report", run, code=2)
    assert {path: path.read_bytes() for path in run.glob("*.jsonl")} == before


@pytest.mark.parametrize("stored", ["probe.json", "probe-1.json"])
def test_stored_probe_results_are_format_1(stored):
    path = TESTS / "planning/stored" / stored
    assert read_probe(path, "auto").groups[0].machine.is_cpu
    assert msgspec.to_builtins(msgspec.json.decode(path.read_bytes(), type=ProbeResult))["format"] == 1


def test_a_newer_probe_result_is_refused(command, tmp_path):
    path = Path(shutil.copy(TESTS / "planning/stored/probe-1.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2, "islands": {}}))
    assert "has format 2" in command("plan", code=2, model="tiny", hardware=path, steps=1)
