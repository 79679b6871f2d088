from types import SimpleNamespace

import pytest

from atoll.core.errors import PeerLost
from atoll.net.collectives.link import SoloLink
from atoll.sync.rounds.messages import AssignmentMessage, RoundMessages
from atoll.sync.rounds.scheduler import Assignment, RoundTask
from atoll.sync.rounds.worker import RoundWorker


class BrokenLink(SoloLink):
    def check(self):
        raise PeerLost("The others have left the generation.")


def test_a_worker_that_never_waits_still_notices_a_broken_link():
    def perform(*_):
        pytest.fail("It trains on in a generation that has ended.")

    messages = RoundMessages(BrokenLink())
    worker = RoundWorker(messages, SimpleNamespace(perform=perform, requests=lambda: 0, follower_rate=1.0), codec=None)
    worker.coordinator_rank = 0
    messages.send(AssignmentMessage(Assignment(tasks=[RoundTask(id=0, island=0, after=0, step=1)]), 0, 1.0))
    with pytest.raises(PeerLost):
        worker.gather(1, [])
