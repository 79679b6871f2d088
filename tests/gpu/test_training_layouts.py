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
