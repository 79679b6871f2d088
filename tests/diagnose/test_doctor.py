"""The recording on disk, and the command that reads it."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import EPOCH, Simulation, named

from atoll.cli import run
from atoll.diagnose import host, log, owner
from atoll.diagnose.doctor import diagnose
from atoll.diagnose.entries import Finding, Incident, encode

SLOW = {("slow_compute", "i1")}


@pytest.fixture
def recorded(tmp_path):
    return Simulation(3, compute={1: 4}).write(tmp_path / "run")


def doctor(capsys, *arguments, code=0):
    assert run(["doctor", *map(str, arguments)]) == code
    printed = capsys.readouterr()
    return printed.err if code else printed.out


def test_the_command_gives_findings_in_words_or_as_json(recorded, capsys):
    (finding,) = json.loads(doctor(capsys, recorded, "--json"))["findings"]
    assert finding.keys() >= {"kind", "island", "evidence", "first_step", "last_step", "cost_s", "advice"}
    assert "slow_compute: island i1, steps 20 to 60" in doctor(capsys, recorded)


def test_what_is_no_run_or_of_a_later_format_is_refused(recorded, capsys):
    assert "not a run's folder" in doctor(capsys, recorded.parent, code=2)
    (path,) = log.files(recorded)
    path.write_text(path.read_text().replace('"format":1', '"format":2'))
    assert "Upgrade" in doctor(capsys, recorded, code=2)


def test_a_name_cannot_steer_the_terminal(recorded, capsys):
    (path,) = log.files(recorded)
    path.write_text(path.read_text().replace('"i1"', '"{0}\\u001b[2J"'))
    assert "island {0}\\x1b[2J" in doctor(capsys, recorded)


def test_a_file_that_has_been_through_an_editor_reads_the_same(recorded):
    clean, (path,) = diagnose(recorded), log.files(recorded)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert diagnose(recorded) == clean


def test_a_damaged_log_gives_what_can_be_read_with_a_warning(recorded):
    (path,) = log.files(recorded)
    lines = path.read_bytes().splitlines(keepends=True)
    lines[30], lines[90] = b"\0\xff" * 50 + b"\n", b"[" * 100_000 + b"\n"
    lines[100] = lines[100].replace(b'"tokens":', b'"tokens":-')
    path.write_bytes(b"".join(lines)[:-40])
    diagnosis = diagnose(recorded)
    assert named(diagnosis.findings) == SLOW
    assert diagnosis.warnings[0] == f"{path} has 4 damaged or cut-off lines, which were left out."
    assert "may be cut off" in diagnosis.warnings[1]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data())
def test_no_value_in_a_log_breaks_the_doctor(tmp_path_factory, data):
    folder = Simulation(3, steps=12, compute={1: 9}, links={(2, 1): 40}, during=range(5, 99)).write(
        tmp_path_factory.mktemp("run")
    )
    (path,) = log.files(folder)
    lines = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    key = data.draw(st.sampled_from(sorted({key for line in lines for key in line})))
    value = data.draw(st.sampled_from([0, 1, 1e-300, 1e11, 2**53, "", "i1", [], {}, None, [["i0", 2**53, 1e-300]]]))
    for line in lines[:: data.draw(st.integers(1, 3))]:
        line[key] = value
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    json.dumps([finding.cost_s for finding in diagnose(folder).findings], allow_nan=False)


def test_the_log_is_bounded_and_loses_only_old_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "FILE_BYTES", 20_000)
    monkeypatch.setattr(log, "NUM_FILES", 3)
    early = [
        Incident("closed", "gone", "p9", EPOCH, 2, "i0", "vanished"),
        Finding("slow_data", "i2", 3, 9, "x", 1.0, "y"),
    ]
    log.TimingLog(tmp_path).write((entry, encode(entry)) for entry in early)
    diagnosis = diagnose(Simulation(3, steps=400, compute={1: 4}, during=range(380, 999)).write(tmp_path))
    assert sum(path.stat().st_size for path in log.files(tmp_path)) < 3 * 22_000
    assert 300 < diagnosis.rounds[0][0].step < 380
    assert named(diagnosis.findings) == SLOW | {("crash", "gone"), ("slow_data", "i2")}


def test_the_owners_mark_tells_a_live_run_from_a_frozen_and_a_dead_one(tmp_path, monkeypatch):
    def seen():
        diagnosis = diagnose(folder)
        return diagnosis.state, [finding.kind for finding in diagnosis.findings]

    folder = Simulation(1, steps=5).write(tmp_path)
    mark = owner.RecordingOwner(folder, "i0", "p0")
    mark.touch(EPOCH, 5, kills := host.oom_kills())
    assert seen() == ("running", [])
    monkeypatch.setattr(owner, "STALE_S", 0.0)
    assert seen() == ("running", ["hang"])
    mark._file.close()
    mark._held.close()
    assert seen() == ("dead", ["crash"])
    monkeypatch.setattr(host, "oom_kills", lambda: kills + 1)
    assert seen() == ("dead", ["out_of_memory"])
    mark.close()
    assert seen() == ("stopped", [])


def test_a_stored_recording_of_each_format_is_read_whole():
    """Three islands wrote it. What the third sent was slowed from step 9, and it stepped aside."""
    diagnosis = diagnose(Path(__file__).parents[1] / "training/stored/timings-1")
    assert (diagnosis.state, diagnosis.warnings, len(diagnosis.rounds)) == ("finished", [], 60)
    assert [(f.kind, f.island, f.first_step) for f in diagnosis.findings] == [("slow_link", "i2", 9)]
    assert {type(entry).__name__ for entry in diagnosis.others} == {"IslandJoined", "BandwidthSample", "Notice"}
