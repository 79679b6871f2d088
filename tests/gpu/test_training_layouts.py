"""The GPU kernels where layouts call them in ways of their own, against one process on the CPU."""

import pytest
import torch.distributed as dist
from families import assert_same_weights, save_model
from gpu.one_gpu import share_gpu
from processes import column
from results import assert_matches

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")


@pytest.mark.parametrize(
    "family, options",
    [
        ("mixtral", {"layout": "ep=2", "hot_experts": 3}),
        ("mistral", {"layout": "cp=2", "cp_method": "ring", "split_rows": "all"}),
    ],
    ids=str,
)
def test_a_layout_gives_the_cpus_weights(family, options, start, train, tmp_path):
    # Experts this small are worth copying.
    model = save_model(tmp_path / "model", family, intermediate_size=8)
    shared = {"model": model, "steps": 2, "batch": 2, "seq_len": 48, "optimizer": "sgd"}
    island = start(prepare=[share_gpu], **shared | options)
    alone = train("alone", device="cpu", **shared)
    assert "slower reference" not in island.wait().errors
    assert_matches(tmp_path / "run", alone)
    assert_same_weights(tmp_path / "run", alone, 2e-5)
    if "hot_experts" in options:
        assert column(tmp_path / "run", "copied_experts")[1]


def test_ranks_that_gather_no_weights_recast_their_working_copy_after_each_step(start, train, tmp_path):
    """The learning rate is so high that stale matrices would show in the second loss."""
    shared = {"steps": 2, "batch": 2, "seq_len": 48, "lr": 0.05, "warmup": 0}
    island = start(prepare=[share_gpu], layout="tp=2", dtype="float16", **shared)
    alone = train("alone", device="cpu", **shared)
    island.wait()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), rel=5e-3)
