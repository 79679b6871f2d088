"""A quantized base on a GPU, offloaded and sharded, against the CPU on the expanded weights."""

import pytest
import torch.distributed as dist
from gpu.one_gpu import share_gpu
from quantized_runs import QLORA, assert_same_training
from tiers import force


def test_packed_bytes_cross_from_the_models_file(twins, expanded_run, train, monkeypatch):
    alone = expanded_run("llama", batch=2)
    force(monkeypatch.setattr)
    assert_same_training(train(**QLORA | {"batch": 2}, model=twins("llama")[0], memory="100GB"), alone)


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")
def test_ranks_gather_packed_bytes(twins, expanded_run, start, tmp_path):
    island = start(prepare=[share_gpu], **QLORA | {"batch": 2}, model=twins("mixtral")[0], layout="ep=2", zero=3)
    alone = expanded_run("mixtral", batch=2)
    island.wait()
    assert_same_training(tmp_path / "run", alone)
