import queue
import signal
import threading
import time

import pytest
import torch
from processes import until
from resident import MB, growth, needs_proc
from thread_links import thread_links

from atoll.core import mapped
from atoll.core.errors import PeerLost
from atoll.net.collectives.link import SoloLink


@pytest.fixture(params=["threads", "local", "relayed", "mixed"])
def links(request, islands):
    if request.param == "threads":
        return thread_links(3)
    machines = {"local": "aaa", "relayed": "abc", "mixed": "aab"}[request.param]
    return islands.form(*islands.group(["first", "one", "two"], machines))


def test_many_outstanding_collectives_give_the_right_results(links):
    sizes = [1, 0, 7, 150_000, 33]
    issued = [
        [
            (link.all_reduce(torch.arange(size) + link.rank), link.all_gather(torch.full((size,), link.rank).byte()))
            for size in sizes
        ]
        for link in links
    ]
    for pendings in issued:
        for size, (total, parts) in reversed(list(zip(sizes, pendings, strict=True))):
            assert torch.equal(total.wait(20), 3 * torch.arange(size) + 3)
            assert torch.equal(torch.stack(parts.wait(20)), torch.arange(3).byte()[:, None].expand(3, size))
            assert parts.wait() is parts.wait()
    assert {link.bytes_sent for link in links} == {2 * 8 * (1 + 7 + 33) + 8 * 150_000 * 4 // 3 + 2 * sum(sizes)}


@pytest.mark.parametrize("rows", [4, 4000])
def test_the_sum_lands_in_the_tensor_given_even_if_it_is_strided_or_a_parameter(links, rows):
    tensors = [torch.nn.Parameter(torch.ones(rows, 6, dtype=torch.bfloat16)[:, ::2]) for _ in links]
    pendings = [link.all_reduce(tensor) for link, tensor in zip(links, tensors, strict=True)]
    for tensor, pending in zip(tensors, pendings, strict=True):
        assert pending.wait(20) is tensor
        assert tensor.unique().tolist() == [3]


@needs_proc
def test_sums_of_mapped_tensors_leave_memory_before_anybody_waits(islands, tmp_path):
    links = islands.form(*islands.group(["first", "one"], "aa"))
    flats = [mapped.MmapAllocator(tmp_path).put(torch.ones(32 * MB)) for _ in links]

    def add_up():
        sums = [
            link.all_reduce(flat[at : at + MB])
            for at in range(0, 32 * MB, MB)
            for link, flat in zip(links, flats, strict=True)
        ]
        until(lambda: all(pending.succeeded for pending in sums))

    assert growth(add_up) < flats[0].nbytes / 2
    assert all(flat.min() == flat.max() == 2 for flat in flats)


def test_seconds_end_at_completion_and_not_at_the_wait(links):
    started = time.perf_counter()
    pendings = [link.all_reduce(torch.ones(3)) for link in links]
    while pendings[0].seconds != pendings[0].seconds:  # It runs on until the collective completes.
        time.sleep(0.001)
    completed_within_s = time.perf_counter() - started
    time.sleep(0.02)
    pendings[0].wait()
    assert 0 < pendings[0].seconds <= completed_within_s


def test_closing_fails_what_is_outstanding_everywhere_and_all_that_follows(links):
    pendings = [link.all_reduce(torch.ones(3)) for link in links[:2]]
    links[2].close()
    for pending in [*pendings, *(link.all_gather(torch.ones(3)) for link in links)]:
        for _ in range(2):
            with pytest.raises(PeerLost):
                pending.wait(20)


def test_a_tensor_is_sent_to_its_targets_alone(links):
    tensors = [torch.full((5000,), float(link.rank)) for link in links]
    pendings = [link.send(tensor, 1, [2]) for link, tensor in zip(links, tensors, strict=True)]
    assert [pending.wait(20).unique().item() for pending in pendings] == [0, 1, 1]
    assert [link.bytes_sent for link in links] == [0, 20_000, 0]


def test_a_wait_has_a_deadline():
    with pytest.raises(PeerLost, match=r"within 0\.01 s"):
        thread_links(2)[0].all_reduce(torch.ones(1)).wait(0.01)


def test_a_signal_handler_runs_during_a_wait_even_if_another_thread_got_the_signal():
    waiting, other = thread_links(2)
    previous = signal.signal(signal.SIGUSR1, lambda *_: other.all_reduce(torch.ones(1)))
    try:
        pending = waiting.all_reduce(torch.ones(1))
        threading.Timer(0.02, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)).start()
        assert pending.wait(20).item() == 2
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_lone_island_gets_a_link_that_costs_nothing(islands):
    (link,), tensor = islands.form(islands.add("alone")), torch.ones(3)
    assert isinstance(link, SoloLink)
    assert link.all_reduce(tensor).wait() is link.all_gather(tensor).wait()[0] is tensor


def test_mail_arrives_in_order_beside_a_collective_that_one_member_never_joins(links):
    inboxes = [queue.Queue() for _ in links]
    for link, inbox in zip(links, inboxes, strict=True):
        link.listen(lambda *mail, inbox=inbox: inbox.put(mail), max_body_bytes=300_000)
    stuck = [link.all_reduce(torch.ones(5000)) for link in links[:2]]
    sent = [(b"short", 0), (b"long" * 10_000, 3), (b"", 300_000), (b"x" * (2**14 - 16), 1)]
    for note, size in sent:
        links[1].post([0, 2], note, torch.arange(size).byte())
    for inbox in (inboxes[0], inboxes[2]):
        for note, size in sent:
            sender, found, body = inbox.get(timeout=20)
            assert (sender, found) == (1, note) and torch.equal(body, torch.arange(size).byte())
    assert not any(pending.succeeded for pending in stuck)
    links[1].close()
    with pytest.raises(PeerLost):
        until(links[0].check, timeout_s=20)


def test_groups_gather_among_themselves(links):
    groups = [[0, 2], [1], [0, 2]]
    pendings = [link.all_gather(torch.tensor([link.rank]), among) for link, among in zip(links, groups, strict=True)]
    assert [torch.cat(pending.wait(20)).tolist() for pending in pendings] == groups
    assert [link.bytes_sent for link in links] == [8, 0, 8]
