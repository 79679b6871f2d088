"""Another local process calls gloo's port while the groups of a sharded island form."""

from functools import partial

import pytest
from impostor import let_an_impostor_in
from results import assert_matches


@pytest.mark.timing
@pytest.mark.parametrize("group_number", [1, 5], ids=["commands", "tensors"])
def test_the_group_forms_again_and_the_losses_are_those_of_one_process(start, train, tmp_path, group_number):
    start(prepare=[partial(let_an_impostor_in, tmp_path / "proofs", group_number)], layout="fsdp=2").wait()
    assert "False" in (tmp_path / "proofs").read_text()
    assert_matches(tmp_path / "run", train("alone"))
