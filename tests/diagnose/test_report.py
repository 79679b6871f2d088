import base64
import codecs
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import pytest
from families import save_model
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from processes import as_flags

from atoll.cli import run as command
from atoll.core.text import printable
from atoll.diagnose.doctor import Diagnosis
from atoll.diagnose.entries import (
    BandwidthSample,
    End,
    Finding,
    Flow,
    Header,
    Incident,
    IslandJoined,
    Notice,
    StepEntry,
    encode,
)
from atoll.diagnose.owner import RecordingOwner
from atoll.diagnose.report import page
from atoll.diagnose.report.run_summary import (
    ComparedCompletion,
    MetricHistory,
    ReportedRun,
    SampledGroup,
    read_metrics,
    read_run_summary,
)
from atoll.scoring import stored
from atoll.training.learner import Learner

HOSTILE = ("<script>document.title='x'</script>", '"><img src=x onerror=alert(1)>', "'</title></svg>&amp;<style>")
STORED = sorted((Path(__file__).parents[1] / "training/stored").glob("*/run.json"))


class Page(HTMLParser):
    """Elements and text, by the id of the nearest element that has one."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self._key = defaultdict(list), defaultdict(list), ""
        self.feed(html)
        self.close()

    def handle_starttag(self, name, attributes):
        self._key = dict(attributes).get("id", self._key)
        self.elements[self._key].append((name, dict(attributes)))

    def handle_data(self, data):
        self.texts[self._key].append(data)

    def __getitem__(self, key):
        return " ".join(self.texts[key])

    def find(self, key, name, style=None):
        return [found for tag, found in self.elements[key] if tag == name and style in (None, found.get("class"))]


def step(island, number, **changes):
    return replace(StepEntry(island, "1", number, 3, 0.0, 1.0, 100, 0.05, 0.7, 0.1, 0.1, 0.7), **changes)


def write_run(folder, entries, metrics=()):
    (folder / "timings").mkdir(parents=True)
    (folder / "timings/00000001.jsonl").write_bytes(b"".join(encode(entry) + b"\n" for entry in [Header(1), *entries]))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    return folder


def slow_sender(folder, names=("a", "b", "c")):
    """A ring of three. From step 21 the second island sends slowly; after step 40 the third has failed."""
    a, b, c = names
    entries = []
    for number in range(1, 41):
        extra_s = 2.0 * (number > 20)
        for sender, receiver in ((a, c), (b, a), (c, b)):
            flows = [Flow(sender, 10**7, extra_s if sender == b and extra_s else 0.02)]
            parts = {"seconds": 1 + extra_s, "transfer_s": 0.1 + extra_s, "round_trips_s": {sender: 0.002}}
            entries.append(step(receiver, number, flows=flows, time=1e9 * names.index(receiver) + number, **parts))
    entries += [BandwidthSample(b, c, "1", 24, 10**6, 0.25), BandwidthSample(a, b, "1", 24, 10**6, 0.002)]
    entries += [Incident("failed", c, "p", "1", 40, c, f"failed: RuntimeError: {a}"), End("stopped")]
    lines = [{"step": n, "loss": 5 - n / 20, "tokens": 300 * n, "islands": 3} for n in range(1, 41)]
    return write_run(folder, entries, [*lines, {"step": 40, "eval_loss": 3.25, "seconds": 0.1}])


def report(run, *flags):
    assert command(["report", str(run), *map(str, flags)]) == 0
    return Page((run / "report.html").read_text(encoding="utf-8"))


def rendered(rounds=(), findings=(), others=(), metrics=None):
    diagnosis = Diagnosis("finished", list(findings), [], list(rounds), list(others))
    return page.render(ReportedRun("run", "", diagnosis, metrics or MetricHistory(), [], [], []))


def matrix(html):
    rows = re.search(r'class="matrix">(.*?)</table>', html)[1].split("<tr>")[2:]
    return [[Page(cell)[""].replace(" ,", ",") for cell in re.findall("<td.*?</td>", row)] for row in rows]


def test_the_page_shows_a_slow_link_in_every_section(tmp_path, capsys):
    shown = report(run := slow_sender(tmp_path), "--json")
    result = json.loads(capsys.readouterr().out)
    assert (result["report"], result["state"], result["warnings"]) == (str(run / "report.html"), "stopped", [])
    assert [(found["kind"], found["island"]) for found in result["findings"]] == [("slow_link", "b"), ("crash", "c")]
    assert all(found[key] in shown["findings"] for found in result["findings"] for key in ("evidence", "advice"))
    assert "at step 40, on 3 islands. 2 findings." in shown["summary"]
    assert "loss 3 evaluation loss 3.25 tokens 12,000 training time 1.3 min goodput 35%" in shown["summary"]
    for chart in ("loss", "goodput", "pace", "members"):
        assert shown.find(chart, "rect", "band")[0].items() >= {"x": "50.00%", "width": "50.00%"}.items()
    assert shown["time"].count("compute 35%, waiting 5%, transfer 55%") == 3
    cells = matrix((run / "report.html").read_text())
    assert cells[0][2] == "4 Gbit/s, 400 MB round trip 2 ms" and cells[2][0] == "no traffic"
    assert cells[1][0] == "79.2 Mbit/s, 400 MB round trip 2 ms Finding 1: 40 Mbit/s"
    assert cells[1][2].startswith("32 Mbit/s  in a test Finding 1") and "Finding" not in cells[0][1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH.")
def test_in_a_browser_names_stay_text_and_the_page_fits_a_phone(tmp_path):
    run = slow_sender(tmp_path / "<img src=x>", HOSTILE)
    (run / "config.toml").write_text(f"model = {json.dumps(HOSTILE[1])}")
    (run / "events.jsonl").write_text(json.dumps({"kind": "sync", "message": HOSTILE[0]}))
    report(run)
    shutil.copy(run / "report.html", tmp_path)
    # The page allows no script, so another page frames it and looks inside.
    (tmp_path / "look.html").write_text("""<iframe src="report.html" width="360"></iframe><script>
        onload = () => {
            const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
            document.body.textContent = JSON.stringify({
                title: page.title,
                foreign: all("script, img, body style, [onerror], [src], [href]").length,
                rows: all(".matrix th[scope=row]").map(cell => [cell.textContent, cell.title]),
                lanes: all(".lane text").map(text => text.firstChild.data),
                display: getComputedStyle(all("main")[0]).display,
                overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
                widths: all("polyline").map(line => line.getBoundingClientRect().width),
            });
        };</script>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    browser = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*browser, (tmp_path / "look.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(Page(dom.stdout)[""])
    assert (seen["title"], seen["foreign"]) == ("<img src=x>: atoll report", 0)
    assert sorted(seen["rows"]) == [[name, name] for name in sorted(HOSTILE)]
    assert sorted(seen["lanes"]) == sorted(HOSTILE)
    assert (seen["display"], seen["overflow"]) == ("grid", 0)
    assert len(seen["widths"]) == 3 and min(seen["widths"]) > 150


def page_naming(text):
    """A page with the text wherever a run's own text appears."""
    rounds = [[step(text, 1, flows=[Flow(text + "2", 10**6, 0.1, text)]), step(text + "2", 1)]]
    findings = [Finding("crash", text, 1, 1, text, 1.0, text)]
    diagnosis = Diagnosis("dead", findings, [], rounds, [Incident("failed", text, "p", "1", 1, text, text)])
    samples = [SampledGroup(1, text, [text], [1.0])]
    metrics = MetricHistory({text: {1: 2.0}}, others={f"key {text}": {text: {1: 2.0}}})
    results = stored.RunSummary(step=1, last_step=1, metrics={text: stored.MetricChange(0.0, 1.0)}, notes=[text])
    extras = {"recipe": {text: text}, "results": results, "completions": [ComparedCompletion(text, text, text, text)]}
    html = page.render(ReportedRun(text, text, diagnosis, metrics, [], samples, [text], **extras))
    return Page(html.encode().decode())


def structure(shown):
    return {key: sorted((name, *attributes) for name, attributes in found) for key, found in shown.elements.items()}


@settings(deadline=None)
@given(st.text(min_size=1) | st.sampled_from([*HOSTILE, "\udcff", "a\n  b", "{{ 1 }}"]))
def test_any_string_is_text_in_content_and_in_attributes(text):
    shown = page_naming(text)
    assert structure(shown) == structure(page_naming("plain"))
    assert {"title": printable(text)} in shown.find("time", "b")
    assert all(printable(text) in shown.texts[key] for key in ("warnings", "findings", "loss", "members", "links"))


def test_the_policy_admits_the_style_sheet_and_nothing_else():
    html = rendered()
    digest = base64.b64encode(hashlib.sha256(re.search("<style>(.*)</style>", html, re.S)[1].encode()).digest())
    (policy,) = [meta["content"] for meta in Page(html).find("", "meta") if "http-equiv" in meta]
    assert policy == f"default-src 'none'; style-src 'sha256-{digest.decode()}'; base-uri 'none'; form-action 'none'"


_KEYS = st.sampled_from(
    ["loss", "eval_loss", "eval_losses", "tokens", "islands", "seconds", "run", "lr", "eval_metrics"]
)
_VALUES = st.none() | st.floats() | st.integers() | st.text(max_size=3) | st.lists(st.none(), max_size=1)
_LINES = st.builds(lambda step, rest: {"step": step, **rest}, st.integers(3), st.dictionaries(_KEYS, _VALUES))


@settings(deadline=None)
@given(st.lists(st.binary() | _LINES.map(lambda line: json.dumps(line).encode())))
def test_good_lines_are_read_and_drawn_among_any_others(tmp_path_factory, others):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    path.write_bytes(b"\n".join([b'{"step": 1, "loss": 2.5}', *others, b'{"step": 2, "loss": null}']))
    metrics = read_metrics(path, [])
    assert (metrics.losses[""][1], metrics.losses[""][2]) == (2.5, None)
    for _, attributes in Page(rendered(metrics=metrics)).elements["loss"]:
        assert not re.search(r"\b(nan|inf)\b", " ".join(attributes.values()))


def test_an_editors_changes_are_read_alike_and_damage_is_told(tmp_path, capsys):
    run = slow_sender(tmp_path)
    clean, text = read_run_summary(run), (run / "metrics.jsonl").read_bytes()
    (run / "metrics.jsonl").write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n\r\n"))
    assert read_run_summary(run) == clean
    (run / "metrics.jsonl").write_bytes(b'[1]\n{"step": 41, "loss": "high"}\n\xff\n' + text + b'{"step": 41, "lo')
    (run / "events.jsonl").write_text('{"kind": "sync", "message": "Exchanging much.", "step": 3}\n{"kind": 1}\n')
    (run / "config.toml").write_text("model = ")
    os.truncate(recording := run / "timings/00000001.jsonl", recording.stat().st_size - 5)
    shown = report(run)
    assert read_run_summary(run).metrics == clean.metrics and "3 Exchanging much." in shown["events"]
    for warning in ("metrics.jsonl has 4 damaged", "events.jsonl has 1", "config.toml", "00000001.jsonl has 1"):
        assert warning in shown["warnings"]
    assert capsys.readouterr().out.count("Warning:") == 5 and str(run) not in shown["warnings"]


@pytest.mark.parametrize("record", STORED, ids=lambda record: record.parent.name)
def test_an_old_folder_gives_its_loss_and_stays_untouched(record, tmp_path):
    before, out = sorted(record.parent.rglob("*")), tmp_path / "new/page.html"
    assert command(["report", str(record.parent), "--out", str(out)]) == 0
    shown = Page(out.read_text())
    assert "no recording" in shown["warnings"] and shown.find("loss", "polyline")
    assert "--batch" in shown["recipe"] and shown.find("lr", "polyline") and shown.find("grad_norm", "polyline")
    assert ("lr=0.01 lr=0.003" in shown["loss"]) == record.parent.name.startswith("sweep")
    assert sorted(record.parent.rglob("*")) == before and list(out.parent.iterdir()) == [out]


def test_a_live_run_without_steps_and_a_dead_one(tmp_path):
    owner = RecordingOwner(run := write_run(tmp_path, []), "only", "p")
    assert "The run is running, with no step taken" in report(run)["summary"]
    mark = (run / "timings/owner.json").read_bytes()
    owner.close()
    (run / "timings/owner.json").write_bytes(mark)
    shown = report(run, "--trace", run / "trace.json")
    assert "The run is dead" in shown["summary"] and "crash" in shown["findings"] and "only" in shown["findings"]
    assert "vanished" in [event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"]]


def test_members_show_absence_and_time_set_aside():
    rounds = [[step("a", n), *[step("b", n)] * (not 10 < n <= 20)] for n in range(1, 31)]
    notices = [Notice("b", "1", 10, True, "steps aside"), Notice("b", "1", 18, False, "is back")]
    shown = Page(rendered(rounds, others=notices))
    assert re.findall(r"(\w+) in steps (\d+) to (\d+)", shown["members"]) == [
        ("Training", "1", "30"),
        ("aside", "11", "18"),
        ("Training", "1", "10"),
        ("Training", "21", "30"),
    ]
    assert "10 Island b steps aside." in shown["events"]


def test_goodput_leaves_out_evaluation_and_counts_no_stall():
    evaluated = rendered([[step("a", 1, seconds=5.0)]], metrics=MetricHistory(evaluating_s={0: 4.0}))
    assert "goodput 70%" in Page(evaluated)["summary"]
    assert "goodput 17%" in Page(rendered([[step("a", 1), step("b", 1, seconds=9.0, compute_s=8.7)]]))["summary"]


def test_one_machines_page_has_the_recipe_curves_and_results_and_no_fleet(tmp_path):
    lines = [
        {"step": n, "loss": 1 / n, "lr": n * 1e-5, "grad_norm": 3.0, "reward_margin": n / 2, "reward_accuracy": n / 4}
        for n in range(1, 5)
    ]
    lines += [
        {"step": n, "eval_loss": 1.0, "eval_metrics": {"chrf": 20.0 + n}, "eval_reward_margin": 1, "metric_cut": 0}
        for n in (0, 2, 4)
    ]
    run = write_run(tmp_path, [step("a", n, islands=1, wait_s=0, transfer_s=0) for n in range(1, 5)], lines)
    options = (
        'objective = "dpo"\nlr = 4e-05\ndata = ["/home/me/pairs.jsonl"]\nlisten = "secret:1"\nstore = "s3://secret"'
    )
    (run / "config.toml").write_text(options)
    for number, text in ((0, "Um."), (4, "Four.")):
        stored.write_completions(run, number, [stored.Completion(prompt="2+2?", references=["4"], completion=text)])
    metrics = {
        "chrf": stored.MetricChange(20.0, 24.0, (1.5, 6.5)),
        "exact": stored.MetricChange(0.5, 0.25, (-0.5, 0.1)),
    }
    stored.write_summary(run, stored.RunSummary(step=4, last_step=4, metrics=metrics, num_prompts=1))

    shown = report(run)
    assert shown["recipe"].split()[1:7] == ["--data", "pairs.jsonl", "--objective", "dpo", "--lr", "4e-05"]
    assert not re.search("secret|/home", (run / "report.html").read_text())
    assert "chrf 20.00 24.00 +4.00 +1.50 to +6.50 exact" in shown["metrics"]
    assert "-0.2500 -0.5000 to +0.1000, so the change may be noise" in shown["metrics"]
    assert "2+2? Um. Four. 4" in shown["completions"]
    titles = {"lr": "Learning rate", "grad_norm": "Gradient norm", "metric-0": "chrf"}
    for key, title in (titles | {"objective-0": "Reward margin", "objective-1": "Reward accuracy"}).items():
        assert shown[key].startswith(title) and shown.find(key, "polyline")
    assert "evaluation" in shown["objective-0"] and "other islands" not in shown["time"]
    assert not {"members", "links", "goodput", "speedup", "objective-2"} & set(shown.elements)


def test_an_early_stop_shows_the_loss_of_the_exported_checkpoint(tmp_path):
    evaluations = [{"step": 1, "eval_loss": 1.25}, {"step": 2, "eval_loss": 1.75}]
    run = write_run(tmp_path / "run", [], evaluations)
    stored.write_summary(run, stored.RunSummary(step=1, last_step=2, stopped_early=True))
    report(run)
    assert re.search(r"as exported, at step 1\D*1\.25", (run / "report.html").read_text())


def two_islands(folder, machine, host, cores, step_s=1.0, num_tokens=400):
    """In each step the fast island takes 0.6 s for 300 tokens, and 0.1 s to update."""
    entries = [
        IslandJoined("fast", "p", "1", 0, 0, "m", "h", "cpu", 1, [0]),
        IslandJoined("slow", "q", "1", 0, 0, machine, host, "cpu", 1, cores),
    ]
    for n in range(1, 11):
        shared = {"seconds": 60.0 if n == 1 else step_s, "warming_up": n == 1, "data_s": 0.0, "update_s": 0.1}
        entries += [step("fast", n, tokens=300, pass_s=0.6, **shared), step("slow", n, pass_s=0.6, **shared)]
    return write_run(folder, entries, [{"step": n, "loss": 1.0, "tokens": num_tokens * n} for n in range(1, 11)])


@pytest.mark.parametrize(
    ("step_s", "num_tokens", "factor"),
    [(0.75, 400, 1.2), (1.8, 400, 0.5), (0.7, 300, 1.0)],
    ids=["faster", "slower", "the second island repeats work"],
)
def test_the_speedup_is_over_the_fastest_machine_alone(step_s, num_tokens, factor, tmp_path, capsys):
    shown = report(two_islands(tmp_path, "other", "other", [0], step_s, num_tokens), "--json")
    found = json.loads(capsys.readouterr().out)["speedup"]
    assert (found["fastest"], found["factor"]) == ("fast", pytest.approx(factor))
    assert found["measured_s"] == pytest.approx(9 * step_s)
    assert all(words in shown["speedup"] for words in (f"{factor:.2f} times as fast", "Measured:", "not timed alone"))


@pytest.mark.parametrize(("machine", "cores"), [("m", [1]), ("other", [0, 1])], ids=["one command", "shared cores"])
def test_islands_on_one_machine_claim_no_speedup(machine, cores, tmp_path):
    shown = report(two_islands(tmp_path, machine, "h", cores))
    assert "speedup" not in shown.elements and "speedup" not in shown["summary"]
    assert "shared one machine" in shown["members"]


def test_local_links_and_several_paths():
    paths = [Flow("b", 10**6, 0.1), Flow("b", 2 * 10**6, 0.1, "through c")]
    cells = matrix(rendered([[step("a", 1, flows=paths), step("b", 1, flows=[Flow("a", 5000, 0.0)])]]))
    assert cells == [["", "local, 5 kB"], ["through c:  160 Mbit/s, 2 MB direct:  80 Mbit/s, 1 MB", ""]]


def test_the_page_is_bounded_and_keeps_what_stands_out():
    names = [f"i{n}" for n in range(1000)]
    flows = [Flow(name, 10**6, 0.01) for name in names[::50]]
    steps = [step(name, 100_000, tokens=1 if name == "i777" else 100, flows=flows) for name in names]
    losses = {n: 900.0 if n == 54_321 else 2.0 for n in range(1, 100_001)}
    steps[333].flows = [Flow("i555", 10**6, 1.0)]
    html = rendered(
        [steps], [Finding("slow_link", "i555", 5, 5, "Slow.", 1.0, "Look.")], metrics=MetricHistory({"": losses})
    )
    shown = Page(html)
    assert len(html) < 100_000 and "1000" in shown.texts["loss"]
    assert all(text in shown["time"] for text in ("i555", "i333", "i777", "Of 1,000 islands, 16 are shown"))
    assert shown.find("loss", "rect", "band") and not shown.find("goodput", "rect", "band")


def traced(run):
    report(run, "--trace", run / "trace.json")
    events, tracks = json.loads((run / "trace.json").read_text())["traceEvents"], defaultdict(list)
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    for event in (event for event in events if event["ph"] != "M"):
        tracks[names[event["tid"]], event["cat"]].append(
            (event["name"], event["ts"], event["ts"] + event.get("dur", 0))
        )
    return tracks


def test_the_trace_aligns_islands_whose_clocks_differ(tmp_path):
    tracks = traced(slow_sender(tmp_path))
    assert tracks["a", "step"] == tracks["b", "step"] == tracks["c", "step"]
    assert tracks["a", "step"][20] == ("step 21", 20e6, 23e6)
    edges = pairwise([0, 50_000, 750_000, 850_000, 950_000, 1_000_000])
    parts = ["data", "compute", "waiting", "transfer", "other"]
    assert tracks["b", "part"][:5] == [(part, *edge) for part, edge in zip(parts, edges, strict=True)]
    assert tracks["slow_link", "finding"] == [("slow_link: island b, steps 21 to 40", 20e6, 80e6)]
    assert tracks["c", "incident"] == [("failed", 80e6, 80e6)]


def test_the_trace_counts_a_delay_once_and_its_slices_nest(tmp_path):
    behind = {3: 2.8, 4: 0.1, 5: 0.1}
    entries = [step("a", n) for n in range(1, 101)] + [step("b", n, seconds=behind.get(n, 1.0)) for n in range(1, 101)]
    tracks = traced(write_run(tmp_path, [*entries, step("late", 101, epoch="2")]))
    assert tracks["a", "step"][-1] == tracks["b", "step"][-1] == ("step 100", 99e6, 100e6)
    assert tracks["late", "step"] == [("step 101", 100e6, 101e6)]
    for _, start, end in tracks["b", "part"]:
        assert any(first <= start < end <= last for _, first, last in tracks["b", "step"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "is not a run's folder"),
        (". --out timings", "is a folder"),
        (". --out metrics.jsonl/page.html", "Give --out a file in another folder"),
        (". --trace metrics.jsonl", "would overwrite"),
        (". --trace report.html", "would both be"),
    ],
)
def test_mistakes_name_the_fix(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(slow_sender(tmp_path))
    assert command(["report", *arguments.split(), "--json"]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and not (tmp_path / "report.html").exists()


def test_the_verb_needs_no_torch(tmp_path):
    program = "import sys; from atoll.cli import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program, "report", slow_sender(tmp_path)]).returncode == 0


@pytest.fixture
def recipe(tmp_path):
    (data := tmp_path / "chats.jsonl").write_text('{"prompt": "Say", "completion": "abc"}\n' * 4)
    model = save_model(tmp_path / "llama")
    return {"model": model, "data": data, "out": tmp_path / "run", "steps": 4, "batch": 2, "threads": 1}


def exhaust():
    raise RuntimeError("CUDA out of memory")


ENDINGS = {
    0: (lambda: None, "finished at step 4, on 1 island. No finding. Model: llama."),
    143: (lambda: signal.raise_signal(signal.SIGTERM), "The run is stopped at step"),
    1: (exhaust, "dead at step 2, on 1 island. 1 finding."),
}


def train_to(code, recipe, monkeypatch):
    def learn(learner, number, *rest, learn=Learner.compute_gradients):
        if number == 3:
            ENDINGS[code][0]()
        return learn(learner, number, *rest)

    monkeypatch.setattr(Learner, "compute_gradients", learn)
    assert command(["train", *as_flags(recipe)]) == code


@pytest.mark.parametrize("code", ENDINGS)
def test_a_run_leaves_its_page_however_it_ends(code, recipe, monkeypatch):
    train_to(code, recipe, monkeypatch)
    assert ENDINGS[code][1] in Page((recipe["out"] / "report.html").read_text())["summary"]


@pytest.mark.parametrize(("code", "outcome"), [(0, "/model"), (1, "ran out of memory")])
def test_a_page_that_fails_only_warns(code, outcome, recipe, monkeypatch, capsys):
    monkeypatch.setattr(page, "render", lambda _: 1 / 0)
    train_to(code, recipe, monkeypatch)
    errors = capsys.readouterr().err
    assert "The report was not written. ZeroDivisionError" in errors and outcome in errors
