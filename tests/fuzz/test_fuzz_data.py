import pytest
from fuzz import data_target
from fuzz.mutations import check_target


def test_every_seed_is_read_and_not_refused():
    for seed in data_target.seeds():
        data_target.read(seed)


@pytest.mark.slow
def test_mutated_data_files_are_read_or_cleanly_refused():
    check_target(data_target, count=4000)
