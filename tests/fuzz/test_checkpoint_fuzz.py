"""A damaged or forged run folder or store is read or refused, and never ends in a traceback."""

import json

import pytest
from fuzz import checkpoint_target as target
from fuzz.mutations import check_target

from atoll.core.errors import UserError


def test_the_seeds_are_accepted():
    for seed in target.seeds():
        target.read(seed)
    assert target._island().step == 4


def test_mutated_files_are_read_or_refused():
    check_target(target, 800)


@pytest.mark.slow
def test_well_formed_files_with_odd_values_are_read_or_refused():
    seeds = target.seeds()
    for number in range(1600):
        data = seeds[number % len(seeds)]
        for turn in range(1 + number % 3):
            data = target.mutate(data, 1 << 20, 3 * number + turn)
        target.run(data)


def with_facts(path, value):
    """The input for a manifest with a valid checksum, and one fact changed."""
    seed = target.seeds()[2]
    manifest = json.loads(seed[1:])
    *parents, key = path.split(".")
    place = manifest["facts"]
    for parent in parents:
        place = place[parent]
    place[key] = value
    return seed[:1] + json.dumps(manifest).encode()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("totals", None),
        ("totals.seconds", "1"),
        ("cohort", 3),
        ("shares", {"x": {}}),
        ("sync.messages", [[999, 0]]),
        ("sync.choice.codec", "zip"),
        ("sync.choice.rank", 10**12),
        ("sync.choice.every", 0),
        ("sync.choice.bits", 3),
    ],
)
def test_facts_that_make_no_sense_are_refused(path, value):
    with pytest.raises(UserError, match="step 4"):
        target.read(with_facts(path, value))
