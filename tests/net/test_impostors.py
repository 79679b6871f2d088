"""Another local process calls gloo's port while a group forms."""

import time

import pytest
from impostor import Impostor

from atoll.core.errors import PeerLost
from atoll.net.collectives import connect
from atoll.net.collectives.rendezvous import GlooAddress, Rendezvous


@pytest.mark.timing
@pytest.mark.parametrize("talkative", [False, True])
@pytest.mark.parametrize("machines", ["aa", "ab"], ids=["local", "relayed"])
def test_an_impostor_is_found_before_any_tensor_and_the_group_forms_again(islands, monkeypatch, machines, talkative):
    fleets = islands.group("ab", machines)
    impostors = []
    publish = Rendezvous.set

    def publish_after_an_impostor(store, key, value):
        peer = 1 - int(key.rpartition("/")[2])
        impostors.append(Impostor(GlooAddress(bytes(value), 2).call_as(peer), talkative))
        time.sleep(0.1)  # gloo gives no sign that it has taken the connection.
        publish(store, key, value)

    with monkeypatch.context() as patch:
        patch.setattr(connect, "PROOF_S", 0.5)
        patch.setattr(Rendezvous, "set", publish_after_an_impostor)
        for fleet in fleets:
            fleet.end_generation(0, "", staying=False)
        attempts = [islands.pool.submit(islands.enter, fleet) for fleet in fleets]
        assert [type(attempt.exception(60)) for attempt in attempts] == [PeerLost, PeerLost]
    assert any(impostor.heard for impostor in impostors), "gloo should have taken one for a member"
    islands.assert_works(islands.form(*fleets))
