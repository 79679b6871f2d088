"""Faults for the doctor to find. Each is planted in one island, from one step, with a strength from 0 to 1."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import psutil
import torch
from faults import _wrap, at, drift_at, nan_at, signal_at
from namespaces import Network, _run

from atoll.data.corpus import Corpus
from atoll.diagnose import eviction
from atoll.training.learner import Learner


@dataclass
class Scene:
    """What a fault from outside the process acts on. `stack` undoes it."""

    pid: int
    host: int
    network: Network | None
    stack: ExitStack
    mbit: float = 200
    """The mildest limit on a link: about what the run sends, so that it begins to matter."""


@dataclass(frozen=True)
class Fault:
    kind: str
    cue: Callable | None = None
    """Given the step and the strength, it returns something for the island to `prepare`."""
    act: Callable | None = None
    """Or it is given the scene and the strength, once the step has come."""
    min_islands: int = 2
    """With two, some faults of one island look exactly like faults of the other."""


def between(low, high, strength):
    return low * (high / low) ** strength


def _spin_on(steps, factor, learn, learner, step, rows, on_ready, check, *rest):
    """The gradients leave after the passes, as they would from a machine that is slow throughout."""
    if step not in steps or (isinstance(factor, os.PathLike) and not factor.exists()):
        return learn(learner, step, rows, on_ready, check, *rest)
    start = time.thread_time()
    loss = learn(learner, step, rows, lambda _: None, check, *rest)
    end = start + (time.thread_time() - start) * (
        float(factor.read_text()) if isinstance(factor, os.PathLike) else factor
    )
    while time.thread_time() < end:
        torch.ones(64, 64) @ torch.ones(64, 64)
        check()
    return loss


def slow_clock(first_step, factor):
    """Passes take so many times the cycles. `factor` may be a file that holds it for as long as the fault lasts."""
    return partial(_wrap, Learner, "compute_gradients", _spin_on, range(first_step, 10**9), factor)


def _read_slowly(seconds, read, corpus, index):
    time.sleep(seconds)
    return read(corpus, index)


def _break_disk(seconds, _learner):
    if not getattr(Corpus, "is_broken", False):
        Corpus.is_broken = True
        _wrap(Corpus, "__getitem__", _read_slowly, seconds)


def slow_disk(step, row_s):
    return at([step], partial(_break_disk, row_s))


def _block(seconds, done, _learner):
    if not done:
        done.append(True)
        time.sleep(seconds)


def blocked_at(step, seconds):
    return at([step], partial(_block, seconds, []))


def _raise(text, _learner):
    raise RuntimeError(text)


def error_at(step, text):
    return at([step], partial(_raise, text))


def _exhaust(_learner):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20),) * 2)
    leak = []
    while True:
        leak.append(torch.ones(16 << 20))


def leak_at(step):
    """Tensors pile up until the system refuses one."""
    return at([step], _exhaust)


def _hogs(scene, strength):
    core = max(os.sched_getaffinity(0))
    for thread in psutil.Process(scene.pid).threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})
    for _ in range(round(between(4, 8, strength))):
        hog = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
        scene.stack.callback(hog.wait)
        scene.stack.callback(hog.kill)
        os.sched_setaffinity(hog.pid, {core})


def _in_background(scene, work):
    over = threading.Event()

    def run():
        with suppress(ProcessLookupError):
            work(over)

    thread = threading.Thread(target=run)
    thread.start()
    scene.stack.callback(thread.join)
    scene.stack.callback(over.set)


def _stop_for(pid, seconds, over):
    os.kill(pid, signal.SIGSTOP)
    over.wait(seconds)
    os.kill(pid, signal.SIGCONT)


def _quota(scene, strength):
    def throttle(over):
        while not over.wait(0.01):
            _stop_for(scene.pid, 0.01 * (between(3, 8, strength) - 1), over)

    _in_background(scene, throttle)


def _freeze(scene, strength):
    _in_background(scene, partial(_stop_for, scene.pid, between(2, 6, strength)))


def _unplug(scene, strength):
    def unplug(over):
        scene.network.ip(scene.host, "link set eth0 down")
        over.wait(between(3.5, 6, strength))
        scene.network.ip(scene.host, "link set eth0 up")

    _in_background(scene, unplug)


def _mbit(scene, strength):
    return scene.mbit / between(1, 7, strength)


def _slow_sender(scene, strength):
    scene.network.set_rate(_mbit(scene, strength), [scene.host])


def _slow_receiver(scene, strength):
    switch, mbit = f"{scene.network.names[0].rpartition('-')[0]}-switch", _mbit(scene, strength)
    _run(f"tc -n {switch} qdisc replace dev port{scene.host} root tbf rate {mbit:.1f}mbit burst 8k latency 100ms")


def slow_pair(network, sender, receiver, mbit):
    """One direction of one link."""
    tc = f"tc -n {network.names[sender]}"
    _run(f"{tc} qdisc replace dev eth0 root handle 1: htb")
    _run(f"{tc} class add dev eth0 parent 1: classid 1:1 htb rate {mbit:.1f}mbit")
    _run(f"{tc} filter add dev eth0 parent 1: protocol ip u32 match ip dst {network.addresses[receiver]} flowid 1:1")


def _slow_pair(scene, strength):
    # The ring sends to the rank before.
    slow_pair(scene.network, scene.host, (scene.host - 1) % len(scene.network.names), _mbit(scene, strength))


FAULTS = {
    "slow clock": Fault("slow_compute", lambda step, strength: slow_clock(step, between(2.5, 8, strength))),
    "other programs": Fault("slow_compute", act=_hogs),
    "CPU quota": Fault("slow_compute", act=_quota),
    "slow disk": Fault("slow_data", lambda step, strength: slow_disk(step, between(0.015, 0.1, strength))),
    "slow sender": Fault("slow_link", act=_slow_sender),
    "slow receiver": Fault("slow_link", act=_slow_receiver, min_islands=3),
    "slow pair": Fault("slow_link", act=_slow_pair),
    "frozen": Fault("hang", act=_freeze),
    "blocked call": Fault("hang", lambda step, strength: blocked_at(step, between(2, 8, strength))),
    "unplugged": Fault("hang", act=_unplug, min_islands=3),
    "killed": Fault("crash", lambda step, _: signal_at(step, signal.SIGKILL)),
    "device error": Fault("crash", lambda step, _: error_at(step, "CUDA error: uncorrectable ECC error encountered")),
    "memory leak": Fault("out_of_memory", lambda step, _: leak_at(step)),
    "NaN": Fault("bad_numbers", lambda step, strength: nan_at(range(step, step + 1 + int(3 * strength)))),
    "flipped weight": Fault("bad_numbers", lambda step, _: drift_at(step), min_islands=3),
}


def impatient():
    """For `prepare`: an island steps aside after a tenth of the usual loss."""
    eviction.PATIENCE_S /= 10
