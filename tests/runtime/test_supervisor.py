"""The process supervisor, with small real children."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from atoll.core.errors import UserError
from atoll.runtime.restarts import CrashHistory
from atoll.runtime.supervisor import ChildExit, ChildMessage, Supervisor

_CHILD = """
import os, queue, sys
print("a banner, before the pipe is open", flush=True)
from atoll.core.errors import UserError
from atoll.runtime.parent_pipe import ParentPipe

inbox = queue.Queue()
pipe = ParentPipe(inbox.put)
print('{"printed": "later"}', flush=True)
pipe.send(pid=os.getpid(), got=pipe.start_message)
pipe.send_error(UserError(inbox.get()["fail"]))
sys.exit(2)
"""

# It leaves a fork behind that is no child of the supervisor, as a user's data loader might.
_PARENT = """
import os, sys, time
from atoll.runtime.supervisor import Supervisor

supervisor = Supervisor()
supervisor.start("spawned", "small_child", {})
while not supervisor.poll():
    pass
supervisor.fork("forked", lambda: time.sleep(600))
bystander = os.fork()
if bystander:
    print(bystander, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def supervisor(monkeypatch, tmp_path):
    (tmp_path / "small_child.py").write_text(_CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    supervisor = Supervisor(frozen_timeout_s=0.2)
    yield supervisor
    supervisor.close()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def start_child(supervisor, **start_message):
    supervisor.start("a", "small_child", start_message)
    event = wait_for(supervisor.poll)
    assert isinstance(event, ChildMessage)
    assert event.message["got"] == start_message
    return psutil.Process(event.message["pid"])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_start_message_arrives_whole_and_stays_off_the_command_line(supervisor):
    child = start_child(supervisor, secret="hunter2", name="not utf-8 \udcff", long="x" * 100_000)
    assert child.cmdline()[1:] == ["-P", "-m", "small_child"]


def test_an_exit_follows_the_messages_and_carries_the_error(supervisor):
    start_child(supervisor)
    supervisor.send("a", {"fail": "Bad flag."})
    assert isinstance(wait_for(supervisor.poll), ChildMessage)
    child_exit = wait_for(supervisor.poll)
    assert (child_exit.status, child_exit.description, child_exit.frozen_s) == (2, "exited with status 2", None)
    assert isinstance(child_exit.error, UserError)
    assert str(child_exit.error) == "Bad flag."
    assert supervisor.running == []


def test_a_child_that_stays_stopped_is_killed_and_can_be_started_again(supervisor):
    start_child(supervisor).suspend()
    child_exit = wait_for(supervisor.poll)
    assert isinstance(child_exit, ChildExit)
    assert child_exit.status == -signal.SIGKILL
    assert child_exit.frozen_s > 0.2
    start_child(supervisor)


def test_closing_ends_the_children_and_starts_no_more(supervisor):
    child = start_child(supervisor)
    supervisor.close()
    assert not child.is_running()
    supervisor.start("b", "small_child", {})
    assert supervisor.running == []
    assert supervisor.poll() is None


def test_children_end_with_a_killed_parent_although_a_fork_of_it_lives_on(supervisor):
    with subprocess.Popen([sys.executable, "-c", _PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        bystander = psutil.Process(int(parent.stdout.readline()))
        children = set(psutil.Process(parent.pid).children()) - {bystander}
        assert len(children) == 2
        parent.kill()
        wait_for(lambda: all(map(has_ended, children)))
        assert not has_ended(bystander)


def test_the_restart_delay_doubles_up_to_a_minute_and_a_healthy_minute_resets_it():
    crashes = CrashHistory()
    delays = []
    for _ in range(9):
        crashes.record(worked_s=59, is_oom_kill=True)
        delays.append(crashes.restart_delay_s)
    assert delays == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    crashes.record(worked_s=60, is_oom_kill=False)
    assert crashes == CrashHistory(num_crashes=1, num_oom_kills=0)


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_kill_by_a_signal_without_a_name_is_reported(supervisor):
    number = signal.SIGRTMIN + 1
    start_child(supervisor).send_signal(number)
    event = wait_for(supervisor.poll)
    assert isinstance(event, ChildExit)
    assert (event.status, event.description) == (-number, f"was killed by signal {number}")
