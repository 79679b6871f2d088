import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from atoll.net import address as addresses
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.contact import Contact
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import JoinQuery, Member

TOKEN = "a secret for tests"


class Islands:
    """Islands that train nothing, in this process, joined by real sockets."""

    token = TOKEN

    def __init__(self, stack):
        self.stack, self.events, self.pool = stack, [], ThreadPoolExecutor(8)
        stack.callback(self.pool.shutdown)

    def record(self, kind, message, **details):
        self.events.append((kind, message, details))

    def said(self, kind):
        """The messages of that kind, once there is one."""
        return self.until(lambda: [message for seen, message, _ in self.events if seen == kind])

    @staticmethod
    def until(get):
        deadline = time.monotonic() + 30
        while not (found := get()):
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return found

    def connections(self, listen="127.0.0.1:0"):
        listener = addresses.listen_on(*addresses.split(listen, ""), "--listen")
        connections = PeerConnections(listener, addresses.join(*listener.getsockname()[:2]), TOKEN, self.record)
        self.stack.callback(connections.close)
        return connections

    def add(
        self, name, knows=None, *, needs=1, machine=None, connections=None, run="run", offer=({}, {}), timeout_s=10.0
    ):
        connections, member = connections or self.connections(), Member(new_id(), name, machine or new_id())
        connections.add_addresses([knows.connections.address] if knows else [], seed=True)
        fleet = Fleet(member, connections, JoinService(*offer, 0.05, self.record), needs, timeout_s, self.record)
        return self.stack.enter_context(fleet.open(run, gather=False))

    def group(self, names, machines=None):
        first = self.add(names[0], needs=len(names), machine=machines and machines[0])
        others = [
            self.add(n, first, needs=len(names), machine=machines and machines[i]) for i, n in enumerate(names) if i
        ]
        self.until(lambda: all(len(fleet.statuses) == len(others) for fleet in (first, *others)))
        return [first, *others]

    def enter(self, fleet):
        """The link of its next generation."""
        fleet.end_generation(0, "", staying=True)
        self.until(lambda: fleet.proposal)
        return fleet.connect(torch.device("cpu"))

    def form(self, *fleets):
        for fleet in fleets:
            self.stack.callback(fleet.end_generation, 0, "", False)
            fleet.end_generation(0, "", staying=False)
            fleet._membership.set(min_islands=len(fleets))
        return list(self.pool.map(self.enter, fleets))

    def contact(self, address, name="joiner", token=TOKEN, may_rename=False):
        contact = Contact([address], [], JoinQuery(name, may_rename), token)
        self.stack.callback(contact.close)
        return contact

    @staticmethod
    def assert_works(links):
        sums = [link.all_reduce(torch.full((3000,), 2.0**link.rank)) for link in links]
        for pending in sums:
            assert pending.wait(20).unique().tolist() == [2 ** len(links) - 1]


@pytest.fixture(autouse=True)
def one_thread():
    """Members share this process, and a pool of spinning threads for each would starve the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def islands(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    with ExitStack() as stack:
        yield Islands(stack)
