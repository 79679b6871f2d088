import os
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import until

from atoll.core import contention
from atoll.core.contention import CpuCounters, CpuLoad, ThreadPolicy, passive_waiting, usable_threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's counters and libgomp.")


def history(policy, loads):
    counts = []
    for load in loads:
        policy.update(load)
        counts.append(policy.usable)
    return counts


@pytest.mark.parametrize(
    "threads, cores, others, usable",
    [(2, 2, 0.2, 2), (2, 2, 0.5, 1), (2, 2, 2.0, 1), (8, 8, 1.0, 7), (8, 8, 3.1, 5), (4, 8, 3.0, 4), (2, 4, 2.1, 2)],
    ids=["light", "half", "full", "one of eight", "three of eight", "spare hyperthreads", "two islands"],
)
def test_threads_follow_the_free_cores_down_and_up(threads, cores, others, usable):
    loads = [CpuLoad(cores, others)] * 3 + [CpuLoad(cores, 0.0)] * 2
    assert history(ThreadPolicy(threads), loads) == [threads, usable, usable, usable, threads]


def test_a_single_busy_sample_changes_nothing():
    assert set(history(ThreadPolicy(2), [CpuLoad(2, 1.0), CpuLoad(2, 0.0)] * 20)) == {2}


def test_islands_that_back_off_together_do_not_keep_colliding():
    """Two islands of two threads share four cores with a busy process. Once both back off, two cores look free."""
    policy = ThreadPolicy(2)
    spinning = 0
    for _ in range(1500):
        policy.update(CpuLoad(4, 2.5 if policy.usable == 2 else 2.0))
        spinning += policy.usable == 2
    assert spinning < 0.03 * 1500
    assert history(policy, [CpuLoad(4, 0.0)] * 10)[-1] == 2


def test_a_niced_process_does_not_keep_the_cores_that_it_would_give_up():
    policy = ThreadPolicy(2)
    history(policy, [CpuLoad(2, 1.0)] * 2)
    assert policy.usable == 1
    for _ in range(5):
        taken = 1.0 if policy.usable == 1 else 0.03
        policy.update(CpuLoad(2, taken, niced=taken))
    assert policy.usable == 2


@given(st.integers(2, 16), st.lists(st.tuples(st.floats(0, 20), st.floats(0, 1)), max_size=200))
def test_any_load_leaves_a_valid_count_and_a_quiet_machine_gets_all_threads_back(threads, samples):
    policy = ThreadPolicy(threads)
    counts = history(policy, [CpuLoad(threads, others, others * niced) for others, niced in samples])
    assert all(1 <= count <= threads for count in counts)
    assert history(policy, [CpuLoad(threads, 0.0)] * 10)[-1] == threads


@linux
def test_the_load_is_what_others_use_of_the_allowed_cores(tmp_path):
    second = os.sysconf("SC_CLK_TCK")
    stat = tmp_path / "stat"
    rows = {"cpu": (9, 9, 9, 9, 9), "cpu0": (9, 0, 0, 0, 0), "cpu1": (1, 0, 1, 0, 0), "cpu2": (0, 1, 0, 1, 0)}
    stat.write_text("".join(f"{name} {' '.join(str(n * second) for n in row)} 0 0 7\n" for name, row in rows.items()))
    now = CpuCounters.read({1, 2}, stat)
    before = CpuCounters(now.cores, now.wall_s - 2, now.own_s - 1, 0.0, 0.0)
    load = now.load_since(before, is_niced=False)
    assert (load.num_cores, load.others, load.niced) == pytest.approx((2, 1.0, 0.5))
    assert now.load_since(before, is_niced=True).niced == 0


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    contention.adapt_to_load(1, is_fixed=True)
    torch.set_num_threads(2)
    yield
    contention.adapt_to_load(1, is_fixed=True)
    torch.set_num_threads(before)


@pytest.fixture
def other_load(monkeypatch, two_threads):
    """The monitor sees two cores, of which others take `cores`."""
    load = SimpleNamespace(cores=0.0)
    monkeypatch.setattr(contention, "_SAMPLE_S", 0.005)
    monkeypatch.setattr(CpuCounters, "load_since", lambda *_, **__: CpuLoad(2, load.cores))
    return load


def holds_idle_pool():
    return any(thread.name == "atoll-idle-pool" for thread in threading.enumerate())


@linux
@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_monitor_follows_the_load_and_leaves_torchs_threads_and_bits_alone(is_fixed, other_load):
    x = torch.randn(2048, 256, generator=torch.Generator().manual_seed(0))
    contention.adapt_to_load(2, is_fixed)
    quiet = x.T @ x[:, :64]
    other_load.cores = 1.0
    until(holds_idle_pool)
    assert usable_threads() == (2 if is_fixed else 1)
    assert torch.get_num_threads() == 2
    assert torch.equal(x.T @ x[:, :64], quiet)
    other_load.cores = 0.0
    until(lambda: not holds_idle_pool())
    assert usable_threads() == 2


@pytest.mark.timing
@linux
def test_passive_waiting_stops_the_spinning_and_leaves_no_threads_behind(two_threads):
    """After each operation a worker spins 300,000 times, or 100. Other threads' CPU time counts those spins."""
    x = torch.ones(1 << 17)
    x.add_(1)
    threads_before = {thread.id for thread in psutil.Process().threads()}
    with passive_waiting(max(2, len(os.sched_getaffinity(0)))):
        began_s = time.process_time() - time.thread_time()
        for _ in range(20):
            x.add_(1)
            time.sleep(0.02)
        spun_s = time.process_time() - time.thread_time() - began_s
    assert spun_s < 20 * 0.002
    until(lambda: {thread.id for thread in psutil.Process().threads()} <= threads_before)


@linux
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_served_logits_have_the_same_bits_on_any_share_of_the_threads(quantize, two_threads, monkeypatch, tmp_path):
    import atoll
    from atoll.kernels.cpu import library
    from atoll.serving.runner.base import PagedRunner

    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "%s"}\n' % ("abc " * 30))
    start = PagedRunner.start

    def logits_with(threads):
        seen = []

        def record(runner, pieces):
            logits = start(runner, pieces)()
            seen.append(logits.clone())
            return lambda: logits

        monkeypatch.setattr(PagedRunner, "start", record)
        monkeypatch.setattr(library, "usable_threads", lambda: threads)
        options = {"dtype": "float32", "kernels": "native", "quantize": quantize, "temperature": 0, "threads": 2}
        atoll.generate(model="tiny", prompts=prompts, max_tokens=4, ignore_eos=True, **options)
        return torch.cat(seen)

    alone = logits_with(1)
    assert torch.equal(logits_with(2), alone)
    assert torch.equal(logits_with(3), alone)
