"""Layouts that cannot work are refused before any weight is read, and rows are dealt whole."""

from collections import Counter

import pytest
from families import save_model
from hypothesis import given
from hypothesis import strategies as st

from atoll.config.layout import Degrees
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.training.executors.sharded.assignment import assign
from atoll.training.executors.sharded.rank_info import launched_rank


@pytest.fixture(scope="module")
def unreadable(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("unreadable"))
    (folder / "model.safetensors").write_text("These are no weights.")
    return folder


@pytest.mark.parametrize(
    "options, words",
    [
        ({"layout": "tp=8"}, "only 4 attention heads. The nearest that works is --layout fsdp=2,tp=4."),
        ({"layout": "pp=3"}, "only 2 blocks for the 3 stages. The nearest that works is --layout fsdp=3."),
        ({"layout": "pp=2", "pipeline": "v-min"}, "4 stages of --pipeline v-min"),
        ({"layout": "tp=5", "no_sequence_parallel": True}, "--layout fsdp=5, without --no-sequence-parallel."),
        ({"layout": "tp=2", "overlap": "tiles", "no_sequence_parallel": True}, "Leave out --no-sequence-parallel"),
        ({"layout": "fsdp=4000"}, "For several machines, use torchrun"),
        ({"layout": "fsdp=999999999"}, "the limit is 131,072"),
        ({"layout": "zp=2"}, "cannot hold 'zp=2'"),
        ({"layout": "tp=0"}, "cannot hold 'tp=0'"),
        ({"layout": "tp=2,tp=2"}, "gives tp twice"),
        ({"layout": "cp=2,ep=3"}, "experts interface. The nearest that works is --layout fsdp=3,cp=2."),
        ({"layout": "cp=3,tp=2", "cp_method": "ulysses"}, "needs a head for each rank of cp, and it has 2"),
        ({"layout": "cp=2,tp=2", "overlap": "halves"}, "does not work with cp or ep"),
        ({"layout": "cp=3", "cp_method": "ulysses-ring"}, "needs a cp with two factors"),
        ({"layout": "cp=2", "cp_states": "gather"}, "has no linear attention"),
        ({"layout": "fsdp=2", "hot_experts": 0}, "--hot-experts has no meaning without ep"),
        ({"layout": "fsdp=2", "split_rows": "all"}, "--split-rows has no meaning without cp"),
        ({"layout": "fsdp=3,ep=2", "shard_degrees": "3,6"}, "must divide ep=2, or be a multiple"),
        ({"layout": "tp=2", "zero": 1}, "--zero has no meaning without fsdp"),
        ({"layout": "fsdp=4", "shard_degrees": "4,2"}, "the first must divide the second"),
        ({"layout": "fsdp=2", "zeropp": "weight"}, "no part 'weight'"),
        ({"layout": "pp=2", "stages": "2,1"}, "as in 1,1"),
        ({"layout": "pp=2", "pipeline_chunks": 3}, "without --pipeline interleaved"),
        ({"layout": "tp=2", "overlap": "ladder"}, "Add --ladder"),
        ({"micro_batches": 2}, "without --layout"),
    ],
    ids=str,
)
def test_refusals_name_the_cause_and_the_way_out(start, unreadable, tmp_path, options, words):
    assert words in start(model=unreadable, **options).wait(2).errors
    assert not (tmp_path / "run").exists()


def test_tiles_are_refused_where_they_would_do_nothing(start, tmp_path):
    model = save_model(tmp_path / "model", "gpt_neox")
    assert "knows none of this model's modules" in start(model=model, layout="tp=2", overlap="tiles").wait(2).errors


def test_damaged_weights_are_a_clear_error(start, unreadable):
    assert "Cannot load the weights" in start(model=unreadable, layout="fsdp=2").wait(2).errors


@pytest.mark.parametrize(
    "environment, words",
    [
        ({"RANK": "1", "WORLD_SIZE": "8"}, "8 were started. The nearest layout is --layout fsdp=4,tp=2"),
        ({"WORLD_SIZE": "4"}, "do not give this process a place"),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}, "Set MASTER_ADDR"),
    ],
)
def test_a_start_that_does_not_fit_the_layout(monkeypatch, environment, words):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=words):
        launched_rank(make(TrainConfig, {"layout": "fsdp=2,tp=2"}))


@given(st.builds(Degrees, *[st.integers(1, 6)] * 4), st.sampled_from([",", ", ", " ", ";"]), st.booleans())
def test_a_layout_reads_as_people_write_it(degrees, separator, shouted):
    text = str(degrees).replace(",", separator)
    assert Degrees.parse(text.upper().replace("=", " = ") if shouted else text) == degrees
    assert degrees.others(degrees.size)[0] == degrees


@given(st.text(alphabet="dpfst=,0129 -", max_size=12))
def test_any_text_is_a_layout_or_a_clear_error(text):
    try:
        assert Degrees.parse(text).size >= 1
    except UserError as error:
        assert "layout" in str(error)


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=20),
    st.integers(1, 5),
    st.none() | st.integers(1, 200),
    st.integers(1, 9),
    st.booleans(),
)
def test_every_row_is_dealt_once_and_all_groups_keep_in_step(rows, num_groups, max_tokens, wanted, halves):
    dealt = assign(rows, [3 * row + 1 for row in rows], num_groups, max_tokens, wanted, halves)
    batches = [batch for group in dealt for batch in group]
    assert Counter(row for batch in batches for half in batch for row in half) == Counter(rows)
    assert len(dealt) == num_groups and len({len(group) for group in dealt}) == 1
    assert len(dealt[0]) >= min(wanted, len(rows) // num_groups)
    assert all(len(batch) == min(1 + halves, sum(map(len, batch))) for batch in batches)
    assert max_tokens or all(sum(map(len, batch)) <= 1 for batch in batches)
