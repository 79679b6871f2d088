import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from atoll.net.guest import Guest
from atoll.net.host import Host

CPU = torch.device("cpu")
TOKEN = "a secret for tests"


class Fleet:
    """A host and its guests in this process, joined by real sockets."""

    token = TOKEN

    def __init__(self, stack):
        self.stack = stack
        self.events = []
        self.pool = ThreadPoolExecutor(8)
        stack.callback(self.pool.shutdown)
        self.host = stack.enter_context(Host(None, "first", TOKEN, CPU, self.record))

    def record(self, kind, message, **details):
        self.events.append((kind, message, details))

    def said(self, kind):
        """The messages of that kind, once there is one."""
        return self.until(lambda: [message for seen, message, _ in self.events if seen == kind])

    @staticmethod
    def until(get):
        deadline = time.monotonic() + 20
        while not (found := get()):
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return found

    @staticmethod
    def patience():
        """A `check` that fails the test instead of letting it hang."""
        deadline = time.monotonic() + 30

        def check():
            assert time.monotonic() < deadline

        return check

    def guest(self, name, *, token=TOKEN, advertise=None, local=False, address=None):
        guest = Guest(address or self.host.address, name, token, CPU, advertise, self.record, local)
        self.stack.callback(guest.close)
        return guest

    def follow(self, guest):
        guest.ready()
        return self.pool.submit(lambda: guest.accept(guest.next_invitation(self.patience()), self.patience()))

    def form(self, *guests):
        """Everyone's epoch: the host's, then the guests' in the order given."""
        following = [self.follow(guest) for guest in guests]
        return [self.host.form(1 + len(guests), {}, {}, self.patience()), *(each.result() for each in following)]

    @staticmethod
    def assert_works(epochs):
        sums = [epoch.link.all_reduce(torch.full((1000,), 2.0**epoch.link.rank)) for epoch in epochs]
        for pending in sums:
            assert pending.wait(20).unique().tolist() == [2 ** len(epochs) - 1]


@pytest.fixture(autouse=True)
def one_thread():
    """Members share this process, and a pool of spinning threads for each would starve the others."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    with ExitStack() as stack:
        yield Fleet(stack)
