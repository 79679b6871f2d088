"""Children that do not fit in memory. Small programs stand in for them, and a file for the kernel's count of kills."""

import json
import queue
import signal
import subprocess
import sys

import pytest

import atoll
from atoll.core import containers
from atoll.core.errors import AtollError, UserError
from atoll.runtime import restarts
from atoll.runtime.oom import OomKills
from atoll.serving.workers import children

_PRELUDE = """
import json, os, signal, sys
orders = json.loads(input())
def tell(**report):
    print(json.dumps(report), flush=True)
def die_for_memory():
    with open(KILLS, "a") as kills:
        kills.write("x")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def kills(monkeypatch, tmp_path):
    """A file with one byte for each kill."""
    path = tmp_path / "kills"
    path.touch()
    monkeypatch.setattr(containers, "num_oom_kills", lambda: path.stat().st_size)
    return path


@pytest.fixture
def replace_children(kills, monkeypatch):
    def replace_children(body):
        popen = subprocess.Popen
        command = [sys.executable, "-S", "-c", f"KILLS = {str(kills)!r}\n{_PRELUDE}\n{body}"]
        monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen(command, **options))

    return replace_children


@pytest.fixture
def train_islands(replace_children, monkeypatch, tmp_path):
    def train_islands(body):
        monkeypatch.setattr(restarts, "FIRST_DELAY_S", 0.01)
        replace_children(body)
        return atoll.train(model="tiny", islands=2, out=tmp_path / "run")

    return train_islands


@pytest.fixture
def small_container(monkeypatch):
    monkeypatch.setattr(containers, "rooms", lambda: [700_000_000])


def test_eight_islands_are_refused_in_700_mb(small_container, tmp_path):
    with pytest.raises(UserError, match=r"--islands 8 needs at least 2,000 MB .* 700 MB is free"):
        atoll.train(model="tiny", islands=8, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_eight_training_ranks_are_refused_in_700_mb(small_container, tmp_path):
    with pytest.raises(UserError, match="needs 8 processes for each island, and this machine has memory for only"):
        atoll.train(model="tiny", layout="dp=8", threads=1, out=tmp_path / "run")


@pytest.mark.parametrize("layout", ["dp=8", "dp=4,tp=2"])
def test_eight_serving_processes_are_refused_in_700_mb(layout, small_container, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "a"}\n')
    with pytest.raises(UserError, match="8 local processes needs at least 1,750 MB"):
        atoll.generate(model="tiny", prompts=prompts, layout=layout, threads=1)


def test_eight_rl_processes_are_refused_in_700_mb(small_container, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "a", "answer": "1"}\n' * 16)
    with pytest.raises(UserError, match="8 local processes needs at least"):
        atoll.rl(model="tiny", data=prompts, reward="numeric", islands=8, threads=1, out=tmp_path / "run")


@pytest.mark.parametrize(
    "own, files, count",
    [
        ("0::/job", {"root/job/memory.events": "oom 9\noom_kill 3"}, 3),
        ("4:memory:/job", {"root/memory/job/memory.oom_control": "under_oom 0\noom_kill 2"}, 2),
        ("0::/", {}, 7),
    ],
    ids=["v2", "v1", "machine"],
)
def test_kills_are_counted_in_the_own_group_where_it_has_a_count(own, files, count, tmp_path):
    for name, text in (files | {"own": own, "vmstat": "pgfault 1\noom_kill 7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert containers.num_oom_kills(tmp_path / "own", tmp_path / "root", tmp_path / "vmstat") == count


def test_each_counted_kill_explains_one_sigkill(kills):
    kills.write_text("earlier")
    describe = OomKills().describe_exit
    assert describe(-signal.SIGKILL) == "was killed by SIGKILL"
    kills.write_text("earlier+")
    assert describe(-signal.SIGSEGV) == "was killed by SIGSEGV"
    assert describe(-signal.SIGKILL) == "was killed by SIGKILL for lack of memory"
    assert describe(-signal.SIGKILL) == "was killed by SIGKILL"


def test_an_island_killed_for_memory_while_loading_ends_the_command(train_islands, kills):
    with pytest.raises(
        UserError, match=r"island 1 was killed by SIGKILL for lack of memory\. --islands 2 does not fit"
    ):
        train_islands("die_for_memory() if orders['index'] else sys.stdin.read()")
    assert kills.read_text() == "x"


def test_the_first_island_gets_one_more_try_once_it_has_trained(train_islands, kills):
    with pytest.raises(UserError, match="island 0 was killed by SIGKILL for lack of memory"):
        train_islands("tell(training=True)\nsys.stdin.read() if orders['index'] else die_for_memory()")
    assert kills.read_text() == "xx"


def test_the_first_island_is_given_up_after_five_restarts(train_islands, tmp_path):
    starts = tmp_path / "starts"
    body = f"sys.stdin.read() if orders['index'] else open({str(starts)!r}, 'ab', 0).write(b'x')\nsys.exit(3)"
    with pytest.raises(AtollError, match=r"island 0 exited with status 3\. It has been started again 5 times"):
        train_islands(body)
    assert starts.read_text() == "x" * 6


def test_the_run_goes_on_without_an_island_that_is_killed_for_memory_twice(train_islands, kills):
    body = """
tell(training=True, address="here")
if orders["index"]:
    die_for_memory()
events = []
while len(events) < 2:
    events += filter(None, [json.loads(input()).get("event")])
tell(error=json.dumps([event["message"] for event in events]), exit_code=2)
sys.exit(2)
"""
    with pytest.raises(UserError) as logged:
        train_islands(body)
    restart, farewell = json.loads(str(logged.value))
    assert "for lack of memory. Starting it again" in restart
    assert "for lack of memory. The run goes on without it" in farewell
    assert kills.read_text() == "xx"


def test_a_serving_worker_is_restarted_aloud_and_not_again_if_it_cannot_load(replace_children, capfd):
    body = "if not os.path.getsize(KILLS):\n    tell(ready=True)\ndie_for_memory()"
    replace_children(body)
    failures = queue.Queue()
    workers = children.LocalWorkers(failures.put)
    workers.start(1, {})
    failure = failures.get(timeout=60)
    workers.close()
    assert isinstance(failure, UserError)
    assert "for lack of memory as it loaded" in str(failure)
    assert "Worker 1 was killed by SIGKILL for lack of memory. Starting it again." in capfd.readouterr().err
