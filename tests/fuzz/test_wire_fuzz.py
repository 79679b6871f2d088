from fuzz import wire_target
from fuzz.mutations import check_target


def test_damaged_bytes_from_a_peer_get_only_clean_refusals():
    check_target(wire_target, count=4000)
