import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.config.sweep import variants
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError


@pytest.mark.parametrize(
    "sweep",
    [
        "lr=1e-3,0.01 weight_decay=0,1",
        "LR = 0.001, 1e-2; --weight-decay=0.0,1",
        "lr=[0.001,0.01],weight-decay=[0,1]",
        {"lr": [1e-3, 1e-2], "weight_decay": (0, 1)},
    ],
)
def test_a_sweep_means_the_same_however_it_is_written(sweep):
    runs = variants(TrainConfig(sweep=sweep))
    assert [(run.lr, run.weight_decay, run.sweep) for run in runs.values()] == [
        (lr, decay, None) for lr in (0.001, 0.01) for decay in (0, 1)
    ]
    assert next(iter(runs)) == "lr=0.001,weight_decay=0"


@given(
    st.lists(st.sampled_from(["lr", "clip", "schedule", "=", ",", " ", "1", "2e-3", "linear", "/", "nan"]), min_size=1)
)
def test_any_sweep_gives_names_for_folders_or_a_clear_error(words):
    try:
        names = list(variants(TrainConfig(sweep="".join(words))))
    except UserError as error:
        assert "--" in str(error)
    else:
        assert len(names) > 1 and not any("/" in name for name in names)
