"""A pool's stages in the doctor and in the report."""

import json
import re

import pytest
from msgspec.structs import replace

from atoll.cli import run as command
from atoll.diagnose.analysis import Analysis
from atoll.diagnose.doctor import diagnose
from atoll.diagnose.entries import End, Header, IslandJoined, StepEntry, encode


def stage(first, end, *holders, offloaded=()):
    return {"blocks": [first, end], "holders": holders, "offloaded": offloaded, "bytes": (end - first + 1) * 10**8}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def timings(names, last_step=40):
    """Equal machines. A later stage starts later and ends sooner, and the third island is lost after step 20."""
    entries = [IslandJoined(name, name, "1", 0, 0, name, name, "cpu", 1, [0]) for name in names]
    for step in range(1, last_step + 1):
        alive = names if step <= 20 else names[:2]
        for name, pass_s in zip(alive, (3.0, 1.5, 1.0), strict=False):
            generation = "1" if step <= 20 else "2"
            entry = StepEntry(name, generation, step, len(alive), 0.0, 3.0, 1000)
            entries.append(replace(entry, compute_s=pass_s, pass_s=pass_s, wait_s=3.0 - pass_s))
    return entries


def pooled_run(folder, names=("a", "b", "c")):
    a, b, c = names
    (folder / "timings").mkdir(parents=True)
    entries = [Header(1), *timings(names), End("finished")]
    (folder / "timings/00000001.jsonl").write_bytes(b"".join(encode(entry) + b"\n" for entry in entries))
    three = [stage(0, 0, a), stage(0, 6, b), stage(6, 12, c)]
    two = [stage(0, 4, a), stage(4, 12, b, offloaded=[b])]
    events = [{"kind": "stages", "step": step, "stages": each} for step, each in ((0, three), (10, three), (20, two))]
    write_lines(folder / "events.jsonl", events)
    metrics = []
    for step in range(1, 41):
        busy = {a: 0.2, b: 0.3, c: 0.4} if step <= 20 else {a: 0.5, b: 0.9}
        codec = "fp32" if step <= 5 else "int8"
        metrics.append({"step": step, "loss": 5 - step / 20, "pool_codec": codec, "stage_busy": busy})
    write_lines(folder / "metrics.jsonl", metrics)
    return folder


def printed(capsys, *arguments):
    assert command(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_the_doctor_gives_each_placement_with_its_slowest_stage(tmp_path, capsys):
    first, second = json.loads(printed(capsys, "doctor", pooled_run(tmp_path), "--json"))["placements"]
    assert (first["after_step"], first["slowest_stage"], first["codecs"]) == (0, 2, {"fp32": 5, "int8": 15})
    assert [each["busy"] for each in first["stages"]] == pytest.approx([0.2, 0.3, 0.4])
    assert (second["after_step"], second["slowest_stage"]) == (20, 1)
    assert second["stages"][1] == {"blocks": [4, 12], "holders": ["b"], "offloaded": ["b"], "bytes": 9e8, "busy": 0.9}
    text = " ".join(printed(capsys, "doctor", tmp_path).split())
    assert "stage 0 on a: embedding and head, 100 MB, busy 20%" in text
    assert "After step 20, c left and 10 blocks moved." in text
    assert "the slowest is stage 1 (blocks 4 to 11) on b (offloads), which computes for 90% of a step" in text


def test_a_placement_without_steps_leaves_the_verdict_to_the_one_before(tmp_path, capsys):
    metrics = pooled_run(tmp_path) / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:20]))
    text = " ".join(printed(capsys, "doctor", tmp_path).split())
    assert "the slowest is stage 2" in text
    assert "the links or the pipeline bubble limit the run" in text


def test_unequal_stages_make_no_island_slow(tmp_path):
    assert not diagnose(pooled_run(tmp_path)).findings
    (tmp_path / "events.jsonl").unlink()
    assert [(found.kind, found.island) for found in diagnose(tmp_path).findings] == [("slow_compute", "a")]


def test_slow_reading_is_still_found_in_a_pool():
    analysis = Analysis(is_pool=True)
    steps = [entry for entry in timings("abc", last_step=20) if isinstance(entry, StepEntry)]
    for start in range(0, len(steps), 3):
        first, *others = steps[start : start + 3]
        analysis.observe([replace(first, data_s=2.0), *others])
    assert [(found.kind, found.island) for found in analysis.findings()] == [("slow_data", "a")]


def test_the_report_shows_the_stages_and_claims_no_speedup(tmp_path, capsys):
    assert json.loads(printed(capsys, "report", pooled_run(tmp_path), "--json"))["speedup"] is None
    html = (tmp_path / "report.html").read_text()
    assert html.count('<table class="events stages">') == 2
    assert "the slowest is stage 1" in html
    assert re.search("<dt>goodput</dt><dd>(.*?)</dd>", html)[1] == "50%"
    assert "times as fast" not in html
    (tmp_path / "events.jsonl").unlink()
    assert json.loads(printed(capsys, "report", tmp_path, "--json"))["speedup"]
    assert 'id="stages"' not in (tmp_path / "report.html").read_text()


def test_names_stay_text(tmp_path, capsys):
    pooled_run(tmp_path, ("<script>x</script>", '"><img src=x>', "{0}\x1b[2J"))
    assert "on {0}\\x1b[2J:" in printed(capsys, "doctor", tmp_path)
    printed(capsys, "report", tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert "<bdi>&lt;script&gt;x&lt;/script&gt;</bdi>" in html
    assert not re.search("<script|<img|\x1b", html)


@pytest.mark.parametrize("stages", [None, [], [{"blocks": [0], "holders": ["a"]}], [stage(0, 1)], [stage(-1, 1, "a")]])
def test_a_damaged_line_of_stages_is_left_out_with_a_warning(tmp_path, stages):
    with (pooled_run(tmp_path) / "events.jsonl").open("a") as file:
        file.write(json.dumps({"kind": "stages", "step": 30, "stages": stages}) + "\n{cut off")
    diagnosis = diagnose(tmp_path)
    assert len(diagnosis.placements) == 2
    assert "1 damaged lines of stages" in diagnosis.warnings[0]
